"""Where a release stands: in service, out of it, or not yet in it. Nothing here touches a file."""

import itertools

from weightship.release.evaluation import Evaluation
from weightship.release.history import ROLLED_BACK, History, Move, ids_in
from weightship.release.manifest import State


def state_of(release_id: str, evaluation: Evaluation | None, history: History | None) -> State:
    """`history` ends with the live release, and is None where there is no `latest`."""
    if history is None:
        # Worse than a release that it has replaced: a person put it there.
        is_held = evaluation and evaluation.is_worse and not evaluation.against
        return "held" if is_held else "published"
    if ids_in(history[-1:]) == (release_id,):
        return "live"
    departures = [
        _goes_back(following, history[:number])
        for number, (move, following) in enumerate(itertools.pairwise(history), 1)
        if move.id == release_id
    ]
    if departures:
        return "rolled back" if departures[-1] else "replaced"
    return "held" if evaluation and evaluation.is_worse else "waiting"


def live_before(history: History) -> str | None:
    """The release that a rollback goes to. A second one goes further back, not forth again."""
    stack: list[str] = []
    for number, move in enumerate(history):
        if move.id in stack and _goes_back(move, history[:number]):
            del stack[len(stack) - stack[::-1].index(move.id) :]
        elif stack[-1:] != [move.id]:
            stack.append(move.id)
    return stack[-2] if stack[1:] else None


def _goes_back(move: Move, earlier: History) -> bool:
    if move.why is None:  # Made by `ln`, or by version 0.1.
        return move.id in ids_in(earlier)
    return move.why.startswith(ROLLED_BACK)
