"""Where `latest` has pointed: since when, by whom and why."""

import datetime
import getpass
import os
from collections.abc import Iterable
from typing import Any

from pydantic import ValidationError

from weightship.checkpoints.training.order import training_of
from weightship.errors import InputError
from weightship.release.manifest import Manifest, Record
from weightship.storage.text import digest_of

# The reasons for a run's move.
FIRST, NEWER, BEST = "the first release", "a newer checkpoint", "the best checkpoint"
CHANGED, OVERWRITTEN = "a changed recipe", "replaced under overwrite"
# How the reason for a person's move starts.
ROLLED_BACK = "rolled back"
BY_HAND = "promoted by hand"


class Move(Record):
    """`latest` came to a release. Of a move by version 0.1, or by `ln`, only the id is known.

    Attributes:
        marks: Know its checkpoint again in another release, after this one is removed.
    """

    id: str
    checkpoint: str | None = None
    at: str | None = None
    by: str | None = None
    why: str | None = None
    marks: tuple[str, ...] = ()

    @property
    def is_by_a_person(self) -> bool:
        """Whether a person chose this release. A move with no reason may be one made with `ln`."""
        return self.why not in (FIRST, NEWER, BEST, CHANGED, OVERWRITTEN)


# Oldest first.
History = tuple[Move, ...]


def new_move(release: Manifest, why: str, by: str | None = None) -> Move:
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="microseconds")
    return _to(release).model_copy(update={"at": now, "by": by or _user(), "why": why})


def marks_of(release: Manifest) -> tuple[str, ...]:
    """One for the save that was released, and one for its weights, which a copy has too."""
    origin = release.origin
    trained = [r for r in release.inputs if r.role == "checkpoint" or r.role.startswith("adapter")]
    further = [record.weights or record.digest for record in trained[1:]]
    save = digest_of([training_of(origin), origin.name, origin.written_at, further])[:16]
    if trained and trained[0].weights:
        return save, digest_of([trained[0].weights, further])[:16]
    return (save,)


def ids_in(history: History) -> tuple[str, ...]:
    return tuple(move.id for move in history)


def having_served(history: History, release: Manifest | None) -> History:
    """Ends with `release`, even if `ln` or a crash left that unrecorded."""
    if release is None or ids_in(history[-1:]) == (release.id,):
        return history
    return (*history, _to(release))


def with_marks(history: History, releases: Iterable[Manifest]) -> History:
    """Fills in the checkpoints of bare ids, from the releases that are still there."""
    known = {release.id: release for release in releases}
    return tuple(_to(known[m.id]) if not m.marks and m.id in known else m for m in history)


def parse_history(entries: object, label: str) -> History:
    try:
        if isinstance(entries, list):
            return tuple(
                Move(id=e) if isinstance(e, str) else Move.model_validate(e) for e in entries
            )
    except ValidationError:
        pass
    raise InputError(f"{label} should hold a list of moves, each with an id. Mend or remove it.")


def as_json(history: History) -> list[dict[str, Any]]:
    return [move.model_dump(mode="json", exclude_defaults=True) for move in history]


def _to(release: Manifest) -> Move:
    return Move(id=release.id, checkpoint=release.origin.name, marks=marks_of(release))


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return f"uid {os.getuid()}"
