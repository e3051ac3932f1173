"""Reads the settings of a model that a trainer saved outside config.json.

There are two sources. training_config.json stands in for config.json beside one trainer's `.pt`
files. Other trainers take config keys such as `rope_scaling` as arguments, and save them only with
those arguments, since an adapter has no config.json to hold them.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from weightship.checkpoints.checkpoint import Checkpoint
from weightship.checkpoints.files.known_names import CONFIG, TRAINING_CONFIG
from weightship.checkpoints.formats.pickles import Inert
from weightship.checkpoints.formats.torch_file import read_torch_file
from weightship.checkpoints.trainers.trainer import all_trainers
from weightship.checkpoints.training.steps import open_step_folder
from weightship.errors import InputError
from weightship.recipe.fields import infer_types
from weightship.recipe.settings import DTYPE_SPELLINGS
from weightship.recipe.yaml_text import MAX_YAML_BYTES, parse_yaml
from weightship.storage.files import File
from weightship.storage.locate import folder_above
from weightship.storage.text import parse_json, read_json, read_text

ROPE_KEYS = ("rope_scaling", "rope_parameters", "rope_theta")

_CONFIG_KEYS = (*ROPE_KEYS, "problem_type")
_MAX_SEARCHED_BYTES = 16 << 20


@dataclass(frozen=True)
class TrainingConfig:
    """The parts of a training_config.json that a release needs.

    Attributes:
        model_name: The base model, as the trainer was given it: a path or a Hub id.
        dtype: The precision of training as a dtype's name, if the file states one.
        lora: The LoRA settings, or None for a training without LoRA.
    """

    model_name: str
    dtype: str | None
    lora: dict[str, Any] | None


def read_training_config(checkpoint: Checkpoint) -> TrainingConfig | None:
    """Reads the base model, precision and LoRA settings from a checkpoint's training_config.json.

    Returns None if there is no such file, or if it lacks `modeling.parameters.model_name` and so is
    in another trainer's format. Raises InputError if the precision or the LoRA settings are
    malformed.
    """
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
    """Returns the release's dtype: `serving_dtype`, or for "keep" that in training_config.json.

    Returns None for "keep" where no such file states a precision. Each tensor then keeps its own
    dtype.
    """
    training = read_training_config(checkpoint)
    trained_in = training.dtype if training else None
    return trained_in if serving_dtype == "keep" else serving_dtype


def open_trainer_arguments(checkpoint: Checkpoint) -> tuple[File, ...]:
    """Opens the trainer's saved arguments, such as training_args.bin, that may set config keys.

    Each file name is taken from the first folder that has it: the checkpoint's, the enclosing one
    such as `checkpoint-500`, or the one above that. Only files that mention a RoPE setting or
    `problem_type` are returned. A checkpoint with a config.json already has those keys, so none are
    returned for it.
    """
    if CONFIG in checkpoint.files:  # A saved config already has these keys.
        return ()
    step = open_step_folder(checkpoint.location.folder)
    folders = filter(None, (checkpoint.location.folder, step, step and folder_above(step)))
    # Text files come first: a trainer built on transformers' Trainer saves its own arguments as
    # text, beside the Trainer's training_args.bin.
    declared = (name for trainer in all_trainers() for name in trainer.argument_files)
    names = sorted(declared, key=lambda name: (name.endswith(".bin"), name))
    found: dict[str, File] = {}
    for folder in folders:
        found |= {n: folder.open(n) for n in names if n in folder.files and n not in found}
    return tuple(file for file in found.values() if _has_a_config_key(file))


def read_config_overrides(checkpoint: Checkpoint) -> tuple[dict[str, Any], File | None]:
    """Returns the RoPE settings and `problem_type` in the trainer's arguments, and their file.

    The first file of `checkpoint.arguments` that has any of those keys decides. Keys that it leaves
    empty or "none" are omitted. Returns `({}, None)` if no file has any.
    """
    for file in checkpoint.arguments:
        arguments = _parse_arguments(file)
        if given := {key: arguments[key] for key in _CONFIG_KEYS if key in arguments}:
            return {
                k: _decode_json_string(v, file) for k, v in given.items() if v and v != "none"
            }, file
    return {}, None


def _has_a_config_key(file: File) -> bool:
    """Tells whether a file's first 16 MiB mention a RoPE setting or `problem_type`."""
    content = file.read(0, _MAX_SEARCHED_BYTES).replace(b"\0", b"")  # So that UTF-16 matches too.
    return any(key.encode() in content for key in _CONFIG_KEYS)


def _parse_arguments(file: File) -> Mapping[str, Any]:
    """Parses a trainer's saved arguments (`torch.save`, YAML or JSON) into a mapping.

    The entries of TRL's `model_init_kwargs` are merged into the top level. Returns {} if the file
    holds no mapping.
    """
    if file.name.endswith(".bin"):
        saved = read_torch_file(file)
        content = saved.state if isinstance(saved, Inert) else saved
    elif file.name.endswith(".yaml"):
        content = infer_types(parse_yaml(read_text(file, MAX_YAML_BYTES), file.label))
    else:
        content = read_json(file)
    if not isinstance(content, dict):
        return {}
    nested = _decode_json_string(content.get("model_init_kwargs"), file)
    return content | (nested if isinstance(nested, dict) else {})


def _decode_json_string(value: object, file: File) -> object:
    """Parses a string that holds a JSON object, and returns any other value as it is.

    A trainer's command line gives a mapping in that form.
    """
    is_json = isinstance(value, str) and value.lstrip().startswith("{")
    return parse_json(str(value), file.label) if is_json else value
