"""promote-by-hand, in a store: verifies the release that a person chose, and points at it."""

from weightship.steps.promote_in_store import promote_in_store_by_hand
from weightship.tasks.step_task import step_task

TASK = step_task(promote_in_store_by_hand, "promote-by-hand")
