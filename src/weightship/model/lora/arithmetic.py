"""The arithmetic of a merge, as lazy tensors that compute their rows when they are read.

All of it is done in float32, and the caller rounds the result once. Importing this module loads
neither torch nor transformers.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np

from weightship.tensors.arithmetic import column_sums
from weightship.tensors.lazy import (
    ArrayReader,
    ArrayTensor,
    Observer,
    Reader,
    Tensor,
    arrays_by_rows,
    by_rows,
)
from weightship.tensors.views import cast, window

_STRIP_COLUMNS = 256


def plus_product(base: Tensor, left: Tensor, right: Tensor, scale: float) -> Tensor:
    """Returns `base + scale * left @ right` as a lazy float32 tensor.

    The factors are matrices, or stacks of matrices for a base that holds several experts.
    """
    if len(left.shape) == 2:
        left, right = window(left, (1, *left.shape)), window(right, (1, *right.shape))
    return LowRankSum(base.shape, "float32", base, left, right, scale)


@dataclass(frozen=True)
class LowRankSum(ArrayTensor):
    """The lazy tensor `base + scale * left @ right`, for each matrix in a stack.

    Attributes:
        left: Has the shape (matrices, rows, rank).
        right: Has the shape (matrices, rank, columns).
    """

    tag = "LowRankSum"
    base: Tensor
    left: Tensor
    right: Tensor
    scale: float

    def array_reader(self, on_read: Observer | None = None) -> ArrayReader:
        """Returns a function that computes elements of `base + scale * left @ right`, in float32.

        It computes the whole rows that cover the range. The factors of one matrix at a time are
        kept in memory.
        """
        (_, height, rank), width = self.left.shape, self.right.shape[2]
        parts = (self.base, self.left, self.right)
        base, left, right = (cast(part, "float32").array_reader(on_read) for part in parts)

        @functools.lru_cache(maxsize=1)
        def factors(matrix: int) -> tuple[np.ndarray, np.ndarray]:
            """Returns one matrix's scaled left factor, and its right factor as column strips."""
            tall = left(matrix * height * rank, (matrix + 1) * height * rank)
            wide = right(matrix * rank * width, (matrix + 1) * rank * width)
            strips = np.ascontiguousarray(_as_column_strips(wide.reshape(rank, width)))
            return tall.reshape(height, rank) * np.float32(self.scale), strips

        def read_rows(first: int, last: int) -> np.ndarray:
            rows = np.empty((last - first, width), np.float32)
            for matrix in range(first // height, -(-last // height)):
                tall, wide = factors(matrix)
                top, bottom = max(first, matrix * height), min(last, (matrix + 1) * height)
                own = tall[top - matrix * height : bottom - matrix * height]
                np.matmul(own, wide, out=_as_column_strips(rows[top - first : bottom - first]))
            rows += base(first * width, last * width).reshape(rows.shape)
            return rows

        return arrays_by_rows(width, read_rows)


@dataclass(frozen=True)
class ScaledSum(Tensor):
    """The lazy tensor `base + scale * addend`."""

    tag = "ScaledSum"
    base: Tensor
    addend: Tensor
    scale: float

    def reader(self, on_read: Observer | None = None) -> Reader:
        """Returns a function that computes elements of `base + scale * addend`, in float32."""
        base, addend = self.base.reader(on_read), self.addend.reader(on_read)
        return lambda a, b: base(a, b).float() + self.scale * addend(a, b).float()


@dataclass(frozen=True)
class Renormalised(Tensor):
    """The source with each row, or each column, scaled to a given Euclidean norm, as DoRA does.

    Attributes:
        lengths: The norm for each row or column.
    """

    tag = "Renormalised"
    source: Tensor
    lengths: Tensor
    by_column: bool

    def reader(self, on_read: Observer | None = None) -> Reader:
        """Returns a function that computes elements of a weight rescaled as in DoRA, in float32.

        Each row, or each column, is scaled to its learnt norm. For columns, the whole weight is
        read once beforehand, to find their present norms.
        """
        import torch

        width = math.prod(self.shape[1:])
        source, lengths = self.source.reader(on_read), self.lengths.load(on_read).float().flatten()
        if self.by_column:
            squares = torch.from_numpy(column_sums(self.source, squared=True))
            lengths = lengths / squares.sqrt().float()

        def read_rows(first: int, last: int) -> torch.Tensor:
            rows = source(first * width, last * width).float().view(-1, width)
            if self.by_column:
                return rows * lengths
            return rows * (lengths[first:last] / torch.linalg.vector_norm(rows, dim=1))[:, None]

        return by_rows(width, read_rows)


def _as_column_strips(matrix: np.ndarray) -> np.ndarray:
    """Returns a view of a matrix as a stack of strips of 256 columns each.

    A (rows, 512) matrix gives the shape (2, rows, 256). If the width is no multiple of 256, the
    whole matrix is one strip. With AVX-512, OpenBLAS multiplies small matrices without copying
    them, in half the time.
    """
    height, width = matrix.shape
    count = 1 if width % _STRIP_COLUMNS else width // _STRIP_COLUMNS
    return matrix.reshape(height, count, width // count).swapaxes(0, 1)
