"""Weights that stay on disk until an operation needs them.

Unmodified transformers and PEFT load and run a model made of these as they would any other. Unlike
hooks on layers, this serves every architecture, however its code reaches its weights.

A linear layer is multiplied a tile at a time, and an embedding reads only the rows that it needs.
Any other operation reads the whole weight.
"""

import functools
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

from weightship.tensors.arithmetic import one_torch_thread
from weightship.tensors.dtypes import torch_dtype
from weightship.tensors.lazy import Observer, Tensor
from weightship.tensors.page_cache import KEEP_ALL, CachePolicy

_aten = torch.ops.aten
_SAME_VALUES = (_aten.detach, _aten.alias, _aten.clone, _aten._to_copy)
_LINEAR_TILE_ELEMENTS = 1 << 21
_ONEDNN_OPERATIONS = ("_reorder_linear_weight", "_linear_pointwise")  # Private to torch.
_HAS_ONEDNN = all(hasattr(torch.ops.mkldnn, name) for name in _ONEDNN_OPERATIONS)

# Set on the thread of a forward pass that runs beside others. It is called with each stored weight
# before that is read, and may hold the pass back or raise to cancel it.
before_reading: ContextVar[Callable[[Tensor], None]] = ContextVar("before_reading")

# Tiles are read one at a time, which cannot keep more threads busy.
_MAX_THREADS = 8
# torch's own threads spin for a moment after their last work, which cancels the gain on less work.
_MIN_TILES_PER_THREAD = 5


@dataclass
class WeightSession:
    """The state that the streamed weights of one model share.

    Attributes:
        is_loading: True while transformers loads the model. Operations that only rearrange weights
            are then put off until the result is read.
        cache: What a pass that runs alone leaves in the page cache, of the linear layers.
        experts: The last stacks of experts that were read, kept because a layer indexes them many
            times.
    """

    is_loading: bool = True
    cache: CachePolicy = KEEP_ALL
    experts: dict[Callable[[], torch.Tensor], torch.Tensor] = field(default_factory=dict)


@dataclass
class _KeptColumns:
    """A few columns of a matrix, kept in memory.

    Attributes:
        columns: Their indices.
        values: Their content, which is filled in when the matrix is next multiplied.
    """

    columns: torch.Tensor
    values: torch.Tensor
    is_filled: bool = False


class OnDisk(torch.Tensor):
    """A torch tensor that has a shape but no storage, and reads its values when they are used.

    `on_disk` makes one from a lazy tensor.
    """

    _session: WeightSession
    _compute: Callable[[], torch.Tensor]
    _source: Tensor | None  # The lazy tensor, if its rows can be read a range at a time.
    _parts: tuple[Tensor, ...]  # The lazy tensors that the values are computed from.
    _kept: _KeptColumns | None = None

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

        Up to two 3-D weights of the model, such as stacked experts, are cached, since a layer
        indexes them many times.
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
        """Streams `linear` and `embedding` over a weight on disk, and passes other calls on."""
        with torch._C.DisableTorchFunctionSubclass():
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

        Copies and casts stay on disk, and so do rearrangements while the model loads. Raises
        NotImplementedError for a change in place, other than overwriting the whole weight.
        """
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
            return OnDisk(like, session, compute, parts)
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
    return OnDisk(like, session, tensor.load, (tensor,), tensor)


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
        weight._kept = _KeptColumns(columns, values)


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a tensor of the same shape and dtype on the meta device, which holds no values."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _nth(compute: Callable[[], list[torch.Tensor]], index: int) -> torch.Tensor:
    """Returns `compute()[index]`: one of the results of an operation such as a split."""
    return compute()[index]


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
            _product(flat[:0], weight._source, kept, on_read)
        outputs = flat[:, kept.columns] @ kept.values.to(flat.dtype).T
    else:
        outputs = _product(flat, weight._source, kept, on_read)
    result = outputs.view(*inputs.shape[:-1], weight.shape[0])
    return (result if bias is None else result.add_(bias)).to(inputs.dtype)


def _product(
    flat: torch.Tensor, weight: Tensor, kept: _KeptColumns | None, on_read: Observer | None
) -> torch.Tensor:
    """Returns `flat @ weight.T`, reading the weight a few rows at a time.

    On the way it copies the columns that `kept` asks for into `kept.values`. `on_read` is called
    with the bytes that are read.
    """
    (height, width), read = weight.shape, weight.reader(on_read)
    step = max(_LINEAR_TILE_ELEMENTS // width, 1)
    outputs, times_inputs = flat.new_empty((height, len(flat))), _times_transposed(flat, step)

    def read_rows(first: int) -> torch.Tensor:
        """Reads up to `step` rows of the weight, from row `first` on."""
        return read(first * width, min(first + step, height) * width).view(-1, width)

    def multiply(first: int, rows: torch.Tensor) -> None:
        """Multiplies the weight's `rows`, from row `first` on, and stores any kept columns."""
        if len(flat):
            outputs[first : first + step] = times_inputs(rows.to(flat.dtype))
        if kept:
            kept.values[first : first + step] = rows[:, kept.columns]

    for_each_tile(range(0, height, step), read_rows, multiply)
    if kept:
        kept.is_filled = True
    return outputs.T.contiguous()


