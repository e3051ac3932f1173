"""`latest`: a link on a disk, or a pointer in a store."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Protocol

from weightship.errors import InputError
from weightship.references import is_url
from weightship.release.destinations.disk_link import history_of, open_link
from weightship.release.destinations.published import release_at
from weightship.release.manifest import Manifest
from weightship.release.promotion.history import History, Move, having_served


class Latest(Protocol):
    """`latest` as it was when it was opened. It need not exist yet."""

    @property
    def target(self) -> str | None:
        """The real path or the URL that it leads to."""

    @property
    def current(self) -> Manifest | None:
        """The release there, if that is one."""

    @property
    def history(self) -> History:
        """As recorded, so it may lack the current release."""

    def move_to(self, release: str, history: History, move: Move) -> bool:
        """Records `move` after `history`. False if another has moved it meanwhile: open it anew."""


def open_latest(link: str) -> AbstractContextManager[Latest]:
    if is_url(link):
        from weightship.release.destinations.s3_pointer import open_pointer

        return nullcontext(open_pointer(link))
    return open_link(Path(link))


def history_at(link: str) -> History:
    """Read without a lock. It ends with the release in service; with an empty id if none is."""
    if is_url(link):
        with open_latest(link) as latest:
            history, current = latest.history, latest.current
    else:
        history, current = history_of(Path(link)), release_at(link)
    return having_served(history, current) if current else (*history, Move(id="", kind="by hand"))


def live_at(link: str) -> Manifest | None:
    """The release in service, read without a lock."""
    if not is_url(link):
        return release_at(link)
    with open_latest(link) as latest:
        return latest.current


def links_in(folder: str) -> list[str]:
    """The links or pointers that lie directly in a folder. It raises rather than miss one."""
    if is_url(folder):
        from weightship.storage.objects import read_each, read_pointer

        return [link for link, content in read_each(folder, read_pointer).items() if content]
    try:
        return sorted(str(path) for path in Path(folder).iterdir() if path.is_symlink())
    except FileNotFoundError:
        return []
    except OSError as error:
        raise InputError(f"Cannot list {folder}: {error.strerror}.") from error


def real_place(release: Path | str) -> str:
    """As `Latest.target` would give it."""
    return str(release) if is_url(str(release)) else str(Path(release).resolve())
