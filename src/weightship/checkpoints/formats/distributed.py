"""Reads what `torch.distributed.checkpoint` writes, for FSDP, the Trainer, Lightning and Fabric.

The saved dict is flattened, so that each tensor has one *flat name*, and each tensor is cut into
rectangular *chunks*. Every chunk is a small `torch.save` archive, somewhere in a `.distcp` file.
`.metadata` is a pickle with three tables:

- `state_dict_metadata`: by flat name, a tensor's shape, its dtype, and each chunk's corner (the
  index of its first element) and size.
- `storage_data`: by flat name and corner, the file and the byte range of a chunk.
- `planner_data`: by flat name, the path of keys that the tensor had before the flattening.
"""

import functools
import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from weightship.checkpoints.formats.pickles import read_pickle
from weightship.checkpoints.formats.safetensors_file import is_shape
from weightship.checkpoints.formats.state_dicts import choose_key
from weightship.checkpoints.formats.torch_file import DTYPE_BUILDERS, read_torch_file
from weightship.checkpoints.formats.weights import Hints, Weights
from weightship.errors import InputError, first_line, listed
from weightship.storage.files import File, refuse_lfs_pointer
from weightship.storage.folders import Folder, Location
from weightship.tensors.dtypes import DTYPES
from weightship.tensors.lazy import Shape, Tensor
from weightship.tensors.views import Joined, Mosaic

METADATA = ".metadata"
DATA_SUFFIX = ".distcp"
TRAINER_FOLDER = "pytorch_model_fsdp_0"


def read(location: Location, hints: Hints) -> Weights | None:
    """Reads the `torch.distributed.checkpoint` save at a location, or returns None if it has none.

    It takes the state dict that `hints.state_key` names, or the only one that can be the model, and
    opens only the `.distcp` files that hold it. Raises InputError if one of those, or `.metadata`,
    is missing or damaged.
    """
    folder = _find_folder(location)
    if folder is None:
        return None
    if METADATA not in folder.files:
        raise InputError(
            f"{folder.label} holds {DATA_SUFFIX} files, but no {METADATA}.\nWait until the save "
            "has finished, or copy the folder again with its hidden files. A save with "
            "use_collectives=False is not supported."
        )
    metadata = folder.open(METADATA)
    refuse_lfs_pointer(metadata)
    opened: dict[str, File] = {}

    def open_data(name: str) -> File:
        """Opens a `.distcp` file by name, only once, or raises InputError if it is missing."""
        if name not in opened:
            if name not in folder.files:
                raise InputError(
                    f"{folder.label}/{name} is named by {METADATA}, but missing.\n"
                    "Gather the files of every rank, from every node, in this folder."
                )
            opened[name] = folder.open(name)
            refuse_lfs_pointer(opened[name])
        return opened[name]

    with _reporting_bad_metadata(metadata):
        saved = read_pickle(metadata.stream(), metadata.label, DTYPE_BUILDERS).state
        entries = saved["state_dict_metadata"]
        sets = _sets_of_tensors(entries, saved.get("planner_data") or {})
        shapes = {
            key: {name: entries[flat].state["size"] for name, flat in names.items()}
            for key, names in sets.items()
        }
        key = choose_key(shapes, hints.state_key, folder.label)
        extents = {
            (index.state["fqn"], index.state.get("offset")): extent.state
            for index, extent in saved["storage_data"].items()
        }
        tensors = {
            name: _join_chunks(
                f"{folder.label}: {flat}",
                entries[flat].state,
                functools.partial(_read_chunk, flat, extents, open_data),
            )
            for name, flat in sets[key].items()
        }
    files = (metadata, *(opened[name] for name in sorted(opened)))
    return Weights("torch-distributed", tensors, files, state_key=key or None)


def _find_folder(location: Location) -> Folder | None:
    """Returns the folder of a `torch.distributed.checkpoint` save, or None if none is found.

    `location` may be that folder, its `.metadata`, one of its `.distcp` files, or the Hugging Face
    Trainer's checkpoint above it.
    """
    folder = location.folder
    if location.file is not None:
        return folder if location.file == METADATA or location.file.endswith(DATA_SUFFIX) else None
    if TRAINER_FOLDER in folder.folders:
        folder = folder.subfolder(TRAINER_FOLDER)
    if any(name.endswith(DATA_SUFFIX) for name in folder.files):
        return folder
    if METADATA in folder.files and b"torch.distributed" in folder.open(METADATA).read(0, 64):
        return folder
    return None


@contextmanager
def _reporting_bad_metadata(file: File) -> Iterator[None]:
    """Turns the errors that a malformed `.metadata` causes within the block into an InputError."""
    try:
        yield
    # A pickle can hold any value in any place.
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"{file.label} is damaged, or is not the metadata of a distributed checkpoint: "
            f"{first_line(error)}."
        ) from error


def _sets_of_tensors(entries: dict[str, Any], paths: dict[str, Any]) -> dict[str, dict[str, str]]:
    """Groups the tensors of a distributed checkpoint by the nested dict that they were saved in.

    Args:
        entries: The record in `.metadata` of each saved value, by its flattened key. Values that
            are no tensors are left out.
        paths: For each flattened key, the nested keys that it was joined from.

    Returns:
        Each tensor's flattened key, by its dict's dotted key and then by its name there, as in
        `{"model": {"fc.weight": "model.fc.weight"}}`.
    """
    sets: dict[str, dict[str, str]] = {}
    for flat, entry in entries.items():
        *outer, name = paths.get(flat, (flat,))
        if entry.origin.endswith(".TensorStorageMetadata") and isinstance(name, str):
            is_named = flat.isprintable() and all(isinstance(key, str | int) for key in outer)
            if not is_named or not is_shape(entry.state["size"]):
                raise ValueError(f"the entry of {flat!r} makes no sense")
            sets.setdefault(".".join(map(str, outer)), {})[name] = flat
    return sets


