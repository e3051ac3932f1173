"""A sketch of a matrix: a few sums for each group of rows, to which every element contributes.

Each sum weighs an element by a seeded factor of its row and one of its column. Rounding errors
mostly cancel in such a sum, so a changed row stands out from them. The sums are linear, so those
of an adapter's update can be added to those of its base. All of this is part of a witness's format.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch.nn import functional

from .file import SUMS_PER_GROUP
from .seeds import noise

_TILE_ELEMENTS = 1 << 19
_FLOATS = (torch.bfloat16, torch.float16, torch.float32)


@dataclass(frozen=True)
class RowSums:
    """The sums of each row of a matrix, from which its sketch is made.

    Attributes:
        products: The matrix times `column_factors`.
        squares: The sum of each row's squared elements.
        precision: The coarsest float type that holds every element.
    """

    products: torch.Tensor
    squares: torch.Tensor
    precision: torch.dtype

    def __getitem__(self, rows: slice) -> "RowSums":
        """Returns the per-row sums of just the matrix's rows in the slice `rows`."""
        return replace(self, products=self.products[rows], squares=self.squares[rows])

    def followed_by(self, other: "RowSums", start: int) -> "RowSums":
        """Joins two matrices' per-row sums: this one's before row `start`, then those of `other`.

        The rows of `other` are taken from `start` on.
        """
        return RowSums(
            torch.cat([self.products[:start], other.products[start:]]),
            torch.cat([self.squares[:start], other.squares[start:]]),
            min(self.precision, other.precision, key=_FLOATS.index),
        )


@dataclass(frozen=True)
class Sketch:
    """The summary of a matrix that a witness stores, by groups of consecutive rows.

    Attributes:
        sums: For each group, SUMS_PER_GROUP weighted sums of its elements.
        squares: For each group, the sum of its squared elements.
        precision: The coarsest float type that holds every element.
        group: The number of rows in a group.
    """

    sums: torch.Tensor
    squares: torch.Tensor
    precision: torch.dtype
    group: int

    def in_groups_of(self, group: int) -> "Sketch":
        """Adds up this matrix summary's sums into larger groups of rows, and returns the result.

        Each new group has `group` rows, which must be a multiple of `self.group`.
        """
        count = min(group // self.group, len(self.sums))
        spare = -len(self.sums) % count
        sums = functional.pad(self.sums, (0, 0, 0, spare)).view(-1, count, SUMS_PER_GROUP)
        squares = functional.pad(self.squares, (0, spare)).view(-1, count)
        return Sketch(sums.sum(1), squares.sum(1), self.precision, group)


def sketch_of(rows: RowSums, group: int) -> Sketch:
    """Returns the summary that a witness stores of a matrix: its sums for each `group` rows.

    `rows` has the sums of each single row. Its weighted sums are multiplied by seeded random
    factors before they are added up.
    """
    sums = rows.products * _factors("rows", len(rows.products))
    return Sketch(sums, rows.squares, rows.precision, 1).in_groups_of(group)


def column_factors(width: int) -> torch.Tensor:
    """Returns seeded random factors for a matrix's `width` columns, to weight each row's sums.

    The shape is (width, 4), since a witness takes four differently weighted sums of a row.
    """
    return _factors("columns", width)


def rows_per_tile(width: int) -> int:
    """Returns how many rows of `width` elements to sum at a time: about 2**19 elements' worth."""
    return max(_TILE_ELEMENTS // width, 1)


def row_sums(matrix: torch.Tensor) -> RowSums:
    """Returns randomly weighted sums and the sum of squares of each row of `matrix`.

    They are computed on the matrix's device. A trainer may have turned on TF32, which rounds all
    but bfloat16 values. So a matrix that is not bfloat16 is multiplied in float64, where the device
    has that.
    """
    needs_float64 = matrix.dtype != torch.bfloat16 and matrix.device.type != "mps"
    # A tile fits a processor's cache, or is worth a call to an accelerator.
    tiles = matrix.split(rows_per_tile(matrix.shape[1]) * (1 if matrix.is_cpu else 16))
    dtype = torch.float64 if needs_float64 else torch.float32
    return row_sums_by_tile(tiles, matrix.shape, dtype, matrix.device)


def row_sums_by_tile(
    tiles: Iterable[torch.Tensor],
    shape: Sequence[int],
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
) -> RowSums:
    """Returns randomly weighted sums and the sum of squares of each row of a matrix.

    The matrix has `shape`, and comes in `tiles` of consecutive whole rows. The sums are computed in
    `dtype` on `device`.
    """
    (height, width), fitting, first = shape, list(_FLOATS), 0
    factors = column_factors(width).T.contiguous().to(device, dtype)
    # Allocated now: made among the tiles, they would keep those tiles' memory from being freed.
    products, norms = factors.new_empty(height, SUMS_PER_GROUP), factors.new_empty(height)
    for tile in tiles:
        fitting = [each for each in fitting if _fits(tile, each)]
        rows, wide = slice(first, first + len(tile)), tile.to(dtype)
        products[rows] = functional.linear(wide, factors)
        norms[rows] = torch.linalg.vector_norm(wide, dim=1)
        first = rows.stop
    return RowSums(products.float().cpu(), norms.float().cpu().square(), fitting[0])


def _fits(tile: torch.Tensor, dtype: torch.dtype) -> bool:
    """Tells whether `dtype` can hold the elements of `tile` without rounding.

    As a shortcut, it is always True for float32, and for a tile that is in bfloat16.
    """
    # float16 counts only if bfloat16 does not fit, so a bfloat16 tile need not be looked at.
    is_plain = dtype == torch.float32 or tile.dtype in (dtype, torch.bfloat16)
    return is_plain or torch.equal(tile.to(dtype).to(tile.dtype), tile)


def _factors(seed: str, count: int) -> torch.Tensor:
    """Returns seeded random factors of shape (count, 4), to weight a matrix's rows or columns.

    They have either sign and a size from 1/2 to 1, so that none is small enough to hide a change.
    bfloat16 holds them exactly. A larger `count` only adds rows at the end.
    """
    draws = noise(f"sketch {seed}", (count, SUMS_PER_GROUP)) / 4
    return draws + torch.full_like(draws, 0.5).copysign(draws)
