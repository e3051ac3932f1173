"""Reads one file of weights: safetensors, or anything that `torch.save` wrote (Lightning too)."""

from weightship.checkpoints.formats.gguf_file import is_gguf
from weightship.checkpoints.formats.safetensors_file import is_safetensors, read_header
from weightship.checkpoints.formats.state_dicts import choose_state_dict
from weightship.checkpoints.formats.torch_file import is_torch_file, read_torch_file
from weightship.checkpoints.formats.weights import Hints, Weights
from weightship.errors import InputError
from weightship.storage.files import File, refuse_lfs_pointer
from weightship.storage.folders import Location


def read(location: Location, hints: Hints) -> Weights | None:
    """Reads the weights in a safetensors or torch file, or returns None for a folder."""
    return None if location.file is None else read_file(location.open(), hints.state_key)


def read_file(file: File, state_key: str | None = None) -> Weights:
    """Reads a safetensors or torch file as lazy tensors, telling its format by its first bytes.

    Raises InputError for any other format. `state_key` chooses among the state dicts in a torch
    file, such as "model" and "ema".
    """
    refuse_lfs_pointer(file)
    if is_torch_file(file):
        key, tensors = choose_state_dict(read_torch_file(file), state_key, file.label)
        return Weights("torch", tensors, (file,), state_key=key)
    if is_safetensors(file):
        return Weights("safetensors", read_header(file)[0], (file,))
    if is_gguf(file):
        raise InputError(
            f"{file.label} is a GGUF file, which only `weightship inspect` reads.\n"
            "Name the model that it was made from."
        )
    raise InputError(
        f"{file.label} ({file.size:,} bytes) is neither a safetensors file nor one that "
        "torch.save wrote."
    )
