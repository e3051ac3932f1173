"""promote-latest, in a store: moves the `latest` pointer."""

from weightship.steps.promote_in_store import promote_in_store
from weightship.tasks.step_task import step_task

TASK = step_task(promote_in_store, "promote-latest")
