"""Where a release stands: in service, out of it, or not yet in it. Nothing here touches a file."""

import itertools

from weightship.release.evaluation import Evaluation
from weightship.release.manifest import Manifest, State
from weightship.release.promotion.history import ROLLED_BACK, History, Move, ids_in
from weightship.release.unproven import unproven_checks


def state_of(release: Manifest, evaluation: Evaluation | None, history: History | None) -> State:
    """Returns a release's state. `history` ends with the live one, or is None with no `latest`."""
    is_worse, release_id = evaluation is not None and evaluation.is_worse, release.id
    if history is None:
        # Worse than a release that it has replaced: a person put it there.
        is_held = is_worse and not (evaluation and evaluation.against)
        return "held" if is_held or unproven_checks(release) else "published"
    if ids_in(history[-1:]) == (release_id,):
        return "live"
    departures = [
        _goes_back(following, history[:number])
        for number, (move, following) in enumerate(itertools.pairwise(history), 1)
        if move.id == release_id
    ]
    if departures:
        return "rolled back" if departures[-1] else "replaced"
    return "held" if is_worse or unproven_checks(release) else "waiting"


def live_before(history: History) -> str | None:
    """Returns the release that a rollback goes to. A second one goes further back, not forth."""
    return next(reversed(_ways_back(history)[:-1]), None)


def is_rollback(release_id: str, history: History) -> bool:
    """Tells whether a move to this release goes back: one or more rollbacks would reach it."""
    return release_id in _ways_back(history)[:-1]


def _ways_back(history: History) -> list[str]:
    """Returns the ids that were live and were not rolled back, ending with the live one."""
    stack: list[str] = []
    for move in history:
        if move.id in stack and (move.why is None or move.why.startswith(ROLLED_BACK)):
            del stack[len(stack) - stack[::-1].index(move.id) :]
        elif stack[-1:] != [move.id]:
            stack.append(move.id)
    return stack


def _goes_back(move: Move, earlier: History) -> bool:
    if move.why is None:  # Made by `ln`, or by version 0.1.
        return is_rollback(move.id, earlier)
    return move.why.startswith(ROLLED_BACK)
