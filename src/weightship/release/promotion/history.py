"""The history of a `latest` link: where it has pointed, since when, by whom and why.

A rollback finds its target in the history, and the rules use it to keep a run from undoing a
rollback. Each store decides where the history lies; nothing here touches a file.
"""

import datetime
import getpass
import itertools
import os
from collections.abc import Iterable
from typing import Any, Literal

from pydantic import ConfigDict, Field, ValidationError

from weightship.checkpoints.training.order import training_id
from weightship.errors import InputError
from weightship.release.manifest import Manifest, Record
from weightship.release.rollout import RolloutRecord
from weightship.release.upgrades import upgraded_move
from weightship.storage.text import digest_of

MoveKind = Literal[
    "first", "newer", "best", "changed", "overwrite", "by hand", "rollback", "reverted"
]

_REASONS: dict[MoveKind, str] = {
    "first": "the first release",
    "newer": "a newer checkpoint",
    "best": "the best checkpoint",
    "changed": "a changed recipe",
    "overwrite": "replaced under overwrite",
    "by hand": "promoted by hand",
    "rollback": "rolled back",
    "reverted": "put back after a failed rollout",
}


class Move(Record):
    """One move of `latest` to a release.

    A move that was made with `ln`, or by version 0.1, has no time, user or reason.

    Attributes:
        id: The id of the release that went live.
        kind: What the rules go by. "by hand" and "rollback" are a person's, the others a run's.
            "reverted" takes back a move whose rollout failed.
        checkpoint: The name of the release's checkpoint.
        at: The time of the move, in ISO 8601.
        by: The user, or the Prefect run of a manual promotion.
        why: The reason in words, for people only.
        fingerprints: Digests that identify the release's checkpoint, so that the checkpoint is
            recognised even after the release has been removed. The stored key is `marks`.
        rollout: How far the rollout of this move has come, if the link has one.
    """

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    id: str
    kind: MoveKind
    checkpoint: str | None = None
    at: str | None = None
    by: str | None = None
    why: str | None = None
    fingerprints: tuple[str, ...] = Field(
        default=(), validation_alias="marks", serialization_alias="marks"
    )
    rollout: RolloutRecord | None = None

    @property
    def is_by_a_person(self) -> bool:
        """Whether a person moved `latest`, by promoting or rolling back, rather than a run."""
        return self.kind in ("by hand", "rollback")


# The moves of one link, oldest first.
History = tuple[Move, ...]


def new_move(
    release: Manifest,
    kind: MoveKind,
    reason: str | None = None,
    by: str | None = None,
    *,
    rollout: RolloutRecord | None = None,
) -> Move:
    """Returns the history entry for pointing `latest` at `release` at the present time.

    Args:
        reason: A person's own words, which are added to the standard wording for `kind`.
        by: Who makes the change. By default it is this process's user.
        rollout: The unfinished rollout of the move, if the link has one.
    """
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="microseconds")
    why = f"{_REASONS[kind]}: {reason}" if reason else _REASONS[kind]
    return Move(
        id=release.id,
        kind=kind,
        at=now,
        by=by or _current_user(),
        why=why,
        rollout=rollout,
        **_checkpoint_fields(release),
    )


def unfinished_rollout(release_id: str, history: History) -> RolloutRecord:
    """Returns the rollout to record with a move to `release_id` at the end of `history`.

    Its way back is the live release. If that one's own rollout never ended well, it is the release
    to which that one would have gone back.
    """
    before = None
    if history:
        before = (history[-1].rollout and history[-1].rollout.way_back) or history[-1].id
    return RolloutRecord(outcome="unfinished", way_back=None if before == release_id else before)


def with_rollout(history: History, number: int, record: RolloutRecord) -> History:
    """Returns `history` with `record` as the rollout of the move at the index `number`.

    If that ended well, its release becomes the way back of a move that was made meanwhile.
    """
    moves = list(history)
    moves[number] = moves[number].model_copy(update={"rollout": record})
    last = moves[-1]
    if record.is_settled and last.rollout and last.rollout.way_back and last.id != moves[number].id:
        rollout = last.rollout.model_copy(update={"way_back": moves[number].id})
        moves[-1] = last.model_copy(update={"rollout": rollout})
    return tuple(moves)


def lasting_moves(history: History) -> History:
    """Returns `history` as if no move that was reverted had been made.

    A release whose rollout failed was never in service. So no rollback leads to it, and the release
    that was put back is live for the reason that it had before.
    """
    moves: list[Move] = []
    for move in history:
        if move.kind == "reverted" and move.id in ids_in(tuple(moves)):
            while moves[-1].id != move.id:
                moves.pop()
        else:
            moves.append(move)
    return tuple(moves)


def reverted_ids(history: History) -> set[str]:
    """Returns the ids of the releases whose last time live ended with a failed rollout."""
    endings = {move.id: after.kind for move, after in itertools.pairwise(history)}
    return {each for each, kind in endings.items() if kind == "reverted"} - {*ids_in(history[-1:])}


