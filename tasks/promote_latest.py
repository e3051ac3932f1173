"""promote-latest: moves the `latest` link and removes old releases."""

from weightship.steps.promote_latest import promote_latest
from weightship.tasks.step_task import step_task

TASK = step_task(promote_latest, "promote-latest")
