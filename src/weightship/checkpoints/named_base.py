"""The base that a checkpoint names, read as its trainer meant it."""

import os
from collections.abc import Iterator
from pathlib import Path

from weightship.checkpoints.checkpoint import Checkpoint
from weightship.checkpoints.files.known_names import ADAPTER_CONFIG, CONFIG
from weightship.checkpoints.training_config import read_training_config
from weightship.errors import InputError
from weightship.references import is_hub_id, path_or_hub_id
from weightship.storage.files import File
from weightship.storage.locate import locate
from weightship.storage.text import read_json_object


def open_adapter_config(checkpoint: Checkpoint) -> File | None:
    training = read_training_config(checkpoint)
    path = training.lora.get("adapter_path") if training and training.lora else None
    if not path:
        return checkpoint.files.get(ADAPTER_CONFIG)
    try:
        folder = next(_folders_called(str(path), checkpoint), None)
        return locate(str(folder or path)).folder.open(ADAPTER_CONFIG)
    except InputError as error:
        raise InputError(
            f"{error}\nIt is the lora.adapter_path of the training_config.json beside "
            f"{checkpoint.label}, and its settings rule the merge."
        ) from error


def named_base(checkpoint: Checkpoint, adapter_config: File | None) -> str | None:
    """An absolute path, a URL, or a Hub id with the revision that was trained on."""
    if training := read_training_config(checkpoint):
        return _as_trainer_meant(training.model_name, checkpoint)
    settings = read_json_object(adapter_config) if adapter_config else {}
    if not settings.get("base_model_name_or_path"):
        return None
    reference = _as_trainer_meant(str(settings["base_model_name_or_path"]), checkpoint)
    if settings.get("revision") and not reference.startswith("/"):
        return f"{reference}@{settings['revision']}"
    return reference


def _as_trainer_meant(text: str, checkpoint: Checkpoint) -> str:
    for folder in _folders_called(text, checkpoint):
        if not is_hub_id(text) or not Path(checkpoint.label).is_relative_to(folder):
            if (folder / CONFIG).exists():
                return str(folder)
        # Outputs are often named after the model: `out/acme/tiny/checkpoint-10` for `acme/tiny`.
        elif _may_be_a_base(folder, checkpoint) and not _is_on_the_hub(text):
            return str(folder)
    reference = path_or_hub_id(text, Path.cwd())
    if (
        is_hub_id(text)
        and reference.startswith("/")
        and Path(checkpoint.label).is_relative_to(reference)
    ):
        raise InputError(
            f"{checkpoint.label} names the base {text}, which from here is its own output folder."
            "\nSet base: to the model that it was trained on, or run from another folder."
        )
    return reference


def _folders_called(text: str, checkpoint: Checkpoint) -> Iterator[Path]:
    """A relative path began at the trainer's working folder, most likely one above the file."""
    if checkpoint.label.startswith("/"):
        for start in (Path(checkpoint.label), *Path(checkpoint.label).parents):
            if os.path.isdir(start / text):  # noqa: PTH112 - Path.is_dir raises on a long name
                yield Path(os.path.normpath(start / text))


def _may_be_a_base(folder: Path, checkpoint: Checkpoint) -> bool:
    """Whether a folder held a model before this training, and nothing says that one wrote it."""
    config = folder / CONFIG
    return (
        config.exists()
        and config.stat().st_mtime <= checkpoint.origin.written_at
        and checkpoint.origin.step is None
        and not any(any(folder.glob(sign)) for sign in ("checkpoint-*", "train*_*.*"))
    )


def _is_on_the_hub(text: str) -> bool:
    try:
        return locate(text).folder.commit is not None
    except InputError:
        return False
