"""derive-CoreML-CTC: builds the Core ML bundle in the staging folder."""

from weightship.steps.derive_coreml_ctc import derive_coreml_ctc
from weightship.tasks.step_task import step_task

TASK = step_task(derive_coreml_ctc, "derive-CoreML-CTC")
