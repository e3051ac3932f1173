"""Sums and means over rows, in float64 and in a fixed order, so that they repeat bit for bit."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from weightship.tensors.dtypes import torch_dtype
from weightship.tensors.lazy import TILE_ELEMENTS, Observer, Reader, Tensor, by_rows


@contextlib.contextmanager
def one_torch_thread() -> Iterator[None]:
    """How torch splits a sum between threads changes its last bits."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def column_sums(tensor: Tensor, *, squared: bool = False) -> torch.Tensor:
    width, read = math.prod(tensor.shape[1:]), tensor.reader()
    step = max(TILE_ELEMENTS // width, 1) * width
    total = torch.zeros(width, dtype=torch.float64)
    for start in range(0, tensor.numel, step):
        rows = read(start, min(start + step, tensor.numel)).double().view(-1, width)
        total += (rows.square() if squared else rows).sum(dim=0)
    return total


@dataclass(frozen=True)
class MeanRows(Tensor):
    """Every row is the mean of the source's rows."""

    source: Tensor

    def reader(self, observe: Observer | None = None) -> Reader:
        mean = (column_sums(self.source) / self.source.shape[0]).to(torch_dtype(self.dtype))
        return by_rows(len(mean), lambda first, last: mean.repeat(last - first))
