"""promote-in-store: moves a store's `latest` pointer, by the rules or by a person's choice."""

from weightship.steps.promote_in_store import promote_in_store, promote_in_store_by_hand
from weightship.tasks.step_task import step_task

TASK = step_task(promote_in_store, "promote-latest")
BY_HAND = step_task(promote_in_store_by_hand, "promote-by-hand")
