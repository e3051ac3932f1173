"""How tensors on disk become tensors at run time, asked of transformers' own converters.

Most are only renamed. Where a converter fuses, splits or transposes, it is run on meta tensors
with copying switched off, and the strides of its results say where each part lies in the whole.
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
from weightship.tensors.views import Joined, Mosaic, cast, contiguous_strides, is_contiguous, window


@dataclass(frozen=True)
class Part:
    name: str
    shape: Shape
    offset: int
    strides: Shape

    def cut_from(self, whole: Tensor) -> Tensor:
        return window(whole, self.shape, self.offset, self.strides)


@dataclass(frozen=True)
class Split:
    """One tensor on one side (disk or run time) that is several on the other."""

    whole: str
    shape: Shape
    parts: tuple[Part, ...]

    def assemble(self, tensors: Mapping[str, Tensor]) -> Tensor:
        dtype = tensors[self.parts[0].name].dtype
        pieces = [cast(tensors[part.name], dtype) for part in self.parts]
        if all(is_contiguous(part.shape, part.strides) for part in self.parts):
            return Joined(self.shape, dtype, tuple(pieces))
        boxes, corners = [], []
        for part, piece in zip(self.parts, pieces, strict=True):
            box = _box(part, self.shape)
            assert box is not None
            boxes.append(window(piece, box.shape, 0, box.strides))
            corners.append(box.corner)
        return Mosaic(self.shape, dtype, tuple(boxes), tuple(corners))


@dataclass(frozen=True)
class Layout:
    """The link between one set of names on disk and an architecture.

    Attributes:
        shapes: The run-time tensors that the stored ones give.
        sources: For each of those, the stored tensors that it is made from.
        renamed: Run-time name to stored name, where nothing else differs.
        fused: Run-time tensors that are stored in parts.
        chunked: Stored tensors that become several at run time.
    """

    shapes: dict[str, Shape]
    sources: dict[str, tuple[str, ...]]
    renamed: dict[str, str]
    fused: tuple[Split, ...]
    chunked: tuple[Split, ...]

    def placed(self) -> set[str]:
        """All run-time names but the few that a converter reorders beyond what strides tell."""
        parts = (part.name for split in self.chunked for part in split.parts)
        return {*self.renamed, *(split.whole for split in self.fused), *parts}

    def to_runtime(self, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The run-time tensors that are `placed`."""
        runtime = {name: stored[source] for name, source in self.renamed.items()}
        runtime |= {split.whole: split.assemble(stored) for split in self.fused}
        for split in self.chunked:
            runtime |= {part.name: part.cut_from(stored[split.whole]) for part in split.parts}
        return runtime

    def to_stored(self, runtime: Mapping[str, Tensor], names: Iterable[str]) -> dict[str, Tensor]:
        """The stored tensors that hold these run-time ones."""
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
    renamed: dict[str, str] = {}
    groups: dict[str, list[tuple[str, str]]] = {}
    for name in sorted(stored, key=loading.dot_natural_key):
        target, pattern = _rename(architecture, name)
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
        converter = _converters(architecture)[members[0][1]]
        with explained(f"The tensors that make up {target} do not fit together"):
            outputs = _convert(architecture, converter, target, members, inputs)
        shapes |= {name: tuple(tensor.shape) for name, tensor in outputs.items()}
        sources |= dict.fromkeys(outputs, tuple(inputs))
        if split := _as_split(inputs, outputs):
            chunked.append(split)
        elif split := _as_split(outputs, _reverse(architecture, converter, outputs, list(inputs))):
            fused.append(split)
    return Layout(shapes, sources, renamed, tuple(fused), tuple(chunked))


def default_layout(architecture: Architecture) -> Layout:
    """The layout that `save_pretrained` would write."""
    runtime = {name: torch.empty(s, device="meta") for name, s in architecture.shapes.items()}
    with explained(f"transformers cannot name the tensors of {architecture.name} on disk"):
        stored = loading.revert_weight_conversion(architecture.skeleton, runtime)
    # Only names that load back as what they came from are kept: reversal has had faults.
    return layout_of(architecture, stored)


