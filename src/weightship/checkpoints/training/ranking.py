"""How the checkpoint that a run picked stands to the one in service, where a score decides.

It goes by what the training's folder shows now. A release cannot record that: it may have been
made before the later checkpoints were, or by a recipe that chose in another way.
"""

import contextlib
from statistics import fmean
from typing import Literal

from weightship.checkpoints.trainers.hf_trainer import (
    Json,
    checkpoint_name,
    has_ended_on_its_best,
    log_of,
    recorded_best,
    trainer_state,
)
from weightship.checkpoints.trainers.scores import Scores
from weightship.checkpoints.training.origin import Origin
from weightship.checkpoints.training.run import TrainingRun
from weightship.checkpoints.training.steps import step_folder, step_of
from weightship.errors import InputError
from weightship.opaque import Opaque
from weightship.storage.places import is_place

# None leaves it to the order of checkpoints.
Standing = Literal["better", "worse"] | None


class Ranking(Opaque):
    """A training's scores, as far as a run has seen them.

    Attributes:
        training: At its newest checkpoint, with the Trainer's log up to `last_step`.
        scores: None where the recipe has no `pick`, and only `final_step` counts.
        final_step: That of the checkpoint which the Trainer loaded as its result.
    """

    training: TrainingRun
    last_step: int
    scores: Scores | None = None
    final_step: int | None = None

    def standing(self, picked: Origin, live: Origin) -> Standing:
        """Says whether the picked checkpoint is better or worse than the live one, if known."""
        is_seen = self.training.has_reached(live, self.last_step)
        if self.scores is None and picked.step != self.final_step:
            return "worse" if is_seen and live.step == self.final_step else None
        if not is_seen:
            return None
        is_same = picked.step == live.step and (self.training.log or picked.name == live.name)
        if is_same and (self.scores is None or picked.averaged == live.averaged):
            return None
        if len(picked.averaged) != len(live.averaged):
            return "better"  # The recipe has changed, and no score tells what an average is worth.
        # One that scored better than all that are left has been rotated away.
        return "worse" if self._cost(live) < self._cost(picked) else "better"

    def _cost(self, origin: Origin) -> float:
        if self.scores is None or not self.training.log:
            return 0.0
        steps = (origin.step, *origin.averaged)
        return fmean(self.scores.cost(checkpoint_name(step)) for step in steps)


def ranking_of(newest: Origin, scores: Scores | None) -> Ranking | None:
    """Reads a training's ranking. With no scores, only a Trainer that ended on its best has one."""
    folder = step_folder(newest.location)
    state: Json = {}
    if is_place(folder):
        with contextlib.suppress(InputError):  # Absent, damaged, or rotated away just now.
            state = trainer_state(folder)
    if scores is None and not (state and has_ended_on_its_best(folder, state)):
        return None
    last_step = state.get("global_step")
    return Ranking(
        training=TrainingRun(origin=newest, log=log_of(state)),
        last_step=last_step if isinstance(last_step, int) else newest.step or 0,
        scores=scores,
        final_step=None if scores else step_of(recorded_best(state) or ""),
    )
