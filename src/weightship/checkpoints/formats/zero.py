"""Reads a DeepSpeed checkpoint of ZeRO stage 1, 2 or 3 from its rank files, without DeepSpeed.

One save is a *tag folder*, such as `global_step100`; the file `latest` beside it names the newest.
The folder holds two kinds of torch file:

- `*_optim_states.pt`, one for each rank, holds the rank's part of the trained weights in float32,
  flattened and with no names.
- `*_model_states.pt` holds the names and shapes, the buffers and the frozen weights. Stages 1 and 2
  write one, and stage 3 writes one for each rank.

The first half of this module finds the files and checks that every rank's is there. The second half
puts the tensors together.
"""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from weightship.checkpoints.formats.safetensors_file import is_shape
from weightship.checkpoints.formats.state_dicts import readable_tensors
from weightship.checkpoints.formats.torch_file import (
    is_torch_file,
    name_when_saved,
    read_torch_file,
)
from weightship.checkpoints.formats.weights import Hints, Weights
from weightship.errors import InputError, first_line, listed
from weightship.storage.files import File, refuse_lfs_pointer
from weightship.storage.folders import Folder, Location
from weightship.storage.text import read_text
from weightship.tensors.dtypes import DTYPES, PLAIN_FLOATS
from weightship.tensors.lazy import Shape, Stored, Tensor
from weightship.tensors.views import Joined, cast, window

LATEST = "latest"
MAX_TAG_BYTES = 4096

# The name of any file of a save, whatever the parallelism.
_ANY_STATES = re.compile(r"(.*mp_rank_\d+_(model|optim)|layer_\d+(-model_\d+)?-model)_states\.pt")
# The name of a file of data-parallel training. Its groups are the rank, if any, and the kind.
_RANK_STATES = re.compile(
    r"(?:(?:bf16_)?zero_pp_rank_([0-9]+)_?)?mp_rank_00_(model|optim)_states(?:\.pt)?"
)


def read(location: Location, hints: Hints) -> Weights | None:
    """Reads the DeepSpeed ZeRO save at a location as whole lazy tensors, or returns None if none.

    Raises InputError if a rank's file is missing, or if the files do not fit together.
    """
    folder = _find_tag_folder(location)
    if folder is None:
        return None
    model_files, optimizer_files, is_stage_3 = _open_ranks(folder)
    try:
        models = {rank: read_torch_file(file) for rank, file in model_files.items()}
        first = next(iter(models.values()))
        if is_stage_3 or optimizer_files:
            ranks = first.get("dp_world_size") or len(optimizer_files)
            _require_ranks(folder, "optim_states", optimizer_files, ranks)
        if is_stage_3:
            _require_ranks(folder, "model_states", model_files, ranks)
        optimizers = [read_torch_file(f)["optimizer_state_dict"] for f in optimizer_files.values()]
        tensors = _gather_tensors(list(models.values()), optimizers, is_stage_3, folder.label)
    # A pickle can hold any value in any place.
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        found = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise InputError(
            f"{folder.label} is not a ZeRO checkpoint that can be read: {found}.\n"
            "Check that all its files are from one save, or convert it with its zero_to_fp32.py."
        ) from error
    return Weights("deepspeed", tensors, (*model_files.values(), *optimizer_files.values()))