def runtime_name(architecture: Architecture, name: str) -> str | None:
    """The run-time tensor that a stored name goes into, if any."""
    target = _rename(architecture, name)[0]
    return target if target in architecture.shapes else None


def renamed_to(architecture: Architecture, name: str) -> tuple[str, bool] | None:
    """Today's run-time name for an older one, and whether a converter leads there.

    Unlike a checkpoint's names, an adapter's never gain or lose the body's prefix.
    """
    target, pattern = loading.rename_source_key(name, *_rules(architecture))
    return (target, pattern is not None) if target in architecture.shapes else None


@functools.lru_cache(maxsize=8)
def _rules(architecture: Architecture) -> tuple[list[Any], list[Any]]:
    rules = conversion_mapping.get_model_conversion_mapping(architecture.skeleton)
    return (
        [rule for rule in rules if isinstance(rule, loading.WeightRenaming)],
        [rule for rule in rules if isinstance(rule, loading.WeightConverter)],
    )


def _converters(architecture: Architecture) -> dict[str, Any]:
    return {pattern: rule for rule in _rules(architecture)[1] for pattern in rule.source_patterns}


def _rename(architecture: Architecture, name: str) -> tuple[str, str | None]:
    prefix, known = architecture.skeleton.base_model_prefix, architecture.shapes
    target, pattern = loading.rename_source_key(name, *_rules(architecture), prefix, known)
    return (name, None) if target not in known and name in known else (target, pattern)


class _NoCopies(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.contiguous, torch.Tensor.clone, torch.clone):
            return args[0]
        return func(*args, **(kwargs or {}))


def _convert(
    architecture: Architecture,
    converter: Any,
    target: str,
    members: list[tuple[str, str]],
    tensors: Mapping[str, torch.Tensor],
) -> dict[str, torch.Tensor]:
    converter = copy.deepcopy(converter)
    for name, pattern in members:
        converter.add_tensor(target, name, pattern, tensors[name])
    with _NoCopies():
        results = converter.convert(target, model=architecture.skeleton, config=architecture.config)
    return {name: out[0] if isinstance(out, list) else out for name, out in results.items()}


def _reverse(
    architecture: Architecture, converter: Any, runtime: dict[str, torch.Tensor], stored: list[str]
) -> dict[str, torch.Tensor]:
    """The stored tensors as views of the one run-time tensor; empty where they are not."""
    if len(runtime) != 1:
        return {}
    (name,) = runtime
    try:
        reverse = converter.reverse_transform()
        target, pattern = reverse.rename_source_key(name)
        views = _convert(architecture, reverse, target, [(name, pattern)], runtime)
    except (NotImplementedError, ValueError, KeyError, RuntimeError):
        return {}
    # The reverse converter gives names from before the renamings, which only touch the front.
    by_tail = {_tail(key): view for key, view in views.items()}
    if len(by_tail) != len(views) or set(by_tail) != set(map(_tail, stored)):
        return {}
    return {key: by_tail[_tail(key)] for key in stored}


def _tail(name: str) -> tuple[str, ...]:
    """The last two words of a name, and the expert's number where one precedes them."""
    words = name.split(".")
    return tuple(words[-3:] if len(words) > 2 and words[-3].isdigit() else words[-2:])


def _as_split(
    wholes: Mapping[str, torch.Tensor], views: Mapping[str, torch.Tensor]
) -> Split | None:
    if len(wholes) != 1:
        return None
    ((name, whole),) = wholes.items()
    shape = tuple(whole.shape)
    parts = [
        Part(key, tuple(view.shape), int(view.storage_offset()), view.stride())
        for key, view in views.items()
        if view.untyped_storage() is whole.untyped_storage()
    ]
    placed = [
        part for part in parts if is_contiguous(part.shape, part.strides) or _box(part, shape)
    ]
    if len(placed) != len(views) or sum(math.prod(p.shape) for p in placed) != whole.numel():
        return None
    return Split(name, shape, tuple(sorted(placed, key=lambda part: part.offset)))


@dataclass(frozen=True)
class _Box:
    shape: Shape
    strides: Shape  # over the part's own elements, in the order of the whole's axes
    corner: Shape


def _box(part: Part, whole: Shape) -> _Box | None:
    """The part as a box in the whole; None if it is interleaved with others."""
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
