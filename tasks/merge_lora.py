"""merge-LoRA: plans the adapters into the weights."""

from weightship.steps.merge_lora import merge_lora
from weightship.tasks.step_task import step_task

TASK = step_task(merge_lora, "merge-LoRA")
