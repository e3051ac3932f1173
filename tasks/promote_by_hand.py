"""promote-by-hand: verifies the release that a person chose, and points `latest` at it."""

from weightship.steps.promote_by_hand import promote_by_hand
from weightship.tasks.step_task import step_task

TASK = step_task(promote_by_hand, "promote-by-hand")