def _find_tag_folder(location: Location) -> Folder | None:
    """Returns the folder of one DeepSpeed save, such as `global_step100`, or None if none is found.

    `location` may be that folder, a `*_states.pt` file in it, or the folder above it, where the
    file `latest` names the save to take. Raises InputError if `latest` names a missing folder, or
    if there are several saves and no `latest`.
    """
    folder = location.folder
    if location.file is not None:
        return folder if _ANY_STATES.fullmatch(location.file) else None
    if _has_rank_files(folder):
        return folder
    if LATEST in folder.files:
        tag = read_text(folder.open(LATEST), MAX_TAG_BYTES).strip()
        if tag not in folder.folders:
            raise InputError(
                f"{folder.label}/{LATEST} names {tag!r}, which is not in that folder.\n"
                "Name the folder of the step that you want."
            )
        tags = [tag]
    else:
        tags = [name for name in folder.folders if re.fullmatch(r"global_step\d+|checkpoint", name)]
    saves = [save for save in map(folder.subfolder, tags) if _has_rank_files(save)]
    if len(saves) > 1:
        raise InputError(
            f"{folder.label} holds several DeepSpeed saves, and no file `{LATEST}`. Name one:"
            + listed(save.label for save in saves)
        )
    return saves[0] if saves else None


def _has_rank_files(folder: Folder) -> bool:
    """Tells whether a folder has a file named like DeepSpeed's `mp_rank_00_model_states.pt`.

    The optimizer's files and those of pipeline layers count too.
    """
    return any(map(_ANY_STATES.fullmatch, folder.files))


def _open_ranks(folder: Folder) -> tuple[dict[int, File], dict[int, File], bool]:
    """Opens the `*_model_states.pt` and `*_optim_states.pt` files of a DeepSpeed save.

    Raises InputError if their names show tensor, pipeline or expert parallelism, if a rank has two
    files of one kind, or if there is no model file.

    Returns:
        The model files by rank, the optimizer files by rank, and whether the save is of ZeRO stage
        3, whose model files have a rank in their names.
    """
    names = [name for name in folder.files if _ANY_STATES.fullmatch(name)]
    matches = [match for match in map(_RANK_STATES.fullmatch, names) if match]
    if others := [name for name in names if not _RANK_STATES.fullmatch(name)]:
        raise InputError(
            f"{folder.label} was trained with tensor, pipeline or expert parallelism, which is "
            f"not supported.\nExport the whole model from the training run, and name that. "
            f"The files that say so:{listed(others, 4)}"
        )
    files: dict[str, dict[int, File]] = {"model": {}, "optim": {}}
    for match in sorted(matches, key=_rank_of):
        ranks = files[match[2]]
        if _rank_of(match) in ranks:
            raise InputError(
                f"{folder.label} holds both {ranks[_rank_of(match)].name} and {match[0]}; one is "
                "left from an earlier save.\nRemove the stale one."
            )
        ranks[_rank_of(match)] = _open_rank_file(folder, match)
    if not files["model"]:
        raise InputError(
            f"{folder.label} holds DeepSpeed's optimizer files, but no *_model_states.pt.\n"
            "Gather the files of every rank, from every node, in this folder."
        )
    return files["model"], files["optim"], any(m[1] and m[2] == "model" for m in matches)


def _open_rank_file(folder: Folder, match: re.Match[str]) -> File:
    """Opens the DeepSpeed rank file in `folder` whose name is the text of `match`.

    Raises InputError if it is no torch file, or is a renamed copy of another rank's.
    """
    file = folder.open(match[0])
    refuse_lfs_pointer(file)
    if not is_torch_file(file):
        raise InputError(f"{file.label} ({file.size:,} bytes) is not a file that torch.save wrote.")
    # Nothing else in a rank's file says which rank wrote it.
    saved = _RANK_STATES.fullmatch(name_when_saved(file) or "")
    if saved and _rank_of(saved) != _rank_of(match):
        raise InputError(
            f"{file.label} is a copy of the file of rank {_rank_of(saved)}.\n"
            f"Fetch the file that rank {_rank_of(match)} wrote."
        )
    return file


def _rank_of(match: re.Match[str]) -> int:
    """Returns N for a DeepSpeed file name matched as `zero_pp_rank_N_...`, or 0 if it has no N."""
    return int(match[1] or 0)


