"""Reads an FSDP state dict of which each rank has saved its own shards with `torch.save`.

verl saves in this way. Every file has the same keys. A sharded value is a pickled DTensor, which
gives the whole tensor's shape and has two attributes: `_local_tensor`, the rank's shard, and
`_spec`, with the device mesh and a placement (`Shard` or `Replicate`) for each axis of the mesh.
"""

from collections.abc import Sequence
from typing import Any

from weightship.checkpoints.formats.pickles import Inert, as_dict
from weightship.checkpoints.formats.state_dicts import readable_tensors
from weightship.checkpoints.formats.torch_file import read_torch_file
from weightship.errors import InputError, first_line
from weightship.storage.files import File
from weightship.tensors.lazy import Shape, Tensor
from weightship.tensors.views import Joined, Mosaic


def gather_state_dict(files: Sequence[File]) -> dict[str, Tensor]:
    """Joins the DTensor shards that each FSDP rank saved with `torch.save` into whole lazy tensors.

    `files` is in order of rank. A tensor that is no DTensor, such as a buffer, is taken from rank
    0. Raises InputError if the files are damaged, are not of one save, or are sharded by anything
    but FSDP.
    """
    ranks = [as_dict(read_torch_file(file)) for file in files]
    for file, saved in zip(files, ranks, strict=True):
        if saved.keys() != ranks[0].keys():
            raise _mixed_saves_error(f"{file.label} holds other tensors than {files[0].name}")
    whole = {}
    for name, first in ranks[0].items():
        try:
            is_dtensor = isinstance(first, Inert) and "_local_tensor" in _attributes(first)
            # FSDP leaves buffers whole on every rank.
            whole[name] = (
                _join_shards(name, [rank[name] for rank in ranks], files) if is_dtensor else first
            )
        # A pickle can hold any value in any place.
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise InputError(
                f"{files[0].label}: {name} is damaged, or is no DTensor: {first_line(error)}."
            ) from error
    return readable_tensors(whole, files[0].label)


def _join_shards(name: str, dtensors: list[Inert], files: Sequence[File]) -> Tensor:
    """Joins each rank's DTensor shard of the tensor `name` into one lazy tensor.

    `dtensors` and their `files` are in order of rank. Ranks that only replicate earlier ones are
    ignored. Raises InputError if a shard was written by another rank than its position says, or if
    the shards do not add up to the tensor's shape.
    """
    shape: Shape = tuple(dtensors[0].arguments[2])
    axis = _sharded_axis(dtensors[0], f"{files[0].label}: {name}")
    parts: list[Tensor] = []
    corners, filled = [], 0
    # Under hybrid sharding, the first ranks hold all of it, and the others repeat them.
    for rank, (dtensor, file) in enumerate(zip(dtensors, files, strict=True)):
        part = _attributes(dtensor)["_local_tensor"]
        if not isinstance(part, Tensor):
            raise TypeError("a rank's part is no dense tensor")
        if axis is None and part.shape == shape:
            return part
        mesh = _attributes(_attributes(_attributes(dtensor)["_spec"])["mesh"])
        if (mesh.get("_coordinate_on_dim") or [rank])[-1] != rank:
            raise _mixed_saves_error(f"{file.label} is not that of rank {rank}")
        if axis is None or _shape_without(part.shape, axis) != _shape_without(shape, axis):
            break
        parts.append(part)
        corners.append(tuple(filled * (each == axis) for each in range(len(shape))))
        if (filled := filled + part.shape[axis]) == shape[axis]:
            if axis == 0:
                return Joined(shape, part.dtype, tuple(parts))
            return Mosaic(shape, part.dtype, tuple(parts), tuple(corners))
    raise _mixed_saves_error(
        f"The parts of {name} in {files[0].label} and the other ranks do not add up"
    )


def _sharded_axis(dtensor: Inert, label: str) -> int | None:
    """Returns the axis along which a DTensor is sharded, or None if every rank has all of it.

    Raises InputError unless the placements are FSDP's: `Shard` or `Replicate` on the device mesh's
    last axis, and `Replicate` on the others.
    """
    placements = _attributes(_attributes(dtensor)["_spec"])["placements"]
    *outer, inner = kinds = [each.origin.rpartition(".")[2] for each in placements]
    if set(outer) - {"Replicate"} or inner not in ("Replicate", "Shard"):
        raise InputError(
            f"{label} is spread as {', '.join(kinds)}. Only FSDP's sharding is read, and not "
            "tensor or expert parallelism.\nSave a full state dict from the training run."
        )
    return _attributes(placements[-1])["dim"] if inner == "Shard" else None


def _attributes(found: Inert) -> dict[str, Any]:
    """Returns the attributes of a pickled object as one dict, including those in `__slots__`."""
    states = found.state if isinstance(found.state, tuple) else (found.state,)
    return {key: value for state in states for key, value in as_dict(state).items()}


def _shape_without(shape: Shape, axis: int) -> Shape:
    """Returns a shape with one axis left out."""
    return (*shape[:axis], *shape[axis + 1 :])


def _mixed_saves_error(problem: str) -> InputError:
    """Returns an InputError that states `problem`, and asks for the rank files of a single save."""
    return InputError(f"{problem}.\nGather the files of one save, under their own names.")
