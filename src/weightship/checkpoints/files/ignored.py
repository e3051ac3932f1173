"""Knows by name the files and folders that stay out of a release, and gives the reason for each.

The names here are common to many trainers and publishers. Those of one trainer are in its own
module, in `trainers`.
"""

import re
from collections.abc import Iterable, Mapping

from weightship.checkpoints.trainers.trainer import all_trainers
from weightship.checkpoints.training.steps import COMMON_STEP_NAME, trainer_of
from weightship.client.witness.file import WITNESS
from weightship.storage.release_files import RECORDS

# The reasons for leaving a file behind, worded as reports show them.
TRAINING_STATE = "training state"
OTHER_CHECKPOINT = "another checkpoint"
REFERENCE = "the reference model"
CRITIC = "the critic"
COPY = "a second copy of the weights"
EXPORT = "an export for another runtime"
IGNORED_BY_RECIPE = "files.ignore"
UNREAD = "read by no loader"

# For each reason, a pattern that matches a whole name. The first match counts.
_FILES = {
    "a witness": re.escape(WITNESS),
    TRAINING_STATE: r".*\.distcp"
    r"|(optim|optimizer|optimizer_states?|(lr_)?scheduler|scaler|amp|sampler|dataloader"
    r"|dl_state_dict|rng_state|random_states|extra_state|recipe_state|training_state)([-_]?(\d+|rank|world).*)?"
    r"\.(pt|pth|bin|pkl|safetensors)",
    OTHER_CHECKPOINT: rf"({COMMON_STEP_NAME}.*|last)\.(pt|pth|ckpt)",
    # Other layouts and precisions, whose tensors cannot be compared by name.
    COPY: r"consolidated[-.\d\w]*\.(safetensors|pth|pt)|pytorch_model_fsdp(_\d+)?\.bin"
    r"|(tf|flax|rust)_model[-\w]*\.(h5|msgpack|ot)|.*\.index(\.\w+)?\.json"
    r"|(pytorch_)?model\.(b?fp?\d+)[-\w]*\.(bin|safetensors)",
    EXPORT: r".*\.(onnx|onnx_data|gguf|tflite|mlmodel|nemo|pte)|openvino_.*",
    "the records of that release": "|".join(map(re.escape, RECORDS)),
    UNREAD: r"\..*",
}
_FOLDERS = {
    TRAINING_STATE: r"runs|wandb|mlruns|(.*[-_])?logs|tensorboard|optimizer_\d+",
    OTHER_CHECKPOINT: rf"{COMMON_STEP_NAME}.*|checkpoints|tmp([-_.].*)?",
    REFERENCE: r"ref|reference|ref_(model|adapter)",
    COPY: r"original|pytorch_model_fsdp_\d+",
    EXPORT: r"onnx|openvino|coreml|metal|gguf|.*\.(mlpackage|mlmodelc)",
    UNREAD: r"\..*|__pycache__|venv|node_modules",
}
_WEIGHTS = re.compile(r".*\.(safetensors|bin|pt|pth|pth\.tar|ckpt|hct|h5|msgpack|ot|npz|keras)")


def reason_to_ignore_file(name: str) -> str | None:
    """Returns the reason to keep a file of this name out of a release, if one is known."""
    return _first_matching_reason(name, [*(each.ignored_files for each in all_trainers()), _FILES])


def reason_to_ignore_folder(name: str) -> str | None:
    """Returns the reason to keep a folder of this name out of a release, if one is known."""
    reason = _first_matching_reason(
        name, [*(each.ignored_folders for each in all_trainers()), _FOLDERS]
    )
    return reason or (OTHER_CHECKPOINT if trainer_of(name) else None)


def is_named_like_weights(name: str) -> bool:
    """Tells whether a file's name ends in a suffix of weight files, such as `.safetensors`."""
    return _WEIGHTS.fullmatch(name.lower()) is not None


def _first_matching_reason(name: str, tables: Iterable[Mapping[str, str]]) -> str | None:
    """Returns the first reason to ignore `name`, from tables that map a reason to a regex.

    The regex must match the whole name. Returns None if none does.
    """
    rules = (rule for table in tables for rule in table.items())
    return next((reason for reason, pattern in rules if re.fullmatch(pattern, name)), None)
