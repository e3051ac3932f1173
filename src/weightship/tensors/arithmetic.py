"""Arithmetic that repeats bit for bit: limits on threads, and sums in a fixed order.

How a library splits a sum between threads changes the result's last bits. So weights are computed
with torch and BLAS on one thread each, and sums over rows are taken in float64, in order.
"""

import contextlib
import math
import threading
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from threadpoolctl import threadpool_limits

from weightship.tensors.arrays import convert_dtype
from weightship.tensors.lazy import (
    TILE_ELEMENTS,
    ArrayReader,
    ArrayTensor,
    Observer,
    Tensor,
    arrays_by_rows,
)

# The callers that are inside `_one_blas_thread` now, and the limit that they share.
_lock = threading.Lock()
_holders: set[object] = set()
_limits = contextlib.ExitStack()


@contextlib.contextmanager
def repeatable_arithmetic() -> Iterator[None]:
    """Limits torch and BLAS to one thread each within the block, so that results repeat.

    NumPy's warnings are off too, because the code that meets a NaN or an overflow reports it with
    the tensor's name.
    """
    with one_torch_thread(), _one_blas_thread(), np.errstate(all="ignore"):
        yield


@contextlib.contextmanager
def one_torch_thread() -> Iterator[None]:
    """Limits torch to one thread within the block, and restores its setting afterwards."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def column_sums(tensor: Tensor, *, squared: bool = False) -> np.ndarray:
    """Returns the sum of a tensor's rows in float64, reading a few rows at a time.

    A tensor of shape (rows, ...) gives a flat array with as many elements as one row has. With
    `squared`, the squares of the elements are summed.
    """
    width, read = math.prod(tensor.shape[1:]), tensor.array_reader()
    step = max(TILE_ELEMENTS // width, 1) * width
    total = np.zeros(width)
    for start in range(0, tensor.numel, step):
        rows = read(start, min(start + step, tensor.numel)).reshape(-1, width)
        total += _tile_sums(rows, tensor.dtype, squared)
    return total


@dataclass(frozen=True)
class MeanRows(ArrayTensor):
    """A tensor in which every row is the mean of the source's rows, as for new embeddings."""

    tag = "MeanRows"
    source: Tensor

    def array_reader(self, on_read: Observer | None = None) -> ArrayReader:
        """Returns a function that reads elements of this tensor, whose rows are all one mean row.

        That is the mean of the rows of `self.source`, which this call reads whole.
        """
        mean = column_sums(self.source) / self.source.shape[0]
        if self.dtype != "float64":
            mean = convert_dtype(mean.astype(np.float32), "float32", self.dtype)
        return arrays_by_rows(len(mean), lambda first, last: np.tile(mean, last - first))


@contextlib.contextmanager
def _one_blas_thread() -> Iterator[None]:
    """Limits BLAS to one thread within the block.

    The limit applies to the whole process, so it stays until the last thread has left its block.
    """
    holder = object()
    with _lock:
        if not _holders:
            _limits.enter_context(threadpool_limits(1, "blas"))
        _holders.add(holder)
    try:
        yield
    finally:
        with _lock:
            _holders.remove(holder)
            if not _holders:
                _limits.close()


def _tile_sums(rows: np.ndarray, dtype: str, squared: bool) -> np.ndarray:
    """Returns the float64 column sums of a 2-D array, or those of its squares if `squared` is set.

    `dtype` is the elements' real type, since NumPy holds bfloat16 and float8 as raw integers.
    """
    if dtype != "float64":
        rows = convert_dtype(rows.reshape(-1), dtype, "float32").reshape(rows.shape)
    return (np.square(rows, dtype=float) if squared else rows).sum(axis=0, dtype=float)