def _require_ranks(folder: Folder, kind: str, files: Mapping[int, File], ranks: int) -> None:
    """Raises InputError unless `files` has a DeepSpeed file for exactly the ranks 0 to `ranks - 1`.

    `folder` and `kind`, which is "model_states" or "optim_states", only serve the message.
    """
    missing = itertools.islice((rank for rank in range(max(ranks, 1)) if rank not in files), 1000)
    if names := [f"zero_pp_rank_{rank}_mp_rank_00_{kind}.pt" for rank in missing]:
        raise InputError(
            f"{folder.label} was saved by {ranks} ranks, and lacks some of their files.\n"
            f"Gather the files of every rank, from every node, in this folder:{listed(names)}"
        )
    if surplus := [file.name for rank, file in files.items() if rank >= ranks]:
        raise InputError(
            f"{folder.label} was saved by {ranks} ranks, but holds the files of more.\n"
            f"Remove those left from an earlier save:{listed(surplus)}"
        )


def _gather_tensors(
    models: list[Any], optimizers: list[Any], is_stage_3: bool, label: str
) -> dict[str, Tensor]:
    """Joins the ranks' parts of a DeepSpeed save into whole lazy tensors, in the dtype of training.

    Raises InputError if the files are of different steps, or show expert parallelism.

    Args:
        models: The contents of the `*_model_states.pt` files, in order of rank.
        optimizers: Each rank's `optimizer_state_dict`, with its float32 master weights. It may be
            empty for ZeRO stages 1 and 2, whose model file holds whole tensors too.
        label: Names the folder in errors.
    """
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
    module = readable_tensors(model["module"], label)
    if is_stage_3:
        # Stage 3 leaves a placeholder of no or one element for each parameter.
        buffers = model["buffer_names"]
        tensors = {
            name: module[name] for name in module if name in buffers or module[name].numel > 1
        }
        tensors |= _frozen_of_stage_3(models)
        tensors |= _trained_of_stage_3(_parameter_groups(model), optimizers)
    else:
        tensors = module | readable_tensors(model.get("frozen_param_fragments") or {}, label)
        if optimizers:
            tensors |= _trained_of_stages_1_and_2(_parameter_groups(model), optimizers)
    for alias, name in dict(model.get("shared_params") or {}).items():
        if name in tensors:
            tensors[alias] = tensors[name]
        else:  # It was frozen, and saved with exclude_frozen_parameters.
            tensors.pop(alias, None)
    if not all(name.isprintable() for name in tensors):
        raise ValueError("a tensor's name is not text")

    # The optimizer keeps float32 copies; the model that was trained ran on their rounded values.
    dtypes = {name: module[name].dtype for name in module if module[name].dtype in PLAIN_FLOATS}
    return {
        name: cast(tensor, dtypes.get(name, tensor.dtype)) if tensor.dtype == "float32" else tensor
        for name, tensor in tensors.items()
    }


def _optimizer_step(saved: Any) -> object:
    """Returns the step count in one rank's DeepSpeed optimizer state, or None if none is found.

    A count that is a tensor comes back as its bytes, which is enough to compare the ranks.
    """
    match saved.get("base_optimizer_state") or saved.get("optimizer_state_dict"):
        case {"param_groups": [{"step": step}, *_]} | {"state": {0: {"step": step}}}:
            if isinstance(step, Stored) and step.numel == 1:
                return step.file.read(step.offset, step.nbytes)
            return step if isinstance(step, int | float) else None
    return None


def _parameter_groups(model: Any) -> list[dict[str, Shape]]:
    """Returns the parameters' shapes by name for each optimizer group, from a DeepSpeed model file.

    `model` is the file's content. The names are in the order in which DeepSpeed flattened the
    parameters.
    """
    groups = model["param_shapes"]
    if not all(is_shape(shape) for group in groups for shape in group.values()):
        raise ValueError("a parameter's shape makes no sense")
    return groups


