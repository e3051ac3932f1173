"""An HCT directory, as haagenti's converters write it: one compressed file for each tensor."""

import math
from dataclasses import replace

from weightship.checkpoints.formats.hct import blocks, fragments
from weightship.checkpoints.formats.hct.binary import Undecodable, naming
from weightship.checkpoints.formats.hct.names import (
    MANIFEST,
    SUFFIX,
    UNNAMED,
    Entry,
    match_names,
    read_manifest,
)
from weightship.checkpoints.formats.weights import Hints, Weights
from weightship.errors import InputError
from weightship.storage.files import File, refuse_lfs_pointer
from weightship.storage.folders import Location
from weightship.tensors.lazy import Shape, Tensor

FORMAT = "hct"
_OPENERS = {
    blocks.MAGIC: blocks.open_blocks,
    fragments.MAGIC: fragments.open_htns,
    fragments.BUNDLE_MAGIC: fragments.open_bundle,
}


def read(location: Location, hints: Hints) -> Weights | None:
    folder = location.folder
    candidates = folder.files if location.file is None else (location.file,)
    # macOS leaves a ._NAME beside each file that it copies to a foreign disk.
    names = [name for name in candidates if name.endswith(SUFFIX) and not name.startswith("._")]
    if not names:
        return None
    files = {name: folder.open(name) for name in names}
    entries: dict[str, Entry] = {}
    if MANIFEST in folder.files:
        files[MANIFEST] = folder.open(MANIFEST)
        entries = read_manifest(files[MANIFEST])
    faults = [
        f"{entry.name} is in {MANIFEST}, but {name} is missing"
        for name, entry in entries.items()
        if location.file is None and name not in files
    ]
    if unlisted := [name for name in names if name not in entries]:
        entries |= match_names(unlisted, hints.known_names(), folder.label)
    unnamed = tuple(f"{name} {UNNAMED}" for name in names if name not in entries)

    tensors: dict[str, Tensor] = {}
    for name in names:
        entry = entries.get(name) or Entry(name.removesuffix(SUFFIX))
        if entry.name in tensors:
            raise InputError(f"{folder.label} has two files for {entry.name}; one is {name}.")
        tensors[entry.name] = _open_tensor(files[name], entry.shape)
    return Weights(
        FORMAT, tensors, tuple(files.values()), (*faults, *unnamed), naming_faults=unnamed
    )


def has_lost_dtype(tensor: Tensor) -> bool:
    """Whether it is float32 only because its encoding decodes to that, whatever went in."""
    is_quantised = isinstance(tensor, blocks.HctBlocks) and tensor.is_quantised
    return is_quantised or isinstance(tensor, fragments.HctFragments)


def _open_tensor(file: File, listed_shape: Shape | None) -> Tensor:
    refuse_lfs_pointer(file)
    magic = file.read(0, 4)
    with naming(file):
        if magic not in _OPENERS:
            raise Undecodable(f"it starts with {magic.hex(' ') or 'nothing'}, as no HCT file does")
        tensor = _OPENERS[magic](file)
        if listed_shape is None or listed_shape == tensor.shape:
            return tensor
        # A bundle knows only its last dimension and the product of the others.
        is_bundle = magic == fragments.BUNDLE_MAGIC
        if is_bundle and (math.prod(listed_shape[:-1]), *listed_shape[-1:]) == tensor.shape:
            return replace(tensor, shape=listed_shape)
        raise Undecodable(
            f"its shape is {list(tensor.shape)}, but {MANIFEST} says {list(listed_shape)}"
        )
