"""training_config.json, which stands in for config.json beside a trainer's `.pt`."""

from dataclasses import dataclass
from typing import Any

from weightship.checkpoints.checkpoint import Checkpoint
from weightship.checkpoints.files.known_names import TRAINING_CONFIG
from weightship.errors import InputError
from weightship.recipe.model import DTYPE_SPELLINGS


@dataclass(frozen=True)
class TrainingConfig:
    model_name: str
    dtype: str | None
    lora: dict[str, Any] | None


def read_training_config(checkpoint: Checkpoint) -> TrainingConfig | None:
    """None also where another trainer wrote a file of that name."""
    content = checkpoint.json(TRAINING_CONFIG) or {}
    match content:
        case {"modeling": {"parameters": {"model_name": str(model_name)}}}:
            label = checkpoint.files[TRAINING_CONFIG].label
        case _:
            return None
    training, lora = content.get("training"), content.get("lora")
    precision = training.get("precision") if isinstance(training, dict) else None
    if precision is not None and str(precision) not in DTYPE_SPELLINGS:
        raise InputError(f"{label}: training.precision is {precision!r}; use fp32, fp16 or bf16.")
    if lora is not None and not isinstance(lora, dict):
        raise InputError(f"{label}: lora should be null or hold r and lora_alpha.")
    return TrainingConfig(model_name, DTYPE_SPELLINGS.get(str(precision)), lora)


def release_dtype(serving_dtype: str, checkpoint: Checkpoint) -> str | None:
    """The recipe's, or else the precision of training. None keeps each tensor's own."""
    training = read_training_config(checkpoint)
    trained_in = training.dtype if training else None
    return trained_in if serving_dtype == "keep" else serving_dtype
