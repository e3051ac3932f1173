"""Weights that stay on disk until an operation needs them.

Stock transformers and PEFT load and run a model made of these as they would any other. Unlike
hooks on layers, this serves every architecture, however its code reaches its weights.
"""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

from weightship.inference.tile_threads import for_each_tile
from weightship.tensors.dtypes import torch_dtype
from weightship.tensors.lazy import Observer, Tensor
from weightship.tensors.page_cache import KEEP_ALL, CachePolicy

_aten = torch.ops.aten
_SAME_VALUES = (_aten.detach, _aten.alias, _aten.clone, _aten._to_copy)
_LINEAR_TILE_ELEMENTS = 1 << 21
_ONEDNN_OPERATIONS = ("_reorder_linear_weight", "_linear_pointwise")  # Private to torch.
_HAS_ONEDNN = all(hasattr(torch.ops.mkldnn, name) for name in _ONEDNN_OPERATIONS)

# In a pass that runs beside others: is shown each matrix before it is read, and may wait or raise.
before_reading: ContextVar[Callable[[Tensor], None]] = ContextVar("before_reading")


@dataclass
class Session:
    """What the weights of one model share.

    Attributes:
        is_loading: While transformers converts tensors, each operation is put off.
        cache: What a pass that runs alone leaves in the page cache, of the linear layers.
        experts: The last stacks of experts that were read; a layer indexes them many times.
    """

    is_loading: bool = True
    cache: CachePolicy = KEEP_ALL
    experts: dict[Callable[[], torch.Tensor], torch.Tensor] = field(default_factory=dict)


@dataclass
class _Columns:
    """A few columns of a matrix. `values` is filled when the matrix is next multiplied."""

    places: torch.Tensor
    values: torch.Tensor
    is_filled: bool = False


class OnDisk(torch.Tensor):
    """A tensor with a shape and no storage."""

    _session: Session
    _compute: Callable[[], torch.Tensor]
    _source: Tensor | None  # Set where rows can be read one range at a time.
    _parts: tuple[Tensor, ...]  # What it is computed from.
    _kept: _Columns | None = None

    @staticmethod
    def __new__(
        cls: Any,
        like: torch.Tensor,
        session: Session,
        compute: Callable[[], torch.Tensor],
        parts: tuple[Tensor, ...],
        source: Tensor | None = None,
    ) -> "OnDisk":
        self = torch.Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype)
        self._session, self._compute, self._parts, self._source = session, compute, parts, source
        return self

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"OnDisk{tuple(self.shape)}"

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        copy = self.detach().requires_grad_(self.requires_grad)
        copy._is_param = getattr(self, "_is_param", False)
        return copy

    def read(self) -> torch.Tensor:
        if take_turn := before_reading.get(None):
            for part in self._parts:
                take_turn(part)
        if self.ndim != 3 or self._session.is_loading:
            return self._compute().to(self.dtype).contiguous()
        experts = self._session.experts
        if self._compute not in experts:
            if len(experts) == 2:
                experts.clear()
            experts[self._compute] = self._compute().to(self.dtype).contiguous()
        return experts[self._compute]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            weight = args[1] if func in (functional.linear, functional.embedding) else None
            if isinstance(weight, OnDisk) and weight._source and weight.ndim == 2:
                if func is functional.linear:
                    return _linear(args[0], weight, *args[2:], **(kwargs or {}))
                if (kwargs or {}).get("max_norm") is None:
                    return _rows(args[0], weight._source).to(weight.dtype)
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first, operation = args[0], func.overloadpacket
        if isinstance(first, OnDisk):
            if operation in _SAME_VALUES:
                like = torch.empty(
                    first.shape, dtype=kwargs.get("dtype") or first.dtype, device="meta"
                )
                return OnDisk(like, first._session, first._compute, first._parts, first._source)
            # transformers asks this of a head that is stored although it is tied.
            if operation is _aten.equal and first._source and (other := source_of(args[1])):
                return _are_equal(first._source, other)
            if operation in (_aten.copy_, _aten.set_) and args[1].shape == first.shape:
                return _overwrite(first, args[1])
            if func._schema.is_mutable:
                raise NotImplementedError(f"the model changes a weight in place ({func})")

        def compute() -> Any:
            real_args, real_kwargs = tree_map_only(OnDisk, OnDisk.read, (args, kwargs))
            return func(*real_args, **real_kwargs)

        session = next(t for t in tree_leaves((args, kwargs)) if isinstance(t, OnDisk))._session
        is_rearranging = func.is_view or operation in (_aten.cat, _aten.stack, _aten._unsafe_view)
        if not (session.is_loading and is_rearranging):
            return compute()
        on_meta = tree_map_only(torch.Tensor, _on_meta, (args, kwargs))
        like = func(*on_meta[0], **on_meta[1])
        parts = tuple(part for each in tree_leaves((args, kwargs)) for part in parts_of(each))
        if isinstance(like, torch.Tensor):
            return OnDisk(like, session, compute, parts)
        return [
            OnDisk(each, session, functools.partial(_nth, compute, index), parts)
            for index, each in enumerate(like)
        ]


