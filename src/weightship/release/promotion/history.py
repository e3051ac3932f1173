"""Where `latest` has pointed: since when, by whom and why."""

import datetime
import getpass
import os
from collections.abc import Iterable
from typing import Any, Literal

from pydantic import ValidationError

from weightship.checkpoints.training.order import training_of
from weightship.errors import InputError
from weightship.release.manifest import Manifest, Record
from weightship.release.upgrades import upgraded_move
from weightship.storage.text import digest_of

MoveKind = Literal["first", "newer", "best", "changed", "overwrite", "by hand", "rollback"]

_REASONS: dict[MoveKind, str] = {
    "first": "the first release",
    "newer": "a newer checkpoint",
    "best": "the best checkpoint",
    "changed": "a changed recipe",
    "overwrite": "replaced under overwrite",
    "by hand": "promoted by hand",
    "rollback": "rolled back",
}


class Move(Record):
    """One move of `latest` to a release.

    A move that was made with `ln`, or by version 0.1, has no time, user or reason.

    Attributes:
        kind: What the rules go by. "by hand" and "rollback" are a person's, the others a run's.
        why: The reason in words, for people only.
        marks: Digests that identify the release's checkpoint, even after the release is removed.
    """

    id: str
    kind: MoveKind
    checkpoint: str | None = None
    at: str | None = None
    by: str | None = None
    why: str | None = None
    marks: tuple[str, ...] = ()

    @property
    def is_by_a_person(self) -> bool:
        return self.kind in ("by hand", "rollback")


# Oldest first.
History = tuple[Move, ...]


def new_move(
    release: Manifest, kind: MoveKind, reason: str | None = None, by: str | None = None
) -> Move:
    """Describes a move that is made now. `reason` is in a person's own words."""
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="microseconds")
    why = f"{_REASONS[kind]}: {reason}" if reason else _REASONS[kind]
    return Move(id=release.id, kind=kind, at=now, by=by or _user(), why=why, **_source(release))


def kind_by_hand(release_id: str, history: History) -> MoveKind:
    """Returns the kind of a person's move after `history`: a rollback, if those would reach it."""
    return "rollback" if release_id in _ways_back(history)[:-1] else "by hand"


def live_before(history: History) -> str | None:
    """Returns the release that a rollback goes to. A second one goes further back, not forth."""
    return next(reversed(_ways_back(history)[:-1]), None)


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
    """Returns the history with `release` at its end, if `ln` or a crash left that move out."""
    if release is None or ids_in(history[-1:]) == (release.id,):
        return history
    kind = kind_by_hand(release.id, history)
    return (*history, Move(id=release.id, kind=kind, **_source(release)))


def with_marks(history: History, releases: Iterable[Manifest]) -> History:
    """Fills in the checkpoints of moves that lack them, from the releases that are still there."""
    known = {release.id: release for release in releases}
    return tuple(
        move
        if move.marks or move.id not in known
        else move.model_copy(update=_source(known[move.id]))
        for move in history
    )


def parse_history(entries: object, label: str) -> History:
    """Reads the moves that any version stored. One with no kind and no reason is a person's."""
    damaged = InputError(
        f"{label} should hold a list of moves, each with an id. Mend or remove it."
    )
    if not isinstance(entries, list) or not all(isinstance(each, str | dict) for each in entries):
        raise damaged
    moves: list[Move] = []
    for fields in map(upgraded_move, entries):
        kind = fields.get("kind") or kind_by_hand(fields.get("id", ""), tuple(moves))
        try:
            moves.append(Move.model_validate(fields | {"kind": kind}))
        except ValidationError:
            raise damaged from None
    return tuple(moves)


def as_json(history: History) -> list[dict[str, Any]]:
    return [move.model_dump(mode="json", exclude_defaults=True) for move in history]


def _ways_back(history: History) -> list[str]:
    """Returns the ids that were live and were not rolled back, ending with the live one."""
    stack: list[str] = []
    for move in history:
        if move.id in stack and move.kind == "rollback":
            del stack[len(stack) - stack[::-1].index(move.id) :]
        elif stack[-1:] != [move.id]:
            stack.append(move.id)
    return stack


def _source(release: Manifest) -> dict[str, Any]:
    """Returns the fields in which a move records the release's checkpoint."""
    return {"checkpoint": release.origin.name, "marks": marks_of(release)}


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return f"uid {os.getuid()}"
