"""Reads the step, the series and the trainer from the name of a checkpoint or of its folder.

A *series* is the names that differ only in their numbers, as one training's checkpoints do.
"""

import glob
import re

from weightship.checkpoints.files.known_names import ADAPTER_CONFIG
from weightship.checkpoints.trainers.trainer import Trainer, all_trainers
from weightship.references import parent_of
from weightship.storage.folders import Folder
from weightship.storage.locate import locate
from weightship.storage.paths import exists, resolve_links

# How training scripts commonly name a checkpoint, as in `ckpt_500` or `epoch=3`.
COMMON_STEP_NAME = r"(?:checkpoint|ckpt|step|epoch|iter)[-_=]?[0-9]+"
# Where a step stands within any name. A name with several numbers goes by the first that matches.
_STEP_IN_A_NAME = (
    r"(?:step|iter)s?[-_=]?(\d+)",
    r"(?:checkpoint|ckpt)[-_=]?(\d+)",
    r"epoch[-_=]?(\d+)",
    r"(?:^|[-_])(\d+)(?:\.[a-z]+)?$",
)


def step_of(name: str) -> int | None:
    """Returns the step in a name like `checkpoint-500`, `epoch=2-step=90.ckpt` or `model_40.pt`.

    The trainers' own patterns are tried first. Returns None if the name shows no step.
    """
    declared = (pattern for t in all_trainers() for pattern in (t.step_folder, t.step_file))
    matches = (
        *(re.fullmatch(pattern, name, re.ASCII) for pattern in declared if pattern),
        *(re.search(pattern, name, re.IGNORECASE | re.ASCII) for pattern in _STEP_IN_A_NAME),
    )
    return next((int(match[1]) for match in matches if match), None)


def trainer_of(name: str) -> Trainer | None:
    """Returns the trainer that is known by this name of a checkpoint's folder, or None.

    For example, `checkpoint-500` gives transformers' Trainer. Generic names such as `step_5` give
    None.
    """
    declaring = (each for each in all_trainers() if each.step_folder)
    return next((t for t in declaring if re.fullmatch(str(t.step_folder), name, re.ASCII)), None)


def is_step_name(name: str) -> bool:
    """Tells whether a folder is named after a training step, like `checkpoint-500` or `epoch=3`."""
    is_common = re.fullmatch(rf"(global_(?=step))?{COMMON_STEP_NAME}", name)
    return bool(is_common or trainer_of(name))


def series_of(name: str) -> str:
    """Returns a name without its digits, such as `checkpoint-`, which a training's steps share."""
    return re.sub(r"\d+", "", name)


def glob_for_series(name: str) -> str:
    """Returns a glob for all steps of a training: `checkpoint-500` gives `checkpoint-*`."""
    return re.sub(r"\d+", "*", glob.escape(name))


def step_folder(location: str) -> str:
    """Returns the training step's folder for a model that was saved in a subfolder of it.

    For example, `run/global_step_5/actor` gives `run/global_step_5`. Only an adapter's subfolder
    and those of known trainers, such as verl, are recognised. Any other location is returned as it
    is.
    """
    above = parent_of(location)
    if trainer_of(above.rpartition("/")[2]) and exists(f"{location}/{ADAPTER_CONFIG}"):
        return above  # PEFT saves an adapter under its name.
    matches = (re.fullmatch(t.model_path, location) for t in all_trainers() if t.model_path)
    return next((match[1] for match in matches if match), location)


def open_step_folder(folder: Folder) -> Folder | None:
    """Returns the step's folder, such as `checkpoint-500`: the parent of `folder`, or else itself.

    Links are followed first. Returns None if neither is named after a training step, and for a
    folder on the Hub.
    """
    if folder.commit:
        return None
    above, _, name = real_path(folder).rpartition("/")
    if is_step_name(above.rpartition("/")[2]):
        return locate(above).folder
    return folder if is_step_name(name) else None


def real_path(folder: Folder) -> str:
    """Returns a folder's URL, or its path with all links followed."""
    return resolve_links(folder.label)