def on_disk(tensor: Tensor, session: Session) -> torch.Tensor:
    """Vectors are small and often used in odd ways, so those are loaded."""
    if len(tensor.shape) < 2 or not tensor.numel:
        return tensor.load()
    like = torch.empty(tensor.shape, dtype=torch_dtype(tensor.dtype), device="meta")
    return OnDisk(like, session, tensor.load, (tensor,), tensor)


def source_of(weight: object) -> Tensor | None:
    """The lazy tensor that a weight is, unless it is in memory or was rearranged in loading."""
    return weight._source if isinstance(weight, OnDisk) else None


def parts_of(weight: object) -> tuple[Tensor, ...]:
    """The lazy tensors that a weight is made of, in order. Empty for one in memory."""
    return weight._parts if isinstance(weight, OnDisk) else ()


def keep_columns(weight: torch.Tensor, places: torch.Tensor) -> None:
    """After its next product, one with inputs that are zero elsewhere will not read the disk."""
    if isinstance(weight, OnDisk) and (source := weight._source):
        # Allocated now: made among a product's tiles, it would keep their memory from being freed.
        places = places.unique()
        values = torch.empty(source.shape[0], len(places), dtype=torch_dtype(source.dtype))
        weight._kept = _Columns(places, values)


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _nth(compute: Callable[[], list[torch.Tensor]], index: int) -> torch.Tensor:
    return compute()[index]


def _are_equal(first: Tensor, second: Tensor) -> bool:
    """Answers `torch.equal` tile by tile.

    Not by `compare.same_values`: planning drops a tied head by that, and is under test here.
    """
    pairs = zip(first.tiles(), second.tiles(), strict=True)
    return first == second or (
        first.shape == second.shape and all(torch.equal(a.double(), b.double()) for a, b in pairs)
    )


def _overwrite(target: OnDisk, values: torch.Tensor) -> OnDisk:
    target._kept, target._parts = None, parts_of(values)
    if isinstance(values, OnDisk):
        target._compute, target._source = values._compute, values._source
    else:
        target._compute, target._source = values.detach().clone().detach, None
    return target


def _linear(inputs: torch.Tensor, weight: OnDisk, bias: torch.Tensor | None = None) -> torch.Tensor:
    assert weight._source
    # A product of float16 values is summed in float32 too, and rounded once.
    flat, kept = inputs.reshape(-1, weight.shape[1]), weight._kept
    flat = flat.to(torch.promote_types(flat.dtype, torch.float32))
    observe: Observer | None = weight._session.cache.after_read
    if take_turn := before_reading.get(None):
        take_turn(weight._source)
        observe = None  # The other passes have yet to read these pages.
    if kept and not flat.index_fill(1, kept.places, 0).any():
        if not kept.is_filled:
            _product(flat[:0], weight._source, kept, observe)
        outputs = flat[:, kept.places] @ kept.values.to(flat.dtype).T
    else:
        outputs = _product(flat, weight._source, kept, observe)
    result = outputs.view(*inputs.shape[:-1], weight.shape[0])
    return (result if bias is None else result.add_(bias)).to(inputs.dtype)


def _product(
    flat: torch.Tensor, weight: Tensor, kept: _Columns | None, observe: Observer | None
) -> torch.Tensor:
    (height, width), read = weight.shape, weight.reader(observe)
    step = max(_LINEAR_TILE_ELEMENTS // width, 1)
    outputs, times_inputs = flat.new_empty((height, len(flat))), _times_transposed(flat, step)

    def read_rows(first: int) -> torch.Tensor:
        return read(first * width, min(first + step, height) * width).view(-1, width)

    def multiply(first: int, rows: torch.Tensor) -> None:
        if len(flat):
            outputs[first : first + step] = times_inputs(rows.to(flat.dtype))
        if kept:
            kept.values[first : first + step] = rows[:, kept.places]

    for_each_tile(range(0, height, step), read_rows, multiply)
    if kept:
        kept.is_filled = True
    return outputs.T.contiguous()


def _times_transposed(right: torch.Tensor, height: int) -> Callable[[torch.Tensor], torch.Tensor]:
    """By oneDNN where torch has it: on AMD processors, torch's usual BLAS takes twice as long."""
    if not (_HAS_ONEDNN and right.dtype == torch.float32 and right.numel()):
        return lambda left: left @ right.T
    packed = torch.ops.mkldnn._reorder_linear_weight(right.contiguous(), height)  # Once, for all.
    return lambda left: torch.ops.mkldnn._linear_pointwise(left, packed, None, "none", [], "")


def _rows(ids: torch.Tensor, table: Tensor) -> torch.Tensor:
    (height, width), read = table.shape, table.reader()
    distinct, positions = ids.unique(return_inverse=True)
    if not all(0 <= index < height for index in distinct.tolist()):
        raise IndexError(f"an id lies outside the embedding's {height} rows")
    rows = [read(index * width, (index + 1) * width) for index in distinct.tolist()]
    return torch.stack(rows)[positions]
