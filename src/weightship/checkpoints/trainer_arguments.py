"""Keys of the config that a trainer took as arguments. An adapter has no config to hold them."""

from collections.abc import Mapping
from typing import Any

from weightship.checkpoints.checkpoint import Checkpoint
from weightship.checkpoints.files.known_names import CONFIG
from weightship.checkpoints.formats.pickles import Inert
from weightship.checkpoints.formats.torch_file import read_torch_file
from weightship.checkpoints.trainers.trainer import all_trainers
from weightship.checkpoints.training.steps import numbered_folder
from weightship.recipe.fields import typed
from weightship.recipe.yaml_text import MAX_YAML_BYTES, parse_yaml
from weightship.storage.files import File
from weightship.storage.locate import folder_above
from weightship.storage.text import parse_json, read_json, read_text

ROPE_KEYS = ("rope_scaling", "rope_parameters", "rope_theta")

_KEYS = (*ROPE_KEYS, "problem_type")
_MAX_BYTES = 16 << 20


def open_trainer_arguments(checkpoint: Checkpoint) -> tuple[File, ...]:
    """Opens the argument files of a checkpoint's step and run with such keys, nearest first."""
    if CONFIG in checkpoint.files:  # What training saved says it all.
        return ()
    step = numbered_folder(checkpoint.location.folder)
    folders = filter(None, (checkpoint.location.folder, step, step and folder_above(step)))
    # A trainer that is built on the Trainer saves its own arguments as text, beside that one's.
    declared = (name for trainer in all_trainers() for name in trainer.argument_files)
    names = sorted(declared, key=lambda name: (name.endswith(".bin"), name))
    found: dict[str, File] = {}
    for folder in folders:
        found |= {n: folder.open(n) for n in names if n in folder.files and n not in found}
    return tuple(file for file in found.values() if _mentions_a_key(file))


def trained_settings(checkpoint: Checkpoint) -> tuple[dict[str, Any], File | None]:
    """From the nearest file that has any of the keys, even if it leaves them unset."""
    for file in checkpoint.arguments:
        arguments = _arguments(file)
        if given := {key: arguments[key] for key in _KEYS if key in arguments}:
            return {k: _unquoted(v, file) for k, v in given.items() if v and v != "none"}, file
    return {}, None


def _mentions_a_key(file: File) -> bool:
    content = file.read(0, _MAX_BYTES).replace(b"\0", b"")  # UTF-16 too.
    return any(key.encode() in content for key in _KEYS)


def _arguments(file: File) -> Mapping[str, Any]:
    if file.name.endswith(".bin"):
        saved = read_torch_file(file)
        content = saved.state if isinstance(saved, Inert) else saved
    elif file.name.endswith(".yaml"):
        content = typed(parse_yaml(read_text(file, MAX_YAML_BYTES), file.label))
    else:
        content = read_json(file)
    if not isinstance(content, dict):
        return {}
    nested = _unquoted(content.get("model_init_kwargs"), file)  # TRL's.
    return content | (nested if isinstance(nested, dict) else {})


def _unquoted(value: object, file: File) -> object:
    """A command line gives a mapping as JSON in a string."""
    is_json = isinstance(value, str) and value.lstrip().startswith("{")
    return parse_json(str(value), file.label) if is_json else value
