"""Records how a rollout ended, and moves `latest` back after one that failed.

`latest` is not locked during a rollout, so that a person can always roll back. Each function here
therefore acts only on the move that it was given, however the link has moved since.
"""

from dataclasses import dataclass

from weightship.errors import InputError
from weightship.interrupts import pass_commit_point
from weightship.recipe.publishing import Publishing
from weightship.release.destinations.lookup import open_latest, releases_around, releases_of
from weightship.release.manifest import Manifest
from weightship.release.promotion.catalogue import Entry, entries_beside
from weightship.release.promotion.history import (
    History,
    Move,
    history_ending_with,
    new_move,
    with_rollout,
)
from weightship.release.rollout import RolloutRecord


@dataclass(frozen=True)
class LiveMove:
    """The last move of a `latest`, and the release that it put live, as they were when read.

    Attributes:
        location: The release's real path, or its URL.
        history: The link's moves, which end with this one.
    """

    link: str
    location: str
    manifest: Manifest
    history: History

    @property
    def move(self) -> Move:
        """The history's record of this move."""
        return self.history[-1]

    @property
    def way_back(self) -> str | None:
        """The id of the release to return to if this move's rollout fails, or None."""
        return self.move.rollout.way_back if self.move.rollout else None

    def is_in(self, history: History) -> bool:
        """Tells whether a later reading of the link's `history` has this move in its place."""
        return [m.id for m in history[: len(self.history)]] == [m.id for m in self.history]

    def is_last_in(self, history: History) -> bool:
        """Tells whether a later reading of the link's `history` still ends with this move."""
        return len(history) == len(self.history) and self.is_in(history)


def live_move(link: str) -> LiveMove | None:
    """Reads the last move of the `latest` at `link`, or returns None if no release is live."""
    with open_latest(link) as latest:
        if not (latest.target and latest.current):
            return None
        history = history_ending_with(latest.history, latest.current)
        return LiveMove(link, latest.target, latest.current, history)


def record_rollout(live: LiveMove, record: RolloutRecord) -> None:
    """Stores `record` with the move `live`, in the history of its link."""
    while True:
        with open_latest(live.link) as latest:
            history = history_ending_with(latest.history, latest.current)
            if latest.current is None or not live.is_in(history):
                return  # A person has removed the link, or its history.
            if latest.amend(with_rollout(history, len(live.history) - 1, record)):
                return


def revert(recipe: Publishing, live: LiveMove) -> LiveMove | None:
    """Verifies the release before the failed move `live`, and points `latest` back at it.

    Returns the new move, or None if `latest` has moved on meanwhile. Raises InputError if that
    release is gone, and CheckFailed if it is damaged.
    """
    from weightship.release.verify import verify_release

    location = _location_of_way_back(recipe, live)
    manifest, _ = verify_release(location)
    while True:
        with open_latest(live.link) as latest:
            history = history_ending_with(latest.history, latest.current)
            if not live.is_last_in(history):
                return None
            move = new_move(manifest, "reverted", rollout=RolloutRecord(outcome="unfinished"))
            pass_commit_point()
            if latest.move_to(location, history, move):
                return LiveMove(live.link, location, manifest, (*history, move))


def _location_of_way_back(recipe: Publishing, live: LiveMove) -> str:
    """Finds the release to go back to, at the recipe's output or else beside the live release.

    Another recipe's release of the same checkpoint has the same id, but that recipe may delete it.
    So such a one is taken only if this recipe has none.
    """
    for location, manifest in releases_of(recipe).items():
        if manifest.id == live.way_back:
            return location
    beside = entries_beside(Entry(live.location, live.manifest, live.link, live.history))
    found = {**releases_around(recipe.output), **{each.location: each.manifest for each in beside}}
    same = [location for location, manifest in found.items() if manifest.id == live.way_back]
    if same:
        return min(same, key=lambda location: found[location].name != live.manifest.name)
    raise InputError(f"The release before, {live.way_back}, is gone or lies elsewhere.")
