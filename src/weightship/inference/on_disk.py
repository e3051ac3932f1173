"""Weights that stay on disk until an operation needs them.

Unmodified transformers and PEFT load and run a model made of these as they would any other. Unlike
hooks on layers, this serves every architecture, however its code reaches its weights.

A linear layer is multiplied a tile at a time, an embedding reads only the rows that it needs, and a
stack of experts only the expert that is indexed. Any other operation reads the whole weight.
"""

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from weightship.inference.pieces import matrix_of_stack, rows_in_turn, times_row_scales
from weightship.inference.tiles import KeptColumns, tiled_product
from weightship.tensors.dtypes import torch_dtype
from weightship.tensors.lazy import Observer, Tensor
from weightship.tensors.page_cache import KEEP_ALL, CachePolicy

_aten = torch.ops.aten
_SAME_VALUES = (_aten.detach, _aten.alias, _aten.clone, _aten._to_copy)

# Set on the thread of a forward pass that runs beside others. It is called with each stored weight
# before that is read, and may hold the pass back or raise to cancel it.
before_reading: ContextVar[Callable[[Tensor], None]] = ContextVar("before_reading")


@dataclass
class WeightSession:
    """The state that the streamed weights of one model share.

    Attributes:
        is_loading: True while transformers loads the model. Operations that only rearrange weights
            are then put off until the result is read.
        cache: What a pass that runs alone leaves in the page cache, of the linear layers.
        experts: The last stacks of experts that were read whole, kept because a layer may use them
            many times.
    """

    is_loading: bool = True
    cache: CachePolicy = KEEP_ALL
    experts: dict[Callable[[], torch.Tensor], torch.Tensor] = field(default_factory=dict)


