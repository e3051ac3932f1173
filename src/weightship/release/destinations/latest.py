"""Reads and opens `latest`, in whichever store it lies."""

from contextlib import AbstractContextManager

from weightship.release.destinations.store import Latest, store_for
from weightship.release.manifest import Manifest
from weightship.release.promotion.history import History, Move, having_served


def open_latest(link: str) -> AbstractContextManager[Latest]:
    """Opens a link in order to move it. On a disk, this waits for the link's lock."""
    return store_for(link).open_latest(link)


def live_at(link: str) -> Manifest | None:
    """Returns the release in service, read without a lock."""
    return store_for(link).live_at(link)


def history_at(link: str) -> History:
    """Reads a link's history without a lock.

    The last move is to the release in service, or has an empty id if there is none.
    """
    history, current = store_for(link).read_latest(link)
    if current is None:
        return (*history, Move(id="", kind="by hand"))
    return having_served(history, current)


def recorded_link(place: str, manifest: Manifest) -> str | None:
    """Returns the `latest` of the recipe that made a release, if the release records one."""
    if manifest.latest is None:
        return None
    return store_for(place).recorded_link(place, manifest.latest)
