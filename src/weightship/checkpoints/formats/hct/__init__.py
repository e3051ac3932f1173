"""Reads an HCT folder, as haagenti's converters write it: one compressed file for each tensor.

This module finds the files and their tensors' names. A file's first four bytes tell its layout:

- `blocks`: HCTN, the tensor's bytes in compressed blocks.
- `fragments`: HTNS and zstd bundles, which hold fragments that `matrices` decodes.
- `binary` has what those layouts share.

The files do not hold their tensors' names. Writers name a file after its tensor, with `_` for `.`
and `/`. That cannot be undone (`q_norm.weight` and `q.norm.weight` give the same), so names come
from `manifest.json`, or from working out which file each of the base's names would get.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from weightship.checkpoints.formats.hct import blocks, fragments
from weightship.checkpoints.formats.hct.binary import Undecodable, reporting_undecodable
from weightship.checkpoints.formats.safetensors_file import MAX_RANK
from weightship.checkpoints.formats.weights import Hints, Weights
from weightship.errors import InputError, listed
from weightship.storage.files import File, refuse_lfs_pointer
from weightship.storage.folders import Location
from weightship.storage.text import read_json_object
from weightship.tensors.lazy import Shape, Tensor

FORMAT = "hct"
_OPENERS = {
    blocks.MAGIC: blocks.open_blocks,
    fragments.MAGIC: fragments.open_htns,
    fragments.BUNDLE_MAGIC: fragments.open_bundle,
}

MANIFEST = "manifest.json"
SUFFIX = ".hct"
# Follows a file's name, in the fault for a file whose tensor's name is unknown.
_UNNAMED = f"is named neither by a {MANIFEST} nor by a tensor of the base"


@dataclass(frozen=True)
class _Entry:
    """The name of the tensor in one file, and its shape if a manifest gives that."""

    name: str
    shape: Shape | None = None


def read(location: Location, hints: Hints) -> Weights | None:
    """Reads a folder of `.hct` files, or one such file, each of which holds a compressed tensor.

    Returns None if there are none. The tensors' names come from manifest.json, or from matching the
    file names to `hints.known_names`, such as the base model's. Any other tensor is named after its
    file, and is reported in the result's `naming_faults`.
    """
    folder = location.folder
    candidates = folder.files if location.file is None else (location.file,)
    # macOS leaves a ._NAME beside each file that it copies to a foreign disk.
    names = [name for name in candidates if name.endswith(SUFFIX) and not name.startswith("._")]
    if not names:
        return None
    files = {name: folder.open(name) for name in names}
    entries: dict[str, _Entry] = {}
    if MANIFEST in folder.files:
        files[MANIFEST] = folder.open(MANIFEST)
        entries = _read_manifest(files[MANIFEST])
    faults = [
        f"{entry.name} is in {MANIFEST}, but {name} is missing"
        for name, entry in entries.items()
        if location.file is None and name not in files
    ]
    if unlisted := [name for name in names if name not in entries]:
        entries |= _match_names(unlisted, hints.known_names(), folder.label)
    unnamed = tuple(f"{name} {_UNNAMED}" for name in names if name not in entries)

    tensors: dict[str, Tensor] = {}
    for name in names:
        entry = entries.get(name) or _Entry(name.removesuffix(SUFFIX))
        if entry.name in tensors:
            raise InputError(f"{folder.label} has two files for {entry.name}; one is {name}.")
        tensors[entry.name] = _open_tensor(files[name], entry.shape)
    return Weights(
        FORMAT, tensors, tuple(files.values()), (*faults, *unnamed), naming_faults=unnamed
    )


def has_lost_dtype(tensor: Tensor) -> bool:
    """Tells whether a tensor is float32 only because its HCT encoding always decodes to that."""
    is_quantised = isinstance(tensor, blocks.HctBlocks) and tensor.is_quantised
    return is_quantised or isinstance(tensor, fragments.HctFragments)


def _read_manifest(file: File) -> dict[str, _Entry]:
    """Returns the entries of a `manifest.json`, by the name of each tensor's file.

    The manifest is `{"NAME": {"file": ..., "shape": [...]}}`. Raises InputError if an entry is
    malformed, or if two name the same file.
    """
    entries: dict[str, _Entry] = {}
    for name, entry in read_json_object(file).items():
        match entry:
            case {"file": str(target), "shape": list(shape)} if (
                name.isprintable()
                and len(shape) <= MAX_RANK
                and all(type(size) is int and size >= 0 for size in shape)
            ):
                if target in entries:
                    raise InputError(
                        f"{file.label} gives {target} for both {entries[target].name} and {name}; "
                        "one overwrote the other.\nRemove both entries and that file."
                    )
                entries[target] = _Entry(name, tuple(shape))
            case _:
                raise InputError(
                    f"{file.label}: the entry {name!r} has no `file` and `shape`.\n"
                    "Mend it, or move the manifest away so that the base's names are used."
                )
    return entries


def _match_names(files: Iterable[str], known: Collection[str], folder: str) -> dict[str, _Entry]:
    """Matches each `.hct` file name in `files` to the tensor name in `known` that it stands for.

    For example, `lm_head.weight` is saved as `lm_head_weight.hct`. The result is keyed by file
    name, and omits files that fit no name. Raises InputError, naming `folder`, if a file fits
    several.
    """
    candidates = defaultdict(list)
    for name in sorted(set(known)):
        candidates[name.replace(".", "_").replace("/", "_") + SUFFIX].append(name)
    found = {file: candidates[file] for file in files if file in candidates}
    if clashes := [f"{file}: {' or '.join(names)}" for file, names in found.items() if names[1:]]:
        raise InputError(
            f"Some files of {folder} fit several tensor names. Say which in a {MANIFEST}, as "
            f'{{"NAME": {{"file": ..., "shape": [...]}}}}:{listed(clashes)}'
        )
    return {file: _Entry(name) for file, (name,) in found.items()}


def _open_tensor(file: File, listed_shape: Shape | None) -> Tensor:
    """Returns the lazy tensor in one HCT file, of whichever layout.

    `listed_shape` is the manifest's shape for it, if any. Raises InputError if the file is
    malformed or has another shape.
    """
    refuse_lfs_pointer(file)
    magic = file.read(0, 4)
    with reporting_undecodable(file):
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
