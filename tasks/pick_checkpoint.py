"""pick-checkpoint: finds the newest complete checkpoint that the recipe means."""

from weightship.steps.pick_checkpoint import pick_checkpoint
from weightship.tasks.step_task import step_task

TASK = step_task(pick_checkpoint, "pick-checkpoint")
