"""verify-behaviour: compares the staged model with its source."""

from weightship.steps.verify_behaviour import verify_behaviour
from weightship.tasks.step_task import step_task

TASK = step_task(verify_behaviour, "verify-behaviour")
