"""A state dict of which each rank has saved its own DTensors with `torch.save`."""

from collections.abc import Sequence
from typing import Any

from weightship.checkpoints.formats.pickles import Inert, as_dict
from weightship.checkpoints.formats.state_dicts import readable_tensors
from weightship.checkpoints.formats.torch_file import read_torch_file
from weightship.errors import InputError, first_line
from weightship.storage.files import File
from weightship.tensors.lazy import Shape, Tensor
from weightship.tensors.views import Joined, Mosaic


def gathered(files: Sequence[File]) -> dict[str, Tensor]:
    """`files` is in the order of the ranks."""
    ranks = [as_dict(read_torch_file(file)) for file in files]
    for file, saved in zip(files, ranks, strict=True):
        if saved.keys() != ranks[0].keys():
            raise _mixed(f"{file.label} holds other tensors than {files[0].name}")
    whole = {}
    for name, first in ranks[0].items():
        try:
            is_spread = isinstance(first, Inert) and "_local_tensor" in _attributes(first)
            # FSDP leaves buffers whole on every rank.
            whole[name] = (
                _joined(name, [rank[name] for rank in ranks], files) if is_spread else first
            )
        # A pickle can hold any value in any place.
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise InputError(
                f"{files[0].label}: {name} is damaged, or is no DTensor: {first_line(error)}."
            ) from error
    return readable_tensors(whole, files[0].label)


def _joined(name: str, spread: list[Inert], files: Sequence[File]) -> Tensor:
    shape: Shape = tuple(spread[0].arguments[2])
    axis = _sharded_axis(spread[0], f"{files[0].label}: {name}")
    parts: list[Tensor] = []
    corners, filled = [], 0
    # Under hybrid sharding, the first ranks hold all of it, and the others repeat them.
    for rank, (dtensor, file) in enumerate(zip(spread, files, strict=True)):
        part = _attributes(dtensor)["_local_tensor"]
        if not isinstance(part, Tensor):
            raise TypeError("a rank's part is no dense tensor")
        if axis is None and part.shape == shape:
            return part
        mesh = _attributes(_attributes(_attributes(dtensor)["_spec"])["mesh"])
        if (mesh.get("_coordinate_on_dim") or [rank])[-1] != rank:
            raise _mixed(f"{file.label} is not that of rank {rank}")
        if axis is None or _without(part.shape, axis) != _without(shape, axis):
            break
        parts.append(part)
        corners.append(tuple(filled * (each == axis) for each in range(len(shape))))
        if (filled := filled + part.shape[axis]) == shape[axis]:
            if axis == 0:
                return Joined(shape, part.dtype, tuple(parts))
            return Mosaic(shape, part.dtype, tuple(parts), tuple(corners))
    raise _mixed(f"The parts of {name} in {files[0].label} and the other ranks do not add up")


def _sharded_axis(dtensor: Inert, label: str) -> int | None:
    placements = _attributes(_attributes(dtensor)["_spec"])["placements"]
    *outer, inner = kinds = [each.origin.rpartition(".")[2] for each in placements]
    if set(outer) - {"Replicate"} or inner not in ("Replicate", "Shard"):
        raise InputError(
            f"{label} is spread as {', '.join(kinds)}. Only FSDP's sharding is read, and not "
            "tensor or expert parallelism.\nSave a full state dict from the training run."
        )
    return _attributes(placements[-1])["dim"] if inner == "Shard" else None


def _attributes(found: Inert) -> dict[str, Any]:
    """A class with slots pickles a pair of dicts."""
    states = found.state if isinstance(found.state, tuple) else (found.state,)
    return {key: value for state in states for key, value in as_dict(state).items()}


def _without(shape: Shape, axis: int) -> Shape:
    return (*shape[:axis], *shape[axis + 1 :])


def _mixed(problem: str) -> InputError:
    return InputError(f"{problem}.\nGather the files of one save, under their own names.")
