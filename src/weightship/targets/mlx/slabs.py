"""Reads a tensor a slab at a time, and works on the slabs on several threads.

A slab is a run of whole rows, where a row is the last axis. MLX computes on one stream for each
thread, and both it and NumPy release the GIL, so Python's threads keep all cores busy.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np

from weightship.tensors.lazy import Shape, Tensor

# Returns some rows of a tensor as a matrix, in the type that `array_dtype` gives.
RowReader = Callable[[range], np.ndarray]

_SLAB_ELEMENTS = 1 << 20  # With fewer, products of wide rows slow down.
_MAX_THREADS = 16  # Each holds some tens of megabytes.
_CACHE_BYTES = 64 << 20


def row_reader(tensor: Tensor) -> RowReader:
    """Returns a function that reads rows of `tensor`, counted across all its leading axes."""
    read, width = tensor.array_reader(), math.prod(tensor.shape[-1:])
    return lambda rows: read(rows.start * width, rows.stop * width).reshape(-1, width)


def slabs_of(shape: Shape) -> list[range]:
    """Returns the rows of each slab of a tensor of `shape`, in order."""
    if not math.prod(shape):
        return []
    count, step = math.prod(shape[:-1]), max(_SLAB_ELEMENTS // math.prod(shape[-1:]), 1)
    return [range(first, min(first + step, count)) for first in range(0, count, step)]


@contextlib.contextmanager
def slab_threads(threads: int) -> Iterator[ThreadPoolExecutor]:
    """Starts up to `threads` threads for the block, and has MLX give back the memory it frees."""
    mx.set_cache_limit(_CACHE_BYTES)
    with ThreadPoolExecutor(min(threads, _MAX_THREADS)) as pool:
        yield pool
