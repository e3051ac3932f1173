"""load-checkpoint: turns the inputs into a lazy table of tensors."""

from weightship.steps.load_checkpoint import load_checkpoint
from weightship.tasks.step_task import step_task

TASK = step_task(load_checkpoint, "load-checkpoint")
