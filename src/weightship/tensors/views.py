"""Tensors that rearrange or convert others, with no arithmetic."""

import bisect
import functools
import itertools
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from weightship.tensors.dtypes import torch_dtype
from weightship.tensors.lazy import (
    ArrayReader,
    ArrayTensor,
    Observer,
    Reader,
    Shape,
    Tensor,
    by_rows,
)

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Cast(ArrayTensor):
    tag = "Cast"
    source: Tensor

    def array_reader(self, observe: Observer | None = None) -> ArrayReader:
        from weightship.tensors.arrays import converted

        read = self.source.array_reader(observe)
        return lambda start, stop: converted(read(start, stop), self.source.dtype, self.dtype)


def cast(tensor: Tensor, dtype: str) -> Tensor:
    return tensor if tensor.dtype == dtype else Cast(tensor.shape, dtype, tensor)


@dataclass(frozen=True)
class Window(Tensor):
    """A strided view of the source's elements, as `torch.as_strided` gives."""

    tag = "Window"
    source: Tensor
    offset: int
    strides: Shape

    def array_reader(self, observe: Observer | None = None) -> ArrayReader:
        if not is_contiguous(self.shape, self.strides):
            return super().array_reader(observe)
        read = self.source.array_reader(observe)
        return lambda start, stop: read(self.offset + start, self.offset + stop)

    def reader(self, observe: Observer | None = None) -> Reader:
        read = self.source.reader(observe)
        if is_contiguous(self.shape, self.strides):
            return lambda start, stop: read(self.offset + start, self.offset + stop)

        step, row_span = self.strides[0], span(self.shape[1:], self.strides[1:])
        if row_span > step:
            # Rows are interleaved, as in a transpose: any of them spans nearly everything.
            end = self.offset + span(self.shape, self.strides)
            whole = read(self.offset, end).as_strided(self.shape, self.strides)
            return by_rows(math.prod(self.shape[1:]), lambda first, last: whole[first:last])

        @functools.lru_cache(maxsize=1)  # Many tiles may lie in one wide row.
        def read_rows(first: int, last: int) -> "torch.Tensor":
            values = read(self.offset + first * step, self.offset + (last - 1) * step + row_span)
            return values.as_strided((last - first, *self.shape[1:]), self.strides).contiguous()

        return by_rows(math.prod(self.shape[1:]), read_rows)


def window(source: Tensor, shape: Shape, offset: int = 0, strides: Shape | None = None) -> Tensor:
    """A view of `source`; with no strides, a run of its elements under another shape."""
    if strides is None or is_contiguous(shape, strides):
        strides = contiguous_strides(shape)
        if shape == source.shape and offset == 0:
            return source
    return Window(shape, source.dtype, source, offset, strides)


def transposed(matrix: Tensor) -> Tensor:
    rows, columns = matrix.shape
    return window(matrix, (columns, rows), strides=(1, columns))


@dataclass(frozen=True)
class Joined(ArrayTensor):
    """The elements of several tensors, end to end."""

    tag = "Joined"
    parts: tuple[Tensor, ...]

    def array_reader(self, observe: Observer | None = None) -> ArrayReader:
        import numpy as np

        starts = [0, *itertools.accumulate(part.numel for part in self.parts)]
        parts = [cast(part, self.dtype) for part in self.parts]
        opened = functools.lru_cache(maxsize=2)(lambda index: parts[index].array_reader(observe))

        def read(start: int, stop: int) -> np.ndarray:
            pieces = []
            while start < stop:
                index = bisect.bisect_right(starts, start) - 1
                end = min(stop, starts[index + 1])
                pieces.append(opened(index)(start - starts[index], end - starts[index]))
                start = end
            return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

        return read


@dataclass(frozen=True)
class Mosaic(Tensor):
    """Boxes of the same rank, each laid at its corner; later ones cover earlier ones.

    Whoever builds it makes sure that the boxes leave no gap.
    """

    tag = "Mosaic"
    boxes: tuple[Tensor, ...]
    corners: tuple[Shape, ...]

    def reader(self, observe: Observer | None = None) -> Reader:
        import torch

        opened = functools.cache(lambda index: self.boxes[index].reader(observe))

        @functools.lru_cache(maxsize=1)  # Many tiles may lie in one wide row.
        def read_rows(first: int, last: int) -> torch.Tensor:
            rows = torch.empty((last - first, *self.shape[1:]), dtype=torch_dtype(self.dtype))
            for index, (box, corner) in enumerate(zip(self.boxes, self.corners, strict=True)):
                top, bottom = max(first, corner[0]), min(last, corner[0] + box.shape[0])
                if top < bottom and box.numel:
                    width = math.prod(box.shape[1:])
                    values = opened(index)((top - corner[0]) * width, (bottom - corner[0]) * width)
                    across = map(slice, corner[1:], map(int.__add__, corner[1:], box.shape[1:]))
                    place = rows[(slice(top - first, bottom - first), *across)]
                    place.copy_(values.view(place.shape))
            return rows

        return by_rows(math.prod(self.shape[1:]), read_rows)


def contiguous_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def is_contiguous(shape: Shape, strides: Shape) -> bool:
    axes = zip(shape, strides, contiguous_strides(shape), strict=True)
    return 0 in shape or all(size == 1 or found == wanted for size, found, wanted in axes)


def span(shape: Shape, strides: Shape) -> int:
    """How many of the source's elements lie from a view's first to its last."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def rows_of(tensor: Tensor, first: int, last: int) -> Tensor:
    return window(tensor, (last - first, *tensor.shape[1:]), first * math.prod(tensor.shape[1:]))


def stacked(parts: list[Tensor], dtype: str) -> Tensor:
    """The rows of these tensors, one below the other."""
    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    return Joined(shape, dtype, tuple(cast(part, dtype) for part in parts if part.numel))
