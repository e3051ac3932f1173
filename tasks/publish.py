"""publish: renames the checked release into place."""

from weightship.steps.publish import publish
from weightship.tasks.step_task import step_task

TASK = step_task(publish, "publish")