def _read_chunk(
    flat: str, extents: dict[Any, Any], open_data: Callable[[str], File], corner: Shape
) -> tuple[File, Any]:
    """Returns the `.distcp` file that holds one chunk of a tensor, and the chunk as a lazy tensor.

    Raises InputError if the file is truncated, or has no `torch.save` data at that position.

    Args:
        flat: The tensor's key in the checkpoint's `.metadata`.
        extents: The `relative_path`, `offset` and `length` of each chunk, by `(flat, corner)`.
        open_data: Opens a data file by its name.
        corner: The index, in the whole tensor, of the chunk's first element.
    """
    extent = extents[flat, corner]
    file, start, size = open_data(extent["relative_path"]), extent["offset"], extent["length"]
    if not is_shape((start, size)):
        raise ValueError(f"the place of {flat} makes no sense")
    if start + size > file.size:
        raise InputError(
            f"{file.label} is truncated: it has {file.size:,} bytes, and {flat} needs "
            f"{start + size:,}.\nCopy it again, or wait until its writer has finished."
        )
    if extent.get("transform_descriptors") or file.read(start, 2) not in (b"PK", b"\x80\x02"):
        raise InputError(
            f"{file.label} does not hold {flat} where {METADATA} says. It is from another save, "
            "or was written with compression or as safetensors, which are not supported.\n"
            "Save with the default FileSystemWriter, into an empty folder."
        )
    return file, read_torch_file(file, start, size)


def _join_chunks(label: str, entry: Any, chunk_at: Callable[[Shape], tuple[File, Any]]) -> Tensor:
    """Joins the chunks that the ranks saved of one tensor into a lazy tensor.

    `entry` is the tensor's record in `.metadata`. `chunk_at` returns a chunk's file and content,
    given the index of its first element. Raises InputError unless the chunks cover the tensor
    exactly, and each has the shape and dtype that `entry` says.
    """
    shape, properties = entry["size"], entry["properties"].state
    dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
    if dtype not in DTYPES:
        raise InputError(f"{label} has the unsupported type {dtype.origin}.")
    boxes = [(chunk.state["offsets"], chunk.state["sizes"]) for chunk in entry["chunks"]]
    if not all(is_shape(part) and len(part) == len(shape) for box in boxes for part in box):
        raise ValueError(f"the chunks of {label} make no sense")
    # With more ranks than rows, some ranks hold nothing.
    boxes = sorted(box for box in boxes if 0 not in box[1]) if 0 not in shape else boxes[:1]
    _check_cover(label, shape, boxes)

    chunks = []
    for corner, size in boxes:
        file, chunk = chunk_at(corner)
        if not isinstance(chunk, Tensor) or (chunk.shape, chunk.dtype) != (size, dtype):
            raise InputError(
                f"{label} is not in {file.name} as {METADATA} describes it.\n"
                "The folder mixes the files of different saves."
            )
        chunks.append(chunk)
    if len(chunks) == 1:
        return chunks[0]
    if all(chunk.shape[1:] == shape[1:] for chunk in chunks):
        return Joined(shape, dtype, tuple(chunks))
    return Mosaic(shape, dtype, tuple(chunks), tuple(corner for corner, _ in boxes))


def _check_cover(label: str, shape: Shape, boxes: list[tuple[Shape, Shape]]) -> None:
    """Raises InputError unless a tensor's chunks cover its `shape` with no gap and no overlap.

    Each of `boxes` is a chunk's offsets and its sizes. `label` names the tensor in the error.
    """
    if boxes == [((0,) * len(shape), shape)] or _is_exact_cover(shape, boxes):
        return
    held, needed = sum(math.prod(size) for _, size in boxes), math.prod(shape)
    problem = "leave a gap" if held < needed else "overlap, or lie outside it"
    raise InputError(
        f"{label} has the shape {list(shape)}, but its chunks {problem}. They hold {held:,} of "
        f"{needed:,} values.\nEvery rank has to take part in the save. The chunks:"
        + listed(f"{list(size)} at {list(corner)}" for corner, size in boxes)
    )


def _is_exact_cover(shape: Shape, boxes: list[tuple[Shape, Shape]]) -> bool:
    """Tells whether `boxes`, each given as offsets and sizes, tile `shape` with no gap or overlap.

    To avoid comparing every pair, each vertex of a box gets a sign that alternates along every
    edge. Boxes tile a shape exactly when their signed vertices cancel, leaving the shape's own.
    """
    cut = [axis for axis in range(len(shape)) if any(s[axis] != shape[axis] for _, s in boxes)]
    total: Counter[Shape] = Counter()
    for weight, (corner, size) in [(-1, ((0,) * len(shape), shape)), *((1, box) for box in boxes)]:
        ends = tuple(map(operator.add, corner, size))
        if any(map(operator.gt, ends, shape)):
            return False
        for far in itertools.product((False, True), repeat=len(cut)):
            vertex = tuple((ends if f else corner)[axis] for f, axis in zip(far, cut, strict=True))
            total[vertex] += weight * (-1) ** sum(far)
    return not any(total.values())
