"""DeepSpeed checkpoints, ZeRO stages 1 to 3, read from the rank files without DeepSpeed.

Each rank's optimizer file holds its part of the trained weights, flattened with no names. The
model files hold the names and shapes, the buffers and the frozen weights.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from weightship.checkpoints.formats.safetensors_file import is_shape
from weightship.checkpoints.formats.state_dicts import readable_tensors
from weightship.checkpoints.formats.torch_file import read_torch_file
from weightship.checkpoints.formats.weights import Hints, Weights
from weightship.checkpoints.formats.zero_files import find_tag_folder, open_ranks, require_ranks
from weightship.errors import InputError, first_line, listed
from weightship.storage.folders import Location
from weightship.tensors.dtypes import DTYPES, PLAIN_FLOATS
from weightship.tensors.lazy import Shape, Stored, Tensor
from weightship.tensors.views import Joined, cast, window


def read(location: Location, hints: Hints) -> Weights | None:
    folder = find_tag_folder(location)
    if folder is None:
        return None
    model_files, optimizer_files, is_stage_3 = open_ranks(folder)
    try:
        models = {rank: read_torch_file(file) for rank, file in model_files.items()}
        first = next(iter(models.values()))
        if is_stage_3 or optimizer_files:
            ranks = first.get("dp_world_size") or len(optimizer_files)
            require_ranks(folder, "optim_states", optimizer_files, ranks)
        if is_stage_3:
            require_ranks(folder, "model_states", model_files, ranks)
        optimizers = [read_torch_file(f)["optimizer_state_dict"] for f in optimizer_files.values()]
        tensors = _gather(list(models.values()), optimizers, is_stage_3, folder.label)
    # A pickle can hold any value in any place.
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        found = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise InputError(
            f"{folder.label} is not a ZeRO checkpoint that can be read: {found}.\n"
            "Check that all its files are from one save, or convert it with its zero_to_fp32.py."
        ) from error
    return Weights("deepspeed", tensors, (*model_files.values(), *optimizer_files.values()))


def _gather(
    models: list[Any], optimizers: list[Any], is_stage_3: bool, label: str
) -> dict[str, Tensor]:
    model = models[0]
    if len(steps := {rank.get("global_steps") for rank in models}) > 1:
        raise InputError(f"{label} mixes the files of different steps:{listed(sorted(steps))}")
    if len(set(map(_optimizer_step, optimizers)) - {None}) > 1:
        raise InputError(
            f"{label} mixes the optimizer files of different steps, as a save that was killed "
            "over an older one leaves them.\nUse another checkpoint."
        )
    if any("ds_zero_partition_groups" in rank for rank in optimizers):
        raise InputError(
            f"{label} was trained with expert parallelism, which is not supported.\n"
            "Export the whole model from the training run, and name that."
        )
    live = readable_tensors(model["module"], label)
    if is_stage_3:
        # Stage 3 leaves a placeholder of no or one element for each parameter.
        buffers = model["buffer_names"]
        tensors = {name: live[name] for name in live if name in buffers or live[name].numel > 1}
        tensors |= _frozen_of_stage_3(models)
        tensors |= _trained_of_stage_3(_groups(model), optimizers)
    else:
        tensors = live | readable_tensors(model.get("frozen_param_fragments") or {}, label)
        if optimizers:
            tensors |= _trained_of_stages_1_and_2(_groups(model), optimizers)
    for alias, name in dict(model.get("shared_params") or {}).items():
        if name in tensors:
            tensors[alias] = tensors[name]
        else:  # It was frozen, and saved with exclude_frozen_parameters.
            tensors.pop(alias, None)
    if not all(name.isprintable() for name in tensors):
        raise ValueError("a tensor's name is not text")

    # The optimizer keeps float32 copies; the model that was trained ran on their rounded values.
    dtypes = {name: live[name].dtype for name in live if live[name].dtype in PLAIN_FLOATS}
    return {
        name: cast(tensor, dtypes.get(name, tensor.dtype)) if tensor.dtype == "float32" else tensor
        for name, tensor in tensors.items()
    }


def _optimizer_step(saved: Any) -> object:
    """The count of updates that a rank's optimizer keeps, as a number or as a tensor's bytes."""
    match saved.get("base_optimizer_state") or saved.get("optimizer_state_dict"):
        case {"param_groups": [{"step": step}, *_]} | {"state": {0: {"step": step}}}:
            if isinstance(step, Stored) and step.numel == 1:
                return step.file.read(step.offset, step.nbytes)
            return step if isinstance(step, int | float) else None
    return None


def _groups(model: Any) -> list[dict[str, Shape]]:
    groups = model["param_shapes"]
    if not all(is_shape(shape) for group in groups for shape in group.values()):
        raise ValueError("a parameter's shape makes no sense")
    return groups


def _trained_of_stages_1_and_2(
    groups: list[dict[str, Shape]], optimizers: list[Any]
) -> Iterator[tuple[str, Tensor]]:
    """A group's parameters lie end to end, and the whole run is cut among the ranks."""
    ranks = [rank["single_partition_of_fp32_groups"] for rank in optimizers]
    paddings = optimizers[0].get("param_alignment_paddings") or [[0] * len(g) for g in groups]
    for shapes, gaps, *parts in zip(groups, paddings, *ranks, strict=True):
        if not all(is_shape((gap,)) for gap in gaps):
            raise ValueError("a parameter's padding makes no sense")
        needed = sum(map(math.prod, shapes.values())) + sum(gaps)
        held = sum(part.numel for part in parts)
        # The run may be padded until each rank's part is aligned.
        if not needed <= held < needed + 2 * len(ranks):
            raise ValueError(f"its ranks hold {held:,} values for a group of {needed:,}")
        start = 0
        for (name, shape), gap in zip(shapes.items(), gaps, strict=True):
            yield name, _joined(_cut(parts, start, math.prod(shape)), shape, parts[0])
            start += math.prod(shape) + gap


