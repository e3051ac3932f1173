"""How stored tensors become run-time tensors, learnt from transformers' own converters.

Most tensors are only renamed. Where a converter fuses, splits or transposes, it is run on meta
tensors with copying switched off, and the strides of its results say where each part lies in the
whole. The conversion can then be done lazily, in either direction. Start at `layout_of`.
"""

import copy
import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from transformers import conversion_mapping
from transformers import core_model_loading as loading

from weightship.errors import InputError
from weightship.model.architecture import Architecture
from weightship.model.libraries import explained
from weightship.tensors.lazy import Shape, Tensor
from weightship.tensors.views import (
    Joined,
    Mosaic,
    cast,
    contiguous_strides,
    is_contiguous,
    span,
    window,
)

# These are published with fused experts, and mlx-lm reads no others. transformers also reads them
# one by one, and would save them so.
_PUBLISHED_AS_LOADED = ("qwen3_5_moe", "qwen3_5_moe_text")


@dataclass(frozen=True)
class Part:
    """A tensor that is a strided view of a larger one, such as one expert in a fused tensor.

    Attributes:
        offset: The position of its first element in the whole, counted in elements.
        strides: The step through the whole for each of its axes, in elements.
        unmerged: Its shape before some axes were merged, as when its rows are reordered for RoPE.
            `strides` then belongs to these axes, which cover one run of the whole in another order.
    """

    name: str
    shape: Shape
    offset: int
    strides: Shape
    unmerged: Shape | None = None

    @property
    def is_run(self) -> bool:
        """Tells whether this part has all the elements of one stretch of the whole."""
        return self.unmerged is not None or is_contiguous(self.shape, self.strides)

    def in_order_of_whole(self, values: Tensor) -> Tensor:
        """Returns the `values` of a part that is a run, in the order that the whole has."""
        if self.unmerged is None:
            return values
        axes = zip(self.strides, self.unmerged, contiguous_strides(self.unmerged), strict=True)
        _, shape, strides = zip(*sorted(axes, reverse=True), strict=True)
        return window(values, shape, 0, strides)

    def cut_from(self, whole: Tensor) -> Tensor:
        """Returns this part, such as one expert, as a lazy view of the fused tensor `whole`."""
        view = window(whole, self.unmerged or self.shape, self.offset, self.strides)
        return window(view, self.shape)


