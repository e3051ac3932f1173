"""Checkpoint formats. To add one, write a module with a `read` function and list it here.

`read(location, hints)` returns None where the location is not in its format, reads no tensor
data, and does not import torch.
"""

from weightship.checkpoints.formats import distributed, hct, hugging_face, single_file, zero
from weightship.checkpoints.formats.weights import Hints, Weights
from weightship.checkpoints.trainers.trainer import all_trainers
from weightship.errors import InputError, listed
from weightship.storage.folders import Location

_FORMATS = (hugging_face.read, distributed.read, zero.read, hct.read, single_file.read)


def find_weights(location: Location, hints: Hints) -> Weights | None:
    """Reads the weights at a location, if any. A trainer's own layout comes before the formats."""
    layouts = (each.read_weights for each in all_trainers() if each.read_weights)
    return next(filter(None, (read(location, hints) for read in (*layouts, *_FORMATS))), None)


def read_weights(location: Location, hints: Hints) -> Weights:
    if weights := find_weights(location, hints):
        return weights
    folder = location.folder
    entries = [*folder.files, *(f"{name}/" for name in folder.folders)]
    raise InputError(
        f"{location.label} holds no model. Name a checkpoint's own file or folder.\n"
        + (f"What is there:{listed(entries, 30)}" if entries else "The folder is empty.")
    )
