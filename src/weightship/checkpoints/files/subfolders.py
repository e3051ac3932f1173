"""What a subfolder that holds a model or an adapter of its own is to the checkpoint around it."""

import re

from weightship.checkpoints.checkpoint import Checkpoint
from weightship.checkpoints.files.ignored import OTHER_CHECKPOINT, why_folder_is_left
from weightship.checkpoints.files.known_names import ADAPTER_CONFIG, CONFIG
from weightship.checkpoints.formats.hugging_face import ADAPTER_FILES, INDEX_SUFFIX, MODEL_FILES
from weightship.checkpoints.trainers.trainer import all_trainers
from weightship.checkpoints.training.steps import step_of, trainer_of
from weightship.storage.folders import Folder
from weightship.storage.release_files import MANIFEST
from weightship.storage.text import read_json_object

_SAVED_AT_THE_END = re.compile(r"(.*[-_])?(best|final|last|latest|merged)([-_].*)?")


def is_adapter_to_place(checkpoint: Checkpoint, folder: Folder) -> bool:
    """Whether it holds an adapter that may be a part of what was trained."""
    if not holds_adapter(folder) or MANIFEST in folder.files:
        return False
    name, config = folder.label.rpartition("/")[2], read_json_object(folder.open(ADAPTER_CONFIG))
    is_step = trainer_of(name.removeprefix("tmp-")) is not None
    if not checkpoint.is_adapter_alone:
        return not is_step or _is_trained_on(checkpoint, folder, config)
    # PEFT saves a second adapter under its name, which may read like a checkpoint's.
    own = checkpoint.json(ADAPTER_CONFIG) or {}
    is_alike = all(
        _unordered(own.get(k)) == _unordered(config.get(k)) for k in ("r", "target_modules")
    )
    is_so_named = (
        step_of(name) is not None and why_folder_is_left(name)
    ) or _SAVED_AT_THE_END.fullmatch(name)
    return not (is_step or _is_a_finished_save(folder) or (is_alike and is_so_named))


def why_model_is_left(folder: Folder, model_type: object) -> str | None:
    """None unless it holds another checkpoint of the model that is released."""
    saved = {file.removesuffix(INDEX_SUFFIX) for file in folder.files}
    if MANIFEST in saved or _is_a_finished_save(folder) or holds_adapter(folder):
        return OTHER_CHECKPOINT
    if CONFIG in saved and saved & set(MODEL_FILES):
        is_alike = read_json_object(folder.open(CONFIG)).get("model_type") == model_type
        return OTHER_CHECKPOINT if is_alike else None
    return None


def holds_adapter(folder: Folder) -> bool:
    has_model = any(name.startswith(MODEL_FILES) for name in folder.files)
    return (
        ADAPTER_CONFIG in folder.files
        and not has_model
        and bool({*ADAPTER_FILES} & {*folder.files})
    )


def _is_a_finished_save(folder: Folder) -> bool:
    return any(each.last_file in folder.files for each in all_trainers())


def _is_trained_on(model: Checkpoint, folder: Folder, config: dict[str, object]) -> bool:
    """Whether the adapter names that model, which was there before it: its base, not its result."""
    named = str(config.get("base_model_name_or_path")).rstrip("/").rpartition("/")[2]
    is_later = folder.open(ADAPTER_CONFIG).written_at >= model.origin.written_at
    return named in (model.label.rpartition("/")[2], ".") and is_later


def _unordered(value: object) -> object:
    return sorted(map(str, value)) if isinstance(value, list) else value