def last_rollout_of(release_id: str, history: History) -> RolloutRecord | None:
    """Returns the rollout of the last move to `release_id`, or None if that move had none."""
    return next((move.rollout for move in reversed(history) if move.id == release_id), None)


def manual_move_kind(release_id: str, history: History) -> MoveKind:
    """Classes a person's pointing of `latest` at `release_id` as "rollback" or "by hand".

    It is "rollback" if one or more rollbacks from the end of `history` would reach that release.
    """
    return "rollback" if release_id in _rollback_stack(history)[:-1] else "by hand"


def rollback_target(history: History) -> str | None:
    """Returns the id of the release that a rollback goes to, or None if there is no earlier one.

    A second rollback goes further back; it does not undo the first.
    """
    return next(reversed(_rollback_stack(history)[:-1]), None)


def fingerprints_of(release: Manifest) -> tuple[str, ...]:
    """Returns one or two digests that identify the release's checkpoint, under any recipe.

    The first is of the checkpoint's training folder, name and file time. The second is of its
    weights, so it matches a copy too, and is left out if the release records no digest of them.
    Both cover any further adapters that went into the release.
    """
    origin = release.origin
    trained = [r for r in release.inputs if r.role == "checkpoint" or r.role.startswith("adapter")]
    further = [record.weights or record.digest for record in trained[1:]]
    save = digest_of([training_id(origin), origin.name, origin.written_at, further])[:16]
    if trained and trained[0].weights:
        return save, digest_of([trained[0].weights, further])[:16]
    return (save,)


def ids_in(history: History) -> tuple[str, ...]:
    """Returns the ids of the releases that `latest` has pointed at, oldest first, with repeats."""
    return tuple(move.id for move in history)


def history_ending_with(history: History, release: Manifest | None) -> History:
    """Returns `latest`'s history of targets, with the live `release` added unless it came last.

    A change of target goes unrecorded when the link is set with `ln`, or when a run crashes just
    after setting it. The added entry counts as a person's, unless it is where a failed rollout was
    to go back. It has a rollout to finish if the move before had one. If `release` is None,
    `history` comes back unchanged.
    """
    if release is None or ids_in(history[-1:]) == (release.id,):
        return history
    kind, rollout = manual_move_kind(release.id, history), None
    if history and (earlier := history[-1].rollout):
        rollout = unfinished_rollout(release.id, history)
        if (earlier.outcome, earlier.way_back) == ("failed", release.id):
            kind = "reverted"
    return (
        *history,
        Move(id=release.id, kind=kind, rollout=rollout, **_checkpoint_fields(release)),
    )


def with_fingerprints(history: History, releases: Iterable[Manifest]) -> History:
    """Adds the checkpoint's name and digests to entries of `latest`'s history that lack digests.

    They are taken from the manifests in `releases`, so the entry of a release that is gone stays as
    it is. Returns the new history.
    """
    known = {release.id: release for release in releases}
    return tuple(
        move
        if move.fingerprints or move.id not in known
        else move.model_copy(update=_checkpoint_fields(known[move.id]))
        for move in history
    )


def parse_history(entries: object, label: str) -> History:
    """Parses `latest`'s history from the JSON list `entries`, in the current or an old format.

    An entry with no kind and no reason counts as a person's. Raises InputError, which names the
    file by `label`, if the list is malformed.
    """
    damaged = InputError(
        f"{label} should hold a list of moves, each with an id. Mend or remove it."
    )
    if not isinstance(entries, list) or not all(isinstance(each, str | dict) for each in entries):
        raise damaged
    moves: list[Move] = []
    for fields in map(upgraded_move, entries):
        kind = fields.get("kind") or manual_move_kind(fields.get("id", ""), tuple(moves))
        try:
            moves.append(Move.model_validate(fields | {"kind": kind}))
        except ValidationError:
            raise damaged from None
    return tuple(moves)


def history_as_json(history: History) -> list[dict[str, Any]]:
    """Returns `latest`'s history of targets as the JSON list to store, without unset fields."""
    return [move.model_dump(mode="json", exclude_defaults=True) for move in history]


def _rollback_stack(history: History) -> list[str]:
    """Returns the ids that have been live and were not rolled back, oldest first.

    The last is the live release. Promoting A, B and C and then rolling back to B gives [A, B].
    """
    stack: list[str] = []
    for move in lasting_moves(history):
        if move.kind == "rollback" and move.id in stack:
            del stack[len(stack) - stack[::-1].index(move.id) :]
        elif stack[-1:] != [move.id]:
            stack.append(move.id)
    return stack


def _checkpoint_fields(release: Manifest) -> dict[str, Any]:
    """Returns `checkpoint` and `fingerprints` for the entry of `release` in `latest`'s history.

    They are the name of the release's checkpoint, and digests that identify it.
    """
    return {"checkpoint": release.origin.name, "fingerprints": fingerprints_of(release)}


def _current_user() -> str:
    """Returns the name of this process's user, or the uid if the user has no name."""
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return f"uid {os.getuid()}"
