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
        return replace(self, products=self.products[rows], squares=self.squares[rows])

    def followed_by(self, other: "RowSums", start: int) -> "RowSums":
        """Returns these sums for the rows before `start`, and those of `other` from there on."""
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
        """Returns a coarser sketch whose groups have `group` rows, a multiple of `self.group`."""
        count = min(group // self.group, len(self.sums))
        spare = -len(self.sums) % count
        sums = functional.pad(self.sums, (0, 0, 0, spare)).view(-1, count, SUMS_PER_GROUP)
        squares = functional.pad(self.squares, (0, spare)).view(-1, count)
        return Sketch(sums.sum(1), squares.sum(1), self.precision, group)


def sketch_of(rows: RowSums, group: int) -> Sketch:
    """Weighs each row's sums by seeded factors, and adds them up in groups of `group` rows."""
    sums = rows.products * _factors("rows", len(rows.products))
    return Sketch(sums, rows.squares, rows.precision, 1).in_groups_of(group)


def column_factors(width: int) -> torch.Tensor:
    """Returns the seeded factors of a matrix's columns, in the shape (width, SUMS_PER_GROUP)."""
    return _factors("columns", width)


def rows_per_tile(width: int) -> int:
    """Returns how many rows of this width are multiplied at a time."""
    return max(_TILE_ELEMENTS // width, 1)


def row_sums(matrix: torch.Tensor) -> RowSums:
    """Returns the row sums of a matrix that is in memory, computed on the matrix's device.

    A trainer may let float32 products round their inputs, which only bfloat16 values survive. So
    any other matrix is multiplied in float64, where the device has that.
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
    """Returns the row sums of a matrix that comes in tiles of whole rows, multiplied in `dtype`."""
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
    """Tells whether `dtype` holds a tile's elements exactly. float32 is taken to hold any."""
    # float16 counts only if bfloat16 does not fit, so a bfloat16 tile need not be looked at.
    is_plain = dtype == torch.float32 or tile.dtype in (dtype, torch.bfloat16)
    return is_plain or torch.equal(tile.to(dtype).to(tile.dtype), tile)


def _factors(seed: str, count: int) -> torch.Tensor:
    """Makes factors of either sign, from 1/2 to 1 in size: none is so small as to hide a change.

    bfloat16 holds them exactly, and those of a smaller count are the start of a larger one's.
    """
    draws = noise(f"sketch {seed}", (count, SUMS_PER_GROUP)) / 4
    return draws + torch.full_like(draws, 0.5).copysign(draws)
