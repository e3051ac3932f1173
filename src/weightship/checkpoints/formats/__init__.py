"""Reads the weights of a checkpoint, in any supported format, as lazy tensors.

Start with `read_weights` below, and with `weights.py` for what a format is given and returns.

- The formats, in the order in which they are tried: `hugging_face`, `distributed`
  (torch.distributed.checkpoint), `zero` (DeepSpeed), `hct` and `single_file`.
- The containers that they are built on: `safetensors_file`, `torch_file` and `pickles`.
- `state_dicts` finds the model among all that a trainer saved, and `dtensor_files` joins the state
  dicts that FSDP ranks saved one by one.
- `gguf_file` reads a GGUF header, to inspect a file or check an export.

To add a format, write a module with a function `read(location, hints)` and list it in `_FORMATS`.
The function returns None where the location is not in its format, reads no tensor data, and does
not import torch.
"""

from weightship.checkpoints.formats import distributed, hct, hugging_face, single_file, zero
from weightship.checkpoints.formats.weights import Hints, Weights
from weightship.checkpoints.trainers.trainer import all_trainers
from weightship.errors import InputError, listed
from weightship.storage.folders import Location

_FORMATS = (hugging_face.read, distributed.read, zero.read, hct.read, single_file.read)


def find_weights(location: Location, hints: Hints) -> Weights | None:
    """Opens the weights in a file or folder as lazy tensors, or returns None if no format fits.

    Layouts particular to one trainer, such as verl's, are tried before the general formats.
    """
    layouts = (each.read_weights for each in all_trainers() if each.read_weights)
    return next(filter(None, (read(location, hints) for read in (*layouts, *_FORMATS))), None)


def read_weights(location: Location, hints: Hints) -> Weights:
    """Opens the weights in a file or folder as lazy tensors, in any supported format.

    If no format fits, it raises an InputError that lists the folder's contents.
    """
    if weights := find_weights(location, hints):
        return weights
    folder = location.folder
    entries = [*folder.files, *(f"{name}/" for name in folder.folders)]
    raise InputError(
        f"{location.label} holds no model. Name a checkpoint's own file or folder.\n"
        + (f"What is there:{listed(entries, 30)}" if entries else "The folder is empty.")
    )
