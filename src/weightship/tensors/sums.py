"""Sums and means over rows, in float64 and in a fixed order, so that they repeat bit for bit."""

import math
from dataclasses import dataclass

import numpy as np

from weightship.tensors.arrays import converted
from weightship.tensors.lazy import (
    TILE_ELEMENTS,
    ArrayReader,
    ArrayTensor,
    Observer,
    Tensor,
    arrays_by_rows,
)


def column_sums(tensor: Tensor, *, squared: bool = False) -> np.ndarray:
    width, read = math.prod(tensor.shape[1:]), tensor.array_reader()
    step = max(TILE_ELEMENTS // width, 1) * width
    total = np.zeros(width)
    for start in range(0, tensor.numel, step):
        rows = read(start, min(start + step, tensor.numel)).reshape(-1, width)
        total += _tile_sums(rows, tensor.dtype, squared)
    return total


def _tile_sums(rows: np.ndarray, dtype: str, squared: bool) -> np.ndarray:
    if dtype != "float64":
        rows = converted(rows.reshape(-1), dtype, "float32").reshape(rows.shape)
    return (np.square(rows, dtype=float) if squared else rows).sum(axis=0, dtype=float)


@dataclass(frozen=True)
class MeanRows(ArrayTensor):
    """Every row is the mean of the source's rows."""

    tag = "MeanRows"
    source: Tensor

    def array_reader(self, observe: Observer | None = None) -> ArrayReader:
        mean = column_sums(self.source) / self.source.shape[0]
        if self.dtype != "float64":
            mean = converted(mean.astype(np.float32), "float32", self.dtype)
        return arrays_by_rows(len(mean), lambda first, last: np.tile(mean, last - first))
