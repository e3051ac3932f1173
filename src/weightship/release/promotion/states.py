"""Where a release stands: in service, out of it, or not yet in it. Nothing here touches a file."""

import itertools

from weightship.release.evaluation import Evaluation
from weightship.release.manifest import Manifest, State
from weightship.release.promotion.history import History, ids_in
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
    departures = [after for move, after in itertools.pairwise(history) if move.id == release_id]
    if departures:
        return "rolled back" if departures[-1].kind == "rollback" else "replaced"
    return "held" if is_worse or unproven_checks(release) else "waiting"
