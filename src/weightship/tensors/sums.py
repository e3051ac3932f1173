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
from weightship.tensors.views import cast


def column_sums(tensor: Tensor, *, squared: bool = False) -> np.ndarray:
    width = math.prod(tensor.shape[1:])
    read = (tensor if tensor.dtype == "float64" else cast(tensor, "float32")).array_reader()
    step = max(TILE_ELEMENTS // width, 1) * width
    total = np.zeros(width)
    for start in range(0, tensor.numel, step):
        rows = read(start, min(start + step, tensor.numel)).reshape(-1, width)
        total += (np.square(rows, dtype=float) if squared else rows).sum(axis=0, dtype=float)
    return total


@dataclass(frozen=True)
class MeanRows(ArrayTensor):
    """Every row is the mean of the source's rows."""

    source: Tensor

    def array_reader(self, observe: Observer | None = None) -> ArrayReader:
        mean = column_sums(self.source) / self.source.shape[0]
        if self.dtype != "float64":
            mean = converted(mean.astype(np.float32), "float32", self.dtype)
        return arrays_by_rows(len(mean), lambda first, last: np.tile(mean, last - first))
