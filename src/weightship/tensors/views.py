"""Lazy tensors that convert, slice or join other tensors, with no arithmetic.

Make a `Cast` with `cast` and a `Window` with `window`: they leave out a wrapper that would change
nothing.
"""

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
    """The elements of `source`, converted to another dtype."""

    tag = "Cast"
    source: Tensor

    def array_reader(self, on_read: Observer | None = None) -> ArrayReader:
        """Returns a function that reads elements of the wrapped tensor, cast to `self.dtype`."""
        from weightship.tensors.arrays import convert_dtype

        read = self.source.array_reader(on_read)
        return lambda start, stop: convert_dtype(read(start, stop), self.source.dtype, self.dtype)


def cast(tensor: Tensor, dtype: str) -> Tensor:
    """Returns a lazy conversion of a tensor to `dtype`, or the tensor itself if it has that."""
    return tensor if tensor.dtype == dtype else Cast(tensor.shape, dtype, tensor)


@dataclass(frozen=True)
class Window(Tensor):
    """A strided view of the source's elements, like the result of `torch.as_strided`.

    Attributes:
        offset: The flat index in the source of the view's first element.
        strides: For each axis, how many elements of the source one step along it moves on.
    """

    tag = "Window"
    source: Tensor
    offset: int
    strides: Shape

    def array_reader(self, on_read: Observer | None = None) -> ArrayReader:
        """Returns a function that gives a range of the view's elements as a flat NumPy array.

        It needs torch itself only if the view is not contiguous.
        """
        if not is_contiguous(self.shape, self.strides):
            return super().array_reader(on_read)
        read = self.source.array_reader(on_read)
        return lambda start, stop: read(self.offset + start, self.offset + stop)

    def reader(self, on_read: Observer | None = None) -> Reader:
        """Returns a function that gives a range of the view's elements as a flat torch tensor.

        It reads from the source only the rows that cover the range. The exception is a view whose
        rows interleave, such as a transpose: all the source's elements that it spans are read once,
        and kept in memory.
        """
        read = self.source.reader(on_read)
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
            """Returns the view's rows from `first` up to `last`, as a contiguous tensor."""
            values = read(self.offset + first * step, self.offset + (last - 1) * step + row_span)
            return values.as_strided((last - first, *self.shape[1:]), self.strides).contiguous()

        return by_rows(math.prod(self.shape[1:]), read_rows)


def window(source: Tensor, shape: Shape, offset: int = 0, strides: Shape | None = None) -> Tensor:
    """Returns a lazy view of `source` like `torch.as_strided`, or `source` if nothing would change.

    `offset` and `strides` count elements. With no strides, the view is the run of consecutive
    elements from `offset` on, under the new shape.
    """
    if strides is None or is_contiguous(shape, strides):
        strides = contiguous_strides(shape)
        if shape == source.shape and offset == 0:
            return source
    return Window(shape, source.dtype, source, offset, strides)


def transposed(matrix: Tensor) -> Tensor:
    """Returns a lazy transpose of a tensor with two dimensions."""
    rows, columns = matrix.shape
    return window(matrix, (columns, rows), strides=(1, columns))


def rows_of(tensor: Tensor, first: int, last: int) -> Tensor:
    """Returns a lazy `tensor[first:last]`."""
    return window(tensor, (last - first, *tensor.shape[1:]), first * math.prod(tensor.shape[1:]))


@dataclass(frozen=True)
class Joined(ArrayTensor):
    """The elements of several tensors end to end, whatever their own shapes, in one dtype."""

    tag = "Joined"
    parts: tuple[Tensor, ...]

    def array_reader(self, on_read: Observer | None = None) -> ArrayReader:
        """Returns a function that reads elements of `self.parts`, laid end to end, as one array.

        A part's own reader is made only when the part is reached, and at most two are kept.
        """
        import numpy as np

        starts = [0, *itertools.accumulate(part.numel for part in self.parts)]
        parts = [cast(part, self.dtype) for part in self.parts]
        opened = functools.lru_cache(maxsize=2)(lambda index: parts[index].array_reader(on_read))

        def read(start: int, stop: int) -> np.ndarray:
            """Returns elements `start` to `stop` of the joined tensors, as one flat array."""
            pieces = []
            while start < stop:
                index = bisect.bisect_right(starts, start) - 1
                end = min(stop, starts[index + 1])
                pieces.append(opened(index)(start - starts[index], end - starts[index]))
                start = end
            return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

        return read


def stacked(parts: list[Tensor], dtype: str) -> Tensor:
    """Returns a lazy concatenation of tensors along their first axis, cast to `dtype`."""
    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    return Joined(shape, dtype, tuple(cast(part, dtype) for part in parts if part.numel))


@dataclass(frozen=True)
class Mosaic(Tensor):
    """A tensor that is assembled from rectangular boxes, such as the shards of several ranks.

    Later boxes cover earlier ones. Whoever builds a mosaic makes sure that they leave no gap.

    Attributes:
        boxes: Tensors with as many dimensions as the whole.
        corners: For each box, the index in the whole of its first element.
    """

    tag = "Mosaic"
    boxes: tuple[Tensor, ...]
    corners: tuple[Shape, ...]

    def reader(self, on_read: Observer | None = None) -> Reader:
        """Returns a function that assembles a range of elements from this tensor's shards.

        The shards, `self.boxes`, are rectangular. Only those with rows in the range are read.
        """
        import torch

        opened = functools.cache(lambda index: self.boxes[index].reader(on_read))

        @functools.lru_cache(maxsize=1)  # Many tiles may lie in one wide row.
        def read_rows(first: int, last: int) -> torch.Tensor:
            """Assembles the rows from `first` up to `last` out of the shards that overlap them."""
            rows = torch.empty((last - first, *self.shape[1:]), dtype=torch_dtype(self.dtype))
            for index, (box, corner) in enumerate(zip(self.boxes, self.corners, strict=True)):
                top, bottom = max(first, corner[0]), min(last, corner[0] + box.shape[0])
                if top < bottom and box.numel:
                    width = math.prod(box.shape[1:])
                    values = opened(index)((top - corner[0]) * width, (bottom - corner[0]) * width)
                    across = map(slice, corner[1:], map(int.__add__, corner[1:], box.shape[1:]))
                    target = rows[(slice(top - first, bottom - first), *across)]
                    target.copy_(values.view(target.shape))
            return rows

        return by_rows(math.prod(self.shape[1:]), read_rows)


def contiguous_strides(shape: Shape) -> Shape:
    """Returns the strides, in elements, of a row-major tensor with this shape."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def is_contiguous(shape: Shape, strides: Shape) -> bool:
    """Tells whether a view with these strides is one run of elements in row-major order.

    An empty view always is, and the stride of an axis of length 1 does not matter.
    """
    axes = zip(shape, strides, contiguous_strides(shape), strict=True)
    return 0 in shape or all(size == 1 or found == wanted for size, found, wanted in axes)


def span(shape: Shape, strides: Shape) -> int:
    """Returns how many elements of its source a view spans, from its first to its last."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
