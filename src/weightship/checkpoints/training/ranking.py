"""How the checkpoint that a run picked stands to the one in service, where a score decides.

It goes by what the training's folder shows now. A release cannot record that: it may have been
made before the later checkpoints were, or by a recipe that chose in another way.
"""

import contextlib
from statistics import fmean
from typing import Any, Literal

from weightship.checkpoints.checkpoint import step_of
from weightship.checkpoints.training.order import training_of
from weightship.checkpoints.training.origin import Origin
from weightship.checkpoints.training.run import step_folder
from weightship.checkpoints.training.scores import (
    Scores,
    has_ended_on_its_best,
    log_of,
    recorded_best,
    trainer_state,
)
from weightship.checkpoints.training.trainer_log import continues
from weightship.errors import InputError
from weightship.opaque import Opaque
from weightship.storage.places import is_place

# None leaves it to the order of checkpoints.
Standing = Literal["better", "worse"] | None


class Ranking(Opaque):
    """A training, as far as a run has seen it.

    Attributes:
        newest: Its newest checkpoint.
        log: The Trainer's, up to `last_step`. Lightning keeps none.
        scores: None where the recipe has no `pick`, and only `final_step` counts.
        final_step: That of the checkpoint which the Trainer loaded as its result.
    """

    newest: Origin
    log: list[Any]
    last_step: int
    scores: Scores | None = None
    final_step: int | None = None

    def standing(self, picked: Origin, live: Origin) -> Standing:
        is_seen = self._has_seen(live)
        if self.scores is None and picked.step != self.final_step:
            return "worse" if is_seen and live.step == self.final_step else None
        if not is_seen:
            return None
        is_same = picked.step == live.step and (self.log or picked.name == live.name)
        if is_same and (self.scores is None or picked.averaged == live.averaged):
            return None
        if len(picked.averaged) != len(live.averaged):
            return "better"  # The recipe has changed, and no score tells what an average is worth.
        # One that scored better than all that are left has been rotated away.
        return "worse" if self._cost(live) < self._cost(picked) else "better"

    def _has_seen(self, live: Origin) -> bool:
        """Whether it is of this training, and was there to be picked."""
        is_in_log = continues(self.log, live.log)  # This holds when the folder moves.
        if is_in_log is not None:
            return is_in_log and live.step is not None and live.step <= self.last_step
        is_beside = training_of(live) == training_of(self.newest)
        return is_beside and live.written_at <= self.newest.written_at

    def _cost(self, origin: Origin) -> float:
        if self.scores is None or not self.log:
            return 0.0
        steps = (origin.step, *origin.averaged)
        return fmean(self.scores.cost(f"checkpoint-{step}") for step in steps)


def ranking_of(newest: Origin, scores: Scores | None) -> Ranking | None:
    """With no scores, there is one only if the Trainer has ended on its best checkpoint."""
    folder = step_folder(newest.location)
    state: Any = {}
    if is_place(folder):
        with contextlib.suppress(InputError):  # Absent, damaged, or rotated away just now.
            state = trainer_state(folder)
    if scores is None and not (state and has_ended_on_its_best(folder, state)):
        return None
    last_step = state.get("global_step")
    return Ranking(
        newest=newest,
        log=log_of(state),
        last_step=last_step if isinstance(last_step, int) else newest.step or 0,
        scores=scores,
        final_step=None if scores else step_of(recorded_best(state) or ""),
    )
