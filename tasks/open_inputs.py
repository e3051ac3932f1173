"""open-inputs: holds every input open, so that a trainer may rotate it away."""

from weightship.steps.open_inputs import open_inputs
from weightship.tasks.step_task import step_task

TASK = step_task(open_inputs, "open-inputs")
