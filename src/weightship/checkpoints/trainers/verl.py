"""verl: `global_step_N/actor/`, with a file for each FSDP rank and the config in `huggingface/`."""

import re
from dataclasses import replace

from weightship.checkpoints.files.ignored import COPY, CRITIC, TRAINING_STATE
from weightship.checkpoints.files.known_names import ADAPTER_CONFIG, open_auxiliary_files
from weightship.checkpoints.formats import hugging_face
from weightship.checkpoints.formats.dtensor_files import gather_state_dict
from weightship.checkpoints.formats.weights import Hints, Weights
from weightship.checkpoints.trainers.trainer import Trainer
from weightship.errors import InputError, listed
from weightship.storage.files import File, refuse_lfs_pointer
from weightship.storage.folders import Folder, Location
from weightship.storage.text import json_file, read_json_object

_ACTOR = "actor"
_SAVED_CONFIG, _SAVED_ADAPTER, _MEGATRON = "huggingface", "lora_adapter", "dist_ckpt"
_LORA_SETTINGS = "lora_train_meta.json"
_RANK_FILE = re.compile(r"model_world_size_([1-9]\d{0,5})_rank_\d+\.pt")


def _read_weights(location: Location, hints: Hints) -> Weights | None:
    """Opens the policy's weights in a verl checkpoint, or returns None for any other checkpoint.

    `location` may be `global_step_N/`, its `actor/`, or one rank's file. The weights are gathered
    from the FSDP rank files, or else read from `huggingface/`. The result also has the configs and
    tokenizer, and which files a release ignores. Raises InputError if there are no weights, as may
    be the case in a Megatron save.
    """
    folder, prefix = location.folder, ""
    if location.file is not None and not _RANK_FILE.fullmatch(location.file):
        return None
    if _ACTOR in folder.folders and _is_verl_save(actor := folder.subfolder(_ACTOR)):
        folder, prefix = actor, f"{_ACTOR}/"
    elif not _is_verl_save(folder):
        return None
    saved = folder.subfolder(_SAVED_CONFIG) if _SAVED_CONFIG in folder.folders else None
    if files := _open_rank_files(folder):
        weights = Weights("verl", gather_state_dict(files), files)
    elif not (saved and (weights := hugging_face.read(Location(saved), hints))):  # type: ignore[assignment]
        raise InputError(
            f"{folder.label} has no model_world_size_N_rank_K.pt, and no weights in "
            f"{_SAVED_CONFIG}/.\nFor a Megatron save, run verl.model_merger and name its result."
        )
    auxiliary = open_auxiliary_files(saved) if saved else {}
    if adapter_config := _open_adapter_config(folder):
        auxiliary[ADAPTER_CONFIG] = adapter_config
    ignored = {"data.pt": TRAINING_STATE, "critic/": CRITIC}
    ignored |= {f"{prefix}{name}/": COPY for name in (_SAVED_ADAPTER, _MEGATRON)}
    for name in saved.files if saved else ():
        if name.startswith(("model", "pytorch_model", "adapter_model")) and ".py" not in name:
            ignored[f"{prefix}{_SAVED_CONFIG}/{name}"] = COPY
    return replace(weights, auxiliary_files=auxiliary, ignored=ignored)


def _is_verl_save(folder: Folder) -> bool:
    """Tells whether a folder is one in which verl saved a model.

    It must have FSDP rank files, or else `huggingface/` beside fsdp_config.json or Megatron's
    `dist_ckpt/`.
    """
    is_without_ranks = "fsdp_config.json" in folder.files or _MEGATRON in folder.folders
    has_config = _SAVED_CONFIG in folder.folders
    return any(map(_RANK_FILE.fullmatch, folder.files)) or (is_without_ranks and has_config)


def _open_rank_files(folder: Folder) -> tuple[File, ...]:
    """Opens verl's `model_world_size_N_rank_K.pt` files in a folder, in the order of their ranks.

    Returns an empty tuple if there are none. Raises InputError if a rank is missing, or the files
    are of several world sizes.
    """
    sizes = {int(match[1]) for match in map(_RANK_FILE.fullmatch, folder.files) if match}
    if len(sizes) > 1:
        raise InputError(
            f"{folder.label} holds the rank files of several saves, with the world sizes "
            f"{sorted(sizes)}.\nRemove the stale ones."
        )
    names = [f"model_world_size_{size}_rank_{rank}.pt" for size in sizes for rank in range(size)]
    if missing := sorted(set(names) - set(folder.files)):
        raise InputError(
            f"{folder.label} lacks {len(missing)} of its {len(names)} ranks:{listed(missing)}\n"
            "Gather the files of every rank, from every node, in this folder."
        )
    files = tuple(map(folder.open, names))
    for file in files:
        refuse_lfs_pointer(file)
    return files


def _open_adapter_config(folder: Folder) -> File | None:
    """Opens the adapter_config.json of a verl actor's folder, or returns None if it has no LoRA.

    Newer versions of verl record only the rank and alpha, in lora_train_meta.json, from which a
    config is made in memory.
    """
    if saved := folder.find(f"{_SAVED_ADAPTER}/{ADAPTER_CONFIG}"):
        return saved.open()
    if _LORA_SETTINGS not in folder.files:
        return None
    file = folder.open(_LORA_SETTINGS)
    return json_file(file.label, {"peft_type": "LORA"} | read_json_object(file))


TRAINER = Trainer(
    name="verl",
    model_path=rf"(.*step_\d+)/{_ACTOR}",
    read_weights=_read_weights,
    ignored_folders={TRAINING_STATE: r"global_step_\d+"},
    unmerged_adapter=f"{_SAVED_ADAPTER}/",
)