def _trained_of_stages_1_and_2(
    groups: list[dict[str, Shape]], optimizers: list[Any]
) -> Iterator[tuple[str, Tensor]]:
    """Yields the name and the whole tensor of each trained parameter, for ZeRO stages 1 and 2.

    `groups` has the parameters' shapes for each optimizer group, and `optimizers` each rank's saved
    state. A group's parameters lie end to end, each perhaps padded, and each rank holds one part of
    that run. Raises ValueError if the parts do not add up to the group.
    """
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
            yield name, _join_pieces(_slice_across(parts, start, math.prod(shape)), shape, parts[0])
            start += math.prod(shape) + gap


def _trained_of_stage_3(
    groups: list[dict[str, Shape]], optimizers: list[Any]
) -> Iterator[tuple[str, Tensor]]:
    """Yields the name and the whole tensor of each trained parameter, for ZeRO stage 3.

    `groups` has the parameters' shapes for each optimizer group, and `optimizers` each rank's saved
    state. Each parameter is padded and cut into equal pieces, one for each rank, which holds its
    pieces end to end. Raises ValueError if a rank holds too much or too little.
    """
    ranks = [rank["fp32_flat_groups"] for rank in optimizers]
    shapes = {name: shape for group in groups for name, shape in group.items()}
    shares = [-(-math.prod(shape) // len(ranks)) for shape in shapes.values()]
    for rank, parts in enumerate(ranks):
        if (held := sum(part.numel for part in parts)) != sum(shares):
            raise ValueError(f"rank {rank} holds {held:,} values instead of {sum(shares):,}")
    start = 0
    for (name, shape), share in zip(shapes.items(), shares, strict=True):
        pieces = [piece for parts in ranks for piece in _slice_across(parts, start, share)]
        yield name, _join_pieces(_slice_across(pieces, 0, math.prod(shape)), shape, ranks[0][0])
        start += share


def _frozen_of_stage_3(models: list[Any]) -> Iterator[tuple[str, Tensor]]:
    """Yields the name and the whole tensor of each frozen parameter, for ZeRO stage 3.

    `models` holds the content of each rank's model file. A parameter is padded and cut into equal
    pieces, one for each rank, which keeps its piece in `frozen_param_fragments`.
    """
    for name, shape in (models[0].get("frozen_param_shapes") or {}).items():
        pieces = [rank["frozen_param_fragments"][name] for rank in models]
        share = -(-math.prod(shape) // len(pieces))
        if not is_shape(shape) or any(piece.numel != share for piece in pieces):
            raise ValueError(f"the pieces of {name} do not make up its shape")
        yield name, _join_pieces(_slice_across(pieces, 0, math.prod(shape)), shape, pieces[0])


def _slice_across(parts: list[Tensor], start: int, count: int) -> list[Tensor]:
    """Takes `count` elements from `start` on, out of `parts` flattened and laid end to end.

    Returns a flat slice of each tensor that the range touches.
    """
    pieces = []
    for part in parts:
        first, last = max(start, 0), min(start + count, part.numel)
        if first < last:
            pieces.append(_slice_flat(part, first, last - first))
        start -= part.numel
    return pieces


def _slice_flat(part: Tensor, first: int, count: int) -> Tensor:
    """Returns `count` consecutive elements of a tensor, from `first` on, as a flat tensor."""
    # A stored tensor of its own, so that what is digested and reported is only these bytes.
    if isinstance(part, Stored):
        offset = part.offset + first * DTYPES[part.dtype].size
        return replace(part, shape=(count,), offset=offset)
    return window(part, (count,), first)


def _join_pieces(pieces: list[Tensor], shape: Shape, like: Tensor) -> Tensor:
    """Concatenates the flat `pieces` into one lazy tensor of `shape`.

    Raises ValueError unless every piece has the dtype of `like`. With no pieces, the result is an
    empty view of `like`.
    """
    if any(piece.dtype != like.dtype for piece in pieces):
        raise ValueError("its ranks hold different types")
    if len(pieces) > 1:
        return Joined(shape, like.dtype, tuple(pieces))
    return window(pieces[0] if pieces else like, shape)
