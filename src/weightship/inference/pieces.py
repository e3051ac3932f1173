"""Lazy tensors that let a forward pass stream one expert of a stack, or a quantised matrix.

The planner has views and dequantisers of its own. The checks must not rely on those.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from weightship.tensors.dtypes import DTYPES
from weightship.tensors.lazy import Observer, Reader, Tensor, by_rows


def matrix_of_stack(stack: Tensor, index: int) -> Tensor:
    """Returns `stack[index]` of a 3-D lazy tensor, such as one expert's weight."""
    return _Matrix(stack.shape[1:], stack.dtype, stack, index)


def rows_in_turn(matrices: Sequence[Tensor]) -> Tensor:
    """Returns the rows of some matrices of one width and dtype as one, such as gate and up."""
    height = sum(each.shape[0] for each in matrices)
    return _RowsInTurn((height, matrices[0].shape[1]), matrices[0].dtype, tuple(matrices))


def times_row_scales(codes: Tensor, scales: Tensor) -> Tensor | None:
    """Returns a matrix of 8-bit `codes` times a column of `scales`, as a lazy float32 tensor.

    Returns None for operands of any other kind.
    """
    is_matrix_of_codes = len(codes.shape) == 2 and DTYPES[codes.dtype].size == 1
    if not (is_matrix_of_codes and scales.shape == (codes.shape[0], 1)):
        return None
    return _TimesRowScales(codes.shape, "float32", codes, scales)


def finite_codes_as_float32(codes: torch.Tensor) -> torch.Tensor:
    """Returns 8-bit codes in a new float32 tensor. FP8's NaN becomes 480, beyond any other code.

    torch decodes float8_e4m3fn one value at a time. Shifted into a float16, its bits mean 1/256 of
    the value, and that is decoded ten times as fast.
    """
    if codes.dtype != torch.float8_e4m3fn:
        return codes.float()
    # The shift leaves a copy of the sign in the top bit of the exponent.
    bits = codes.view(torch.int8).to(torch.int16).mul_(1 << 7).bitwise_and_(~(1 << 14))
    return bits.view(torch.float16).float().mul_(256)


@dataclass(frozen=True)
class _Matrix(Tensor):
    """The matrix at `index` of the 3-D tensor `stack`."""

    tag = "MatrixOfStack"
    stack: Tensor
    index: int

    def reader(self, on_read: Observer | None = None) -> Reader:
        """Returns a function that reads a range of the matrix's elements from the stack."""
        read, first = self.stack.reader(on_read), self.index * self.numel
        return lambda start, stop: read(first + start, first + stop)


@dataclass(frozen=True)
class _RowsInTurn(Tensor):
    """The rows of each of the `matrices`, one below the other."""

    tag = "RowsInTurn"
    matrices: tuple[Tensor, ...]

    def reader(self, on_read: Observer | None = None) -> Reader:
        """Returns a function that reads a range of elements from the matrices that hold it."""
        readers = [(each.reader(on_read), each.numel) for each in self.matrices]

        def read(start: int, stop: int) -> torch.Tensor:
            """Returns the elements from `start` up to `stop`."""
            pieces = []
            for read_matrix, size in readers:
                if max(start, 0) < min(stop, size):
                    pieces.append(read_matrix(max(start, 0), min(stop, size)))
                start, stop = start - size, stop - size
            return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

        return read


@dataclass(frozen=True)
class _TimesRowScales(Tensor):
    """A matrix of 8-bit `codes`, with each row multiplied by its entry of `scales`."""

    tag = "TimesRowScales"
    codes: Tensor
    scales: Tensor

    def reader(self, on_read: Observer | None = None) -> Reader:
        """Returns a function that reads a range of elements, each a code times its row's scale."""
        width, read, scales = self.shape[1], self.codes.reader(on_read), self.scales.load().float()

        def read_rows(first: int, last: int) -> torch.Tensor:
            """Dequantises the rows from `first` up to but not including `last`."""
            codes = finite_codes_as_float32(read(first * width, last * width))
            return codes.view(-1, width).mul_(scales[first:last])

        return by_rows(width, read_rows)
