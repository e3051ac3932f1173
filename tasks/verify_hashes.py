"""verify-hashes: reads the staged files back."""

from weightship.steps.verify_hashes import verify_hashes
from weightship.tasks.step_task import step_task

TASK = step_task(verify_hashes, "verify-hashes")