@dataclass(frozen=True)
class Split:
    """One tensor and the parts that it is cut into, such as a fused tensor and its experts.

    Either the files store the parts and the loaded model has the whole, or the reverse.

    Attributes:
        whole: The name of the single tensor.
        shape: Its shape.
        parts: Its parts in the order of their offsets. A transposed tensor has just one.
    """

    whole: str
    shape: Shape
    parts: tuple[Part, ...]

    def assemble(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """Joins a split tensor's parts, such as its experts, into one lazy tensor.

        The parts are looked up by name in `tensors`. The result has the dtype of the first.
        """
        dtype = tensors[self.parts[0].name].dtype
        pieces = [cast(tensors[part.name], dtype) for part in self.parts]
        if all(part.is_run for part in self.parts):
            return Joined(self.shape, dtype, tuple(map(Part.in_order_of_whole, self.parts, pieces)))
        boxes, corners = [], []
        for part, piece in zip(self.parts, pieces, strict=True):
            box = _as_box(part, self.shape)
            assert box is not None
            boxes.append(window(piece, box.shape, 0, box.strides))
            corners.append(box.corner)
        return Mosaic(self.shape, dtype, tuple(boxes), tuple(corners))


@dataclass(frozen=True)
class Layout:
    """The mapping between one set of stored tensors and an architecture's run-time tensors.

    Attributes:
        shapes: The run-time tensors that the stored ones yield, each with the shape that it gets.
        sources: For each of those, the names of the stored tensors that it is made from.
        renamed: The stored name for each run-time name, where nothing but the name may differ.
        fused: The run-time tensors that are stored in parts.
        chunked: The stored tensors that become several at run time, or one that is transposed.
    """

    shapes: dict[str, Shape]
    sources: dict[str, tuple[str, ...]]
    renamed: dict[str, str]
    fused: tuple[Split, ...]
    chunked: tuple[Split, ...]

    def streamable_names(self) -> set[str]:
        """Returns the names of the loaded model's tensors that can be made lazily from stored ones.

        A tensor is left out if it is not stored, or if transformers reorders it on loading in a way
        that strides cannot express.
        """
        parts = (part.name for split in self.chunked for part in split.parts)
        return {*self.renamed, *(split.whole for split in self.fused), *parts}

    def to_runtime(self, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Lazily converts tensors from the form that the files store to that of the loaded model.

        They are renamed, fused or split as transformers would. One that it reorders in a way that
        strides cannot express is left out.
        """
        runtime = {name: stored[source] for name, source in self.renamed.items()}
        runtime |= {split.whole: split.assemble(stored) for split in self.fused}
        for split in self.chunked:
            runtime |= {part.name: part.cut_from(stored[split.whole]) for part in split.parts}
        return runtime

    def to_stored(self, runtime: Mapping[str, Tensor], names: Iterable[str]) -> dict[str, Tensor]:
        """Converts the loaded model's tensors in `names` to the form that the files store, lazily.

        The result is keyed by stored name. A tensor is skipped if this layout has no stored form
        for it, or one that strides cannot express.

        Args:
            runtime: The loaded model's tensors. Where one stored tensor is split on loading, it
                must hold all the parts, even those that are not in `names`.
        """
        wanted = set(names)
        stored = {disk: runtime[name] for name, disk in self.renamed.items() if name in wanted}
        for split in self.fused:
            if split.whole in wanted:
                stored |= {part.name: part.cut_from(runtime[split.whole]) for part in split.parts}
        for split in self.chunked:
            if any(part.name in wanted for part in split.parts):
                stored[split.whole] = split.assemble(runtime)
        return stored


def layout_of(architecture: Architecture, stored: Mapping[str, Tensor | torch.Tensor]) -> Layout:
    """Works out how transformers would rename, fuse and split the `stored` tensors on loading.

    Only their shapes are read. A stored tensor that the architecture does not load is left out of
    the layout.

    Raises:
        InputError: Two stored tensors would be loaded as the same one, or the parts of a fused
            tensor do not fit together.
    """
    renamed: dict[str, str] = {}
    groups: dict[str, list[tuple[str, str]]] = {}
    for name in sorted(stored, key=loading.dot_natural_key):
        target, pattern = _apply_rules(architecture, name)
        if target in architecture.shapes and pattern is None:
            if renamed.setdefault(target, name) != name:
                raise InputError(
                    f"The tensors {renamed[target]} and {name} would both be loaded as {target}."
                    "\nRemove the stale one."
                )
        elif target in architecture.shapes and pattern is not None:
            groups.setdefault(target, []).append((name, pattern))

    shapes = {target: tuple(stored[name].shape) for target, name in renamed.items()}
    sources: dict[str, tuple[str, ...]] = {target: (name,) for target, name in renamed.items()}
    fused, chunked = [], []
    for target, members in groups.items():
        inputs = {name: torch.empty(stored[name].shape, device="meta") for name, _ in members}
        converter = _converters_by_pattern(architecture)[members[0][1]]
        with explained(f"The tensors that make up {target} do not fit together"):
            outputs = _run_converter(architecture, converter, target, members, inputs)
        shapes |= {name: tuple(tensor.shape) for name, tensor in outputs.items()}
        sources |= dict.fromkeys(outputs, tuple(inputs))
        if split := _as_split(inputs, outputs) or _as_reordering(inputs, outputs):
            chunked.append(split)
        else:
            fused += _as_fusions(architecture, converter, outputs, list(inputs))
    return Layout(shapes, sources, renamed, tuple(fused), tuple(chunked))


def default_layout(architecture: Architecture) -> Layout:
    """Returns the layout in which this architecture is published, as `save_pretrained` has it."""
    runtime = {name: torch.empty(s, device="meta") for name, s in architecture.shapes.items()}
    if architecture.config.model_type in _PUBLISHED_AS_LOADED:
        return layout_of(architecture, runtime)
    with explained(f"transformers cannot name the tensors of {architecture.name} on disk"):
        stored = loading.revert_weight_conversion(architecture.skeleton, runtime)
    # Only names that load back as what they came from are kept, as the reversal has had bugs.
    return layout_of(architecture, stored)


def runtime_name(architecture: Architecture, name: str) -> str | None:
    """Returns the loaded model's name for the tensor that the files store as `name`.

    Returns None if the model does not load that tensor.
    """
    target = _apply_rules(architecture, name)[0]
    return target if target in architecture.shapes else None


def renamed_to(architecture: Architecture, name: str) -> tuple[str, bool] | None:
    """Translates a tensor's name in an older transformers into its name in the installed one.

    Unlike `runtime_name`, this never adds or removes the `base_model_prefix` (such as `model.`),
    because an adapter's names never gain or lose it.

    Returns:
        The current name, and whether the tensor is also converted on loading, as an expert that is
        fused is. None if the architecture has no such tensor.
    """
    target, pattern = loading.rename_source_key(name, *_conversion_rules(architecture))
    return (target, pattern is not None) if target in architecture.shapes else None


@functools.lru_cache(maxsize=8)
def _conversion_rules(architecture: Architecture) -> tuple[list[Any], list[Any]]:
    """Returns the rules by which transformers loads this architecture's weights, in two lists.

    The first has those that only rename a tensor (`WeightRenaming`), and the second those that
    fuse, split or transpose (`WeightConverter`).
    """
    rules = conversion_mapping.get_model_conversion_mapping(architecture.skeleton)
    return (
        [rule for rule in rules if isinstance(rule, loading.WeightRenaming)],
        [rule for rule in rules if isinstance(rule, loading.WeightConverter)],
    )


def _converters_by_pattern(architecture: Architecture) -> dict[str, Any]:
    """Maps each pattern of stored names to the transformers `WeightConverter` that handles it."""
    return {
        pattern: rule
        for rule in _conversion_rules(architecture)[1]
        for pattern in rule.source_patterns
    }


def _apply_rules(architecture: Architecture, name: str) -> tuple[str, str | None]:
    """Renames a stored tensor as `from_pretrained` would.

    Returns:
        The new name, which the architecture need not have, and the source pattern of the converter
        that matched. The pattern is None if the tensor is only renamed.
    """
    prefix, known = architecture.skeleton.base_model_prefix, architecture.shapes
    target, pattern = loading.rename_source_key(
        name, *_conversion_rules(architecture), prefix, known
    )
    return (name, None) if target not in known and name in known else (target, pattern)


class _NoCopies(TorchFunctionMode):
    """Makes `contiguous` and `clone` return their argument, so that results remain views."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Runs a torch call, except that `contiguous` and `clone` just return their argument.

        The result of `reshape`, which may have to be a copy, notes the view that it was made from.
        """
        if func in (torch.Tensor.contiguous, torch.Tensor.clone, torch.clone):
            return args[0]
        result = func(*args, **(kwargs or {}))
        if func is torch.Tensor.reshape:
            result.reshaped = args[0]
        return result


def _run_converter(
    architecture: Architecture,
    converter: Any,
    target: str,
    members: list[tuple[str, str]],
    tensors: Mapping[str, torch.Tensor],
) -> dict[str, torch.Tensor]:
    """Runs a transformers `WeightConverter` on meta tensors, and returns its results by name.

    Copying is switched off, so that a result stays a view of its input wherever it can.

    Args:
        target: The name of the tensor that the converter is to produce.
        members: The name of each input in `tensors`, with the source pattern that it matched.
    """
    converter = copy.deepcopy(converter)
    for name, pattern in members:
        converter.add_tensor(target, name, pattern, tensors[name])
    with _NoCopies():
        results = converter.convert(target, model=architecture.skeleton, config=architecture.config)
    return {name: out[0] if isinstance(out, list) else out for name, out in results.items()}


def _as_fusions(
    architecture: Architecture, converter: Any, runtime: dict[str, torch.Tensor], stored: list[str]
) -> list[Split]:
    """Returns a `Split` for each tensor in `runtime` that is made of whole `stored` tensors.

    There is usually one. ERNIE 4.5 VL deals its experts out to two stacks, for text and pictures.
    """
    views, splits = _stored_views(architecture, converter, runtime, stored), []
    for name, whole in runtime.items():
        own = {k: v for k, v in views.items() if v.untyped_storage() is whole.untyped_storage()}
        if split := _as_split({name: whole}, own):
            splits.append(split)
    return splits


def _stored_views(
    architecture: Architecture, converter: Any, runtime: dict[str, torch.Tensor], stored: list[str]
) -> dict[str, torch.Tensor]:
    """Runs a `WeightConverter` backwards, to find where each stored tensor lies in a fused one.

    `runtime` holds the fused meta tensors, and a view of one is returned for each name in `stored`.
    Returns `{}` if the converter cannot be reversed, or does not give back those names.
    """
    try:
        reverse = converter.reverse_transform()
        members = [(name, reverse.rename_source_key(name)[1]) for name in runtime]
        target = reverse.rename_source_key(members[0][0])[0]
        views = _run_converter(architecture, reverse, target, members, runtime)
    except (NotImplementedError, ValueError, KeyError, RuntimeError):
        return {}
    # The reverse converter gives names from before the renamings, which only touch the front.
    by_tail = {_name_suffix(key): view for key, view in views.items()}
    if len(by_tail) != len(views) or set(by_tail) != set(map(_name_suffix, stored)):
        return {}
    return {key: by_tail[_name_suffix(key)] for key in stored}


def _name_suffix(name: str) -> tuple[str, ...]:
    """Returns the last two parts of a dotted name, or three if the third from last is a number.

    `mlp.experts.3.w1.weight` gives `("3", "w1", "weight")`, and `mlp.gate.weight` gives `("gate",
    "weight")`.
    """
    words = name.split(".")
    return tuple(words[-3:] if len(words) > 2 and words[-3].isdigit() else words[-2:])


def _as_split(
    wholes: Mapping[str, torch.Tensor], views: Mapping[str, torch.Tensor]
) -> Split | None:
    """Returns a `Split` that records where each of `views` lies in the one tensor in `wholes`.

    Returns None unless `wholes` has just one tensor, each view is a contiguous run or a rectangular
    block of that tensor's storage, and the views together have as many elements as it has.
    """
    if len(wholes) != 1:
        return None
    ((name, whole),) = wholes.items()
    shape = tuple(whole.shape)
    parts = [
        Part(key, tuple(view.shape), int(view.storage_offset()), view.stride())
        for key, view in views.items()
        if view.untyped_storage() is whole.untyped_storage()
    ]
    usable = [
        part for part in parts if is_contiguous(part.shape, part.strides) or _as_box(part, shape)
    ]
    if len(usable) != len(views) or sum(math.prod(p.shape) for p in usable) != whole.numel():
        return None
    return Split(name, shape, tuple(sorted(usable, key=lambda part: part.offset)))


def _as_reordering(
    wholes: Mapping[str, torch.Tensor], results: Mapping[str, torch.Tensor]
) -> Split | None:
    """Returns a `Split` for `results` that each reorder one run of the one tensor in `wholes`.

    A converter does that by cutting an axis in two, swapping those, and merging them in a copy.
    Returns None unless the runs are the whole tensor.
    """
    if len(wholes) != 1:
        return None
    ((name, whole),) = wholes.items()
    views = {key: getattr(result, "reshaped", result) for key, result in results.items()}
    parts, end = [], 0
    for key, view in sorted(views.items(), key=lambda item: item[1].storage_offset()):
        shape, is_own = tuple(view.shape), view.untyped_storage() is whole.untyped_storage()
        if not is_own or view.storage_offset() != end or span(shape, view.stride()) != view.numel():
            return None
        parts.append(Part(key, tuple(results[key].shape), end, view.stride(), shape))
        end += view.numel()
    return Split(name, tuple(whole.shape), tuple(parts)) if end == whole.numel() else None


@dataclass(frozen=True)
class _Box:
    """A rectangular block of a whole tensor, with its axes in the order of the whole's.

    Attributes:
        strides: The steps that read the block from the part's own, contiguous elements.
        corner: The index in the whole at which the block starts.
    """

    shape: Shape
    strides: Shape
    corner: Shape


def _as_box(part: Part, whole: Shape) -> _Box | None:
    """Returns the rectangular block that `part` covers in a tensor of the shape `whole`.

    `part` is a strided view of that tensor. Returns None if its elements form no such block, as
    when it takes every second row.
    """
    own = zip(part.strides, part.shape, contiguous_strides(part.shape), strict=True)
    axes = {stride: (size, step) for stride, size, step in own if size > 1}
    shape, strides, corner = [], [], []
    for length, stride in zip(whole, contiguous_strides(whole), strict=True):
        size, step = axes.pop(stride, (1, 0)) if length > 1 else (1, 0)
        shape.append(size)
        strides.append(step)
        corner.append(part.offset // stride % length)
        if corner[-1] + size > length:
            return None
    return None if axes else _Box(tuple(shape), tuple(strides), tuple(corner))