def _trained_of_stage_3(
    groups: list[dict[str, Shape]], optimizers: list[Any]
) -> Iterator[tuple[str, Tensor]]:
    """Each parameter is cut among the ranks, and a rank's pieces lie end to end."""
    ranks = [rank["fp32_flat_groups"] for rank in optimizers]
    shapes = {name: shape for group in groups for name, shape in group.items()}
    shares = [-(-math.prod(shape) // len(ranks)) for shape in shapes.values()]
    for rank, parts in enumerate(ranks):
        if (held := sum(part.numel for part in parts)) != sum(shares):
            raise ValueError(f"rank {rank} holds {held:,} values instead of {sum(shares):,}")
    start = 0
    for (name, shape), share in zip(shapes.items(), shares, strict=True):
        pieces = [piece for parts in ranks for piece in _cut(parts, start, share)]
        yield name, _joined(_cut(pieces, 0, math.prod(shape)), shape, ranks[0][0])
        start += share


def _frozen_of_stage_3(models: list[Any]) -> Iterator[tuple[str, Tensor]]:
    for name, shape in (models[0].get("frozen_param_shapes") or {}).items():
        pieces = [rank["frozen_param_fragments"][name] for rank in models]
        share = -(-math.prod(shape) // len(pieces))
        if not is_shape(shape) or any(piece.numel != share for piece in pieces):
            raise ValueError(f"the pieces of {name} do not make up its shape")
        yield name, _joined(_cut(pieces, 0, math.prod(shape)), shape, pieces[0])


def _cut(parts: list[Tensor], start: int, count: int) -> list[Tensor]:
    """The pieces of `parts`, laid end to end, that hold `count` elements from `start` on."""
    pieces = []
    for part in parts:
        first, last = max(start, 0), min(start + count, part.numel)
        if first < last:
            pieces.append(_run_of(part, first, last - first))
        start -= part.numel
    return pieces


def _run_of(part: Tensor, first: int, count: int) -> Tensor:
    # A stored tensor of its own, so that what is digested and reported is only these bytes.
    if isinstance(part, Stored):
        offset = part.offset + first * DTYPES[part.dtype].size
        return replace(part, shape=(count,), offset=offset)
    return window(part, (count,), first)


def _joined(pieces: list[Tensor], shape: Shape, like: Tensor) -> Tensor:
    if any(piece.dtype != like.dtype for piece in pieces):
        raise ValueError("its ranks hold different types")
    if len(pieces) > 1:
        return Joined(shape, like.dtype, tuple(pieces))
    return window(pieces[0] if pieces else like, shape)
