"""The lazy tensor, and the one kind of it that touches a file."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, ClassVar

from weightship.storage.files import File
from weightship.tensors.dtypes import DTYPES, torch_dtype

if TYPE_CHECKING:
    import numpy as np
    import torch

Shape = tuple[int, ...]

# Returns elements start..stop in row-major order, as a flat tensor. Treat it as read-only.
Reader = Callable[[int, int], "torch.Tensor"]

# The same as a contiguous array, of the type that arrays.py gives.
ArrayReader = Callable[[int, int], "np.ndarray"]

# Is shown the bytes that are read from a stored tensor, and their offset in it.
Observer = Callable[["Stored", int, memoryview], None]

# Fits a core's L2 cache in float32, together with its 16-bit source and result.
TILE_ELEMENTS = 1 << 17

# Each tile of a merge takes a pass over a LoRA's whole wide factor, so wide rows get larger tiles.
_WIDE_ROW_ELEMENTS = TILE_ELEMENTS // 8


@dataclass(frozen=True)
class Tensor(ABC):
    """A tensor that holds no values.

    Subclasses are frozen dataclasses whose fields (tensors, tuples and plain values) say all
    that decides their elements. A release's id is a digest of `tag` and of those fields in order,
    so a class or a field may be renamed, but no tag changed and no field moved.
    """

    tag: ClassVar[str]
    shape: Shape
    dtype: str

    @abstractmethod
    def reader(self, observe: Observer | None = None) -> Reader:
        """Starts reading. What a reader loads or caches is freed with it."""

    def array_reader(self, observe: Observer | None = None) -> ArrayReader:
        from weightship.tensors.arrays import as_array

        read = self.reader(observe)
        return lambda start, stop: as_array(read(start, stop), self.dtype)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * DTYPES[self.dtype].size

    def load(self, observe: Observer | None = None) -> "torch.Tensor":
        """The whole tensor in memory."""
        return self.reader(observe)(0, self.numel).reshape(self.shape)

    def tiles(self, observe: Observer | None = None) -> Iterator["torch.Tensor"]:
        """The elements in order, in flat pieces whose bounds depend on the shape alone."""
        if self.numel:
            read = self.reader(observe)
            for start, stop in tile_bounds(self.shape):
                yield read(start, stop)


@dataclass(frozen=True)
class ArrayTensor(Tensor):
    """A tensor that is computed in NumPy."""

    @abstractmethod
    def array_reader(self, observe: Observer | None = None) -> ArrayReader: ...

    def reader(self, observe: Observer | None = None) -> Reader:
        from weightship.tensors.arrays import as_torch

        read = self.array_reader(observe)
        return lambda start, stop: as_torch(read(start, stop), self.dtype)


@dataclass(frozen=True)
class Member:
    """A range of a file for which its archive records a CRC-32."""

    offset: int
    size: int
    crc: int


@dataclass(frozen=True)
class Stored(ArrayTensor):
    """Contiguous little-endian elements in a file. `member`: what they lie in, in an archive."""

    file: File
    offset: int
    member: Member | None = None

    def array_reader(self, observe: Observer | None = None) -> ArrayReader:
        import numpy as np

        from weightship.tensors.arrays import array_dtype

        dtype = array_dtype(self.dtype)

        def read(start: int, stop: int) -> np.ndarray:
            values = np.empty(stop - start, dtype)
            if stop > start:
                content = values.view(np.uint8).data
                self.file.read_into(self.offset + start * dtype.itemsize, content)
                if observe is not None:
                    observe(self, start * dtype.itemsize, content)
            return values

        return read


def bytes_of(values: "torch.Tensor") -> memoryview:
    """The memory of a flat, contiguous tensor."""
    return values.view(torch_dtype("uint8")).numpy().data


def tile_bounds(shape: Shape) -> Iterator[tuple[int, int]]:
    """Cuts a shape into ranges of whole rows, with at most twice TILE_ELEMENTS in each."""
    total = math.prod(shape)
    rows = (math.prod(shape[axis:]) for axis in range(1, len(shape)))
    width = next((row for row in rows if row <= TILE_ELEMENTS), 1)
    size = TILE_ELEMENTS if width <= _WIDE_ROW_ELEMENTS else 2 * TILE_ELEMENTS
    step = size // max(width, 1) * max(width, 1)
    return ((start, min(start + step, total)) for start in range(0, total, step))


def by_rows(width: int, read_rows: Callable[[int, int], "torch.Tensor"]) -> Reader:
    """Makes a reader from a function that computes whole rows of `width` elements."""

    def read(start: int, stop: int) -> "torch.Tensor":
        first, last = start // width, -(-stop // width)
        values = read_rows(first, last).reshape(-1)
        if values.stride(0) != 1:  # One row of a transpose is flat already, but still strided.
            values = values.new_empty(len(values)).copy_(values)
        if start % width == 0 and stop % width == 0:
            return values
        return values[start - first * width : stop - first * width]

    return read


def arrays_by_rows(width: int, read_rows: Callable[[int, int], "np.ndarray"]) -> ArrayReader:
    """As `by_rows`, for contiguous arrays."""

    def read(start: int, stop: int) -> "np.ndarray":
        first, last = start // width, -(-stop // width)
        return read_rows(first, last).reshape(-1)[start - first * width : stop - first * width]

    return read


def stored_parts(*tensors: Tensor) -> list[Stored]:
    """The stored tensors that these are computed from, each once, in order of use."""
    found: dict[Stored, None] = {}
    seen: set[int] = set()

    def visit(value: object) -> None:
        if isinstance(value, Stored):
            found[value] = None
        elif isinstance(value, tuple):
            for item in value:
                visit(item)
        elif isinstance(value, Tensor) and id(value) not in seen:
            seen.add(id(value))
            for field in fields(value):
                visit(getattr(value, field.name))

    visit(tensors)
    return list(found)


def origin(tensor: Tensor) -> str:
    """The file that a tensor mainly comes from."""
    return stored_parts(tensor)[0].file.label