def _times_transposed(right: torch.Tensor, height: int) -> Callable[[torch.Tensor], torch.Tensor]:
    """Returns a function that computes `left @ right.T`, for a `left` of about `height` rows.

    It uses oneDNN where torch has it: on AMD processors, torch's usual BLAS takes twice as long.
    """
    if not (_HAS_ONEDNN and right.dtype == torch.float32 and right.numel()):
        return lambda left: left @ right.T
    # Packed once, for all tiles.
    packed = torch.ops.mkldnn._reorder_linear_weight(right.contiguous(), height)
    return lambda left: torch.ops.mkldnn._linear_pointwise(left, packed, None, "none", [], "")


def _embedding_rows(ids: torch.Tensor, table: Tensor) -> torch.Tensor:
    """Looks up token ids in an embedding table on disk, reading only their rows."""
    (height, width), read = table.shape, table.reader()
    distinct, positions = ids.unique(return_inverse=True)
    if not all(0 <= index < height for index in distinct.tolist()):
        raise IndexError(f"an id lies outside the embedding's {height} rows")
    rows = [read(index * width, (index + 1) * width) for index in distinct.tolist()]
    return torch.stack(rows)[positions]


def for_each_tile(
    starts: range, read: Callable[[int], torch.Tensor], work: Callable[[int, torch.Tensor], None]
) -> None:
    """Calls `work(start, read(start))` for each start, on several threads if there are many.

    A tile is the block of a weight's rows that `read` returns. `read` is called in order, and never
    twice at once. Each thread works on whole tiles, so that one reads while the others multiply.
    Left to torch, all threads would share each small product, and all would wait while the next
    tile is read.
    """
    threads = min(torch.get_num_threads(), len(starts) // _MIN_TILES_PER_THREAD, _MAX_THREADS)
    if threads < 2:
        for start in starts:
            work(start, read(start))
        return
    waiting, reading = deque(starts), threading.Lock()

    def next_tile() -> tuple[int, torch.Tensor] | None:
        """Reads the next block of rows and returns it with its start, or None if none is left."""
        with reading:
            return (start := waiting.popleft(), read(start)) if waiting else None

    def work_through_tiles() -> None:
        """Reads and works on blocks of rows, on one torch thread, until none is left."""
        try:
            torch.set_num_threads(1)  # Each thread has a count of its own.
            while tile := next_tile():
                work(*tile)
        finally:
            with reading:
                waiting.clear()  # After an error or an interrupt, the other threads stop too.

    with one_torch_thread(), ThreadPoolExecutor(threads - 1) as pool:
        others = [pool.submit(work_through_tiles) for _ in range(threads - 1)]
        work_through_tiles()
    for other in others:
        other.result()
