"""save-serving: streams the plan into the staging folder."""

from weightship.steps.save_serving import save_serving
from weightship.tasks.step_task import step_task

TASK = step_task(save_serving, "save-serving")