class OnDisk(torch.Tensor):
    """A torch tensor that has a shape but no storage, and reads its values when they are used.

    `on_disk` makes one from a lazy tensor.
    """

    _session: WeightSession
    _compute: Callable[[], torch.Tensor]
    _source: Tensor | None  # The lazy tensor, if its rows can be read a range at a time.
    _parts: tuple[Tensor, ...]  # The lazy tensors that the values are computed from.
    _kept: KeptColumns | None = None
    _matrix: Callable[[int], torch.Tensor] | None = None  # Gives one matrix of a stack, by index.

    @staticmethod
    def __new__(
        cls: Any,
        like: torch.Tensor,
        session: WeightSession,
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
        """Reads this weight from disk, and returns all its values as an ordinary tensor.

        Up to two 3-D weights of the model, such as stacked experts, are cached, since a layer may
        use them many times.
        """
        if wait_for_weight := before_reading.get(None):
            for part in self._parts:
                wait_for_weight(part)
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
        """Streams `linear` and `embedding`, takes one matrix of a stack, and passes on the rest."""
        with torch._C.DisableTorchFunctionSubclass():
            if func is torch.Tensor.__getitem__ and _is_index_into_stack(*args):
                return _matrix_at(*args)
            weight = args[1] if func in (functional.linear, functional.embedding) else None
            if isinstance(weight, OnDisk) and weight._source and weight.ndim == 2:
                if func is functional.linear:
                    return _linear(args[0], weight, *args[2:], **(kwargs or {}))
                if (kwargs or {}).get("max_norm") is None:
                    return _embedding_rows(args[0], weight._source).to(weight.dtype)
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Runs a torch operation on a weight that is on disk, reading it whole if necessary.

        Copies, casts and the dequantising of 8-bit codes stay on disk, and so do rearrangements
        while the model loads. Raises NotImplementedError for a change in place, other than
        overwriting the whole weight.
        """
        kwargs = kwargs or {}
        first, operation = args[0], func.overloadpacket
        if isinstance(first, OnDisk):
            if operation in _SAME_VALUES:
                like = torch.empty(
                    first.shape, dtype=kwargs.get("dtype") or first.dtype, device="meta"
                )
                copy = OnDisk(like, first._session, first._compute, first._parts, first._source)
                copy._matrix = first._matrix
                return copy
            if operation is _aten.mul and first._source and first.dtype.is_floating_point:
                scales = source_of(args[1])
                if scales and (scaled := times_row_scales(first._source, scales)):
                    like = _on_meta(first).to(torch.promote_types(first.dtype, args[1].dtype))
                    return OnDisk(like, first._session, scaled.load, (scaled,), scaled)
            # transformers asks this of a head that is stored although it is tied.
            if operation is _aten.equal and first._source and (other := source_of(args[1])):
                return _are_equal(first._source, other)
            if operation in (_aten.copy_, _aten.set_) and args[1].shape == first.shape:
                return _overwrite_values(first, args[1])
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
            result = OnDisk(like, session, compute, parts)
            result._matrix = _matrices_after(operation, *args) if like.ndim == 3 else None
            return result
        return [
            OnDisk(each, session, functools.partial(_nth, compute, index), parts)
            for index, each in enumerate(like)
        ]


def on_disk(tensor: Tensor, session: WeightSession) -> torch.Tensor:
    """Returns a lazy tensor as a torch weight whose values stay on disk.

    Vectors are small and often used in odd ways, so those are loaded, as are empty tensors.
    """
    if len(tensor.shape) < 2 or not tensor.numel:
        return tensor.load()
    like = torch.empty(tensor.shape, dtype=torch_dtype(tensor.dtype), device="meta")
    weight = OnDisk(like, session, tensor.load, (tensor,), tensor)
    if len(tensor.shape) == 3:
        weight._matrix = lambda index: on_disk(matrix_of_stack(tensor, index), session)
    return weight


class StacksOnDisk(TorchFunctionMode):
    """Keeps a stack on disk that is made with `torch.empty`, and filled one matrix at a time.

    That is how transformers gathers the experts that it dequantises while it loads a model.
    """

    def __init__(self, session: WeightSession) -> None:
        super().__init__()
        self._session = session

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Runs a torch function, but gives an on-disk stack for an empty 3-D tensor on the CPU."""
        kwargs = kwargs or {}
        if func is not torch.empty or kwargs.get("device") != torch.device("cpu"):
            return func(*args, **kwargs)
        like = func(*args, **kwargs | {"device": "meta"})
        if like.ndim != 3:
            return func(*args, **kwargs)
        unfilled = functools.partial(torch.empty, like.shape[1:], dtype=like.dtype)
        return torch.stack([OnDisk(like[0], self._session, unfilled, ()) for _ in range(len(like))])


def read_values(weight: torch.Tensor) -> torch.Tensor:
    """Returns a weight's values as an ordinary tensor, reading them if they are on disk."""
    return weight.read() if isinstance(weight, OnDisk) else weight


def source_of(weight: object) -> Tensor | None:
    """Returns the lazy tensor from which an on-disk weight reads its values.

    Returns None if there is no such tensor, as for a weight in memory, or one that transformers
    fused, split or transposed while loading.
    """
    return weight._source if isinstance(weight, OnDisk) else None


def parts_of(weight: object) -> tuple[Tensor, ...]:
    """Returns the lazy tensors from which an on-disk weight is computed, or () for one in memory.

    There are several if transformers fused them while loading, as it does with experts.
    """
    return weight._parts if isinstance(weight, OnDisk) else ()


def keep_columns(weight: torch.Tensor, columns: torch.Tensor) -> None:
    """Makes an on-disk `weight` keep its `columns` in memory when it is next multiplied.

    After that, a product with inputs that are zero in all other columns does not read the disk.
    This does nothing for a weight in memory, or one that transformers rearranged while loading.
    """
    if isinstance(weight, OnDisk) and (source := weight._source):
        # Allocated now: amid the tiles of a product, it would keep their memory from being freed.
        columns = columns.unique()
        values = torch.empty(source.shape[0], len(columns), dtype=torch_dtype(source.dtype))
        weight._kept = KeptColumns(columns, values)


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a tensor of the same shape and dtype on the meta device, which holds no values."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _nth(compute: Callable[[], list[torch.Tensor]], index: int) -> torch.Tensor:
    """Returns `compute()[index]`: one of the results of an operation such as a split."""
    return compute()[index]


def _is_index_into_stack(stack: object, index: object) -> bool:
    """Tells whether `stack[index]` is one matrix of a stack, which can be read on its own."""
    if isinstance(index, torch.Tensor) and index.ndim == 0 and index.dtype == torch.int64:
        index = int(index)
    return isinstance(stack, OnDisk) and stack._matrix is not None and type(index) is int


def _matrix_at(stack: Any, index: Any) -> torch.Tensor:
    """Returns `stack[index]`, for arguments of which `_is_index_into_stack` holds."""
    return stack._matrix(range(len(stack))[index]).to(stack.dtype)


def _matrices_after(
    operation: Any, operands: torch.Tensor | Sequence[torch.Tensor], *axes: Any
) -> Callable[[int], torch.Tensor] | None:
    """Returns a function that gives one matrix of the 3-D result of a rearrangement, by its index.

    Returns None unless the operation stacks matrices, or joins or transposes those of stacks.
    """
    operands = [operands] if isinstance(operands, torch.Tensor) else list(operands)
    if operation is _aten.stack:
        return operands.__getitem__ if axes in ((), (0,)) else None
    if not all(_is_index_into_stack(each, 0) for each in operands):
        return None
    if operation is _aten.cat and axes and axes[0] % 3:
        axis = axes[0] % 3 - 1
        return lambda index: _joined([_matrix_at(each, index) for each in operands], axis)
    if operation is _aten.transpose and {axis % 3 for axis in axes} == {1, 2}:
        return lambda index: _matrix_at(operands[0], index).T
    return None


def _joined(matrices: Sequence[Any], axis: int) -> torch.Tensor:
    """Returns `torch.cat(matrices, axis)`, which stays on disk if it only puts rows below rows."""
    sources = [source for each in matrices if (source := source_of(each))]
    if axis or len(sources) < len(matrices) or len({each.dtype for each in sources}) > 1:
        return torch.cat(list(matrices), axis)
    return on_disk(rows_in_turn(sources), matrices[0]._session)


def _are_equal(first: Tensor, second: Tensor) -> bool:
    """Tells whether two lazy tensors have the same shape and values, reading a piece at a time.

    It avoids `compare.same_values` on purpose. The planner uses that to drop a tied head, and the
    checks must not rely on the code that they test.
    """
    pairs = zip(first.tiles(), second.tiles(), strict=True)
    return first == second or (
        first.shape == second.shape and all(torch.equal(a.double(), b.double()) for a, b in pairs)
    )


def _overwrite_values(target: OnDisk, values: torch.Tensor) -> OnDisk:
    """Points the on-disk `target` at `values`, as `copy_` would, and returns `target`.

    Nothing is read from disk.
    """
    target._kept, target._parts = None, parts_of(values)
    target._matrix = values._matrix if isinstance(values, OnDisk) else None
    if isinstance(values, OnDisk):
        target._compute, target._source = values._compute, values._source
    else:
        target._compute, target._source = values.detach().clone().detach, None
    return target


def _linear(inputs: torch.Tensor, weight: OnDisk, bias: torch.Tensor | None = None) -> torch.Tensor:
    """Computes `functional.linear` for a weight on disk, without holding the whole weight.

    If the weight keeps a few columns in memory, and `inputs` are zero outside those, only those
    columns are multiplied.
    """
    assert weight._source
    # A product of float16 values is summed in float32 too, and rounded once.
    flat, kept = inputs.reshape(-1, weight.shape[1]), weight._kept
    flat = flat.to(torch.promote_types(flat.dtype, torch.float32))
    on_read: Observer | None = weight._session.cache.after_read
    if wait_for_weight := before_reading.get(None):
        wait_for_weight(weight._source)
        on_read = None  # The other passes have yet to read these pages.
    if kept and not flat.index_fill(1, kept.columns, 0).any():
        if not kept.is_filled:
            tiled_product(flat[:0], weight._source, kept, on_read)
        outputs = flat[:, kept.columns] @ kept.values.to(flat.dtype).T
    else:
        outputs = tiled_product(flat, weight._source, kept, on_read)
    result = outputs.view(*inputs.shape[:-1], weight.shape[0])
    return (result if bias is None else result.add_(bias)).to(inputs.dtype)


def _embedding_rows(ids: torch.Tensor, table: Tensor) -> torch.Tensor:
    """Looks up token ids in an embedding table on disk, reading only their rows."""
    (height, width), read = table.shape, table.reader()
    distinct, positions = ids.unique(return_inverse=True)
    if not all(0 <= index < height for index in distinct.tolist()):
        raise IndexError(f"an id lies outside the embedding's {height} rows")
    rows = [read(index * width, (index + 1) * width) for index in distinct.tolist()]
    return torch.stack(rows)[positions]
