"""Multiplies by a weight on disk a tile at a time, on several threads. A tile is a few rows."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from weightship.tensors.arithmetic import one_torch_thread
from weightship.tensors.lazy import Observer, Tensor

_LINEAR_TILE_ELEMENTS = 1 << 21
_TOKEN_STEP = 16
_ONEDNN_OPERATIONS = ("_reorder_linear_weight", "_linear_pointwise")  # Private to torch.
_HAS_ONEDNN = all(hasattr(torch.ops.mkldnn, name) for name in _ONEDNN_OPERATIONS)

# Tiles are read one at a time, which cannot keep more threads busy.
_MAX_THREADS = 8
# torch's own threads spin for a moment after their last work, which cancels the gain on less work.
_MIN_TILES_PER_THREAD = 5


@dataclass
class KeptColumns:
    """A few columns of a matrix, kept in memory.

    Attributes:
        columns: Their indices.
        values: Their content, which is filled in when the matrix is next multiplied.
    """

    columns: torch.Tensor
    values: torch.Tensor
    is_filled: bool = False


def tiled_product(
    flat: torch.Tensor, weight: Tensor, kept: KeptColumns | None, on_read: Observer | None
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
    # oneDNN keeps a kernel for each shape, and every expert gets another number of tokens. Unless
    # those are rounded, the kernels scatter over the heap, and a pass grows by 80 MB a layer.
    padded = torch.nn.functional.pad(right, (0, 0, 0, -len(right) % _TOKEN_STEP))
    packed = torch.ops.mkldnn._reorder_linear_weight(padded.contiguous(), height)  # For all tiles.
    multiply = torch.ops.mkldnn._linear_pointwise
    return lambda left: multiply(left, packed, None, "none", [], "")[:, : len(right)]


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
