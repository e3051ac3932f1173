"""A checkpoint's tokenizer and template, where training saved them into a folder next to it.

PEFT saves a named adapter into a subfolder, and the Trainer saves the rest beside that.
"""

import glob
from collections.abc import Iterable, Mapping
from dataclasses import replace

from weightship.checkpoints.checkpoint import Checkpoint
from weightship.checkpoints.files.ignored import IGNORED
from weightship.checkpoints.files.inventory import Scope, take_inventory, unplaced_error
from weightship.checkpoints.files.known_names import (
    ADAPTER_CONFIG,
    TRAINING_CONFIG,
    is_chat_template,
    is_vocabulary,
    licences_in,
    open_auxiliary_files,
)
from weightship.checkpoints.formats.hugging_face import ADAPTER_FILES, MODEL_FILES
from weightship.checkpoints.token_ids import read_tokens
from weightship.checkpoints.trainers.hf_trainer import TRAINER_STATE, TRAINING_ARGUMENTS
from weightship.errors import InputError
from weightship.storage.files import File
from weightship.storage.folders import Folder, Location
from weightship.storage.locate import folder_above
from weightship.storage.text import read_json_object, read_text

_SUBFOLDERS = ("processor", "tokenizer")
_SIGNS_OF_TRAINING = {"tokenizer_config.json", TRAINER_STATE, TRAINING_ARGUMENTS}


def with_tokenizer_from_elsewhere(
    checkpoint: Checkpoint, base: Checkpoint, scope: Scope
) -> Checkpoint:
    """`base` is the model whose tokenizer the release would have otherwise."""
    own = checkpoint.location.folder
    if any(map(is_vocabulary, checkpoint.files)):
        return checkpoint
    for name in _SUBFOLDERS:
        if name in own.folders and checkpoint.left.get(f"{name}/") != IGNORED:
            left = {path: why for path, why in checkpoint.left.items() if path != f"{name}/"}
            return _adding(replace(checkpoint, left=left), own.subfolder(name), f"{name}/", scope)
    above = folder_above(own) if checkpoint.is_adapter_alone else None
    if above is None or not _SIGNS_OF_TRAINING & set(above.files):
        return checkpoint
    if not any(name.startswith(MODEL_FILES) for name in above.files):
        return _adding(checkpoint, above, "../", scope)
    # That model may be the adapter's base, its merged result, or another run's.
    theirs = open_auxiliary_files(above)
    if any(map(is_vocabulary, theirs)) and _essence(theirs) != _essence(base.files):
        raise InputError(
            f"{checkpoint.label} has no tokenizer, and the model in the folder above it has "
            f"another than {base.label}.\nCopy the one that it was trained with into its folder."
        )
    return checkpoint


def _adding(checkpoint: Checkpoint, folder: Folder, prefix: str, scope: Scope) -> Checkpoint:
    skipped = {ADAPTER_CONFIG, TRAINING_CONFIG, *checkpoint.files, *licences_in(folder)}
    if any(map(is_chat_template, checkpoint.files)):
        skipped |= set(filter(is_chat_template, folder.files))
    files = {
        name: file for name, file in open_auxiliary_files(folder).items() if name not in skipped
    }
    others = {*folder.folders, *ADAPTER_FILES} - _first_names(files)
    ignore = (*scope.files.ignore, *map(glob.escape, others))
    there = take_inventory(
        replace(checkpoint, location=Location(folder), files=files),
        replace(scope, files=scope.files.model_copy(update={"ignore": ignore})),
    )
    if there.loose and checkpoint.origin.step is not None:
        raise unplaced_error(
            there,
            dict.fromkeys(there.loose, f"may be of another step than {checkpoint.origin.name}"),
            "If they are of this one, move them into its folder.",
        )
    left = {
        prefix + path: why for path, why in there.left.items() if path.rstrip("/") not in others
    }
    return replace(
        checkpoint,
        files={**there.files, **checkpoint.files},
        left={**checkpoint.left, **left},
        loose={**checkpoint.loose, **there.loose},
    )


def _first_names(paths: Iterable[str]) -> set[str]:
    return {path.partition("/")[0] for path in paths}


def _essence(files: Mapping[str, File]) -> tuple[object, ...]:
    """What two saves of one tokenizer have in common."""
    tokens, name = read_tokens(files), "tokenizer_config.json"
    template = read_json_object(files[name]).get("chat_template") if name in files else None
    if "chat_template.jinja" in files:
        template = read_text(files["chat_template.jinja"])
    return tokens.ids, tokens.roles.get("eos_token"), tokens.roles.get("pad_token"), template
