"""The lazy `Tensor`, and `Stored`, the one kind of it that reads from a file.

Every other tensor is computed from stored ones. Elements are addressed by their flat index in
row-major order, and a *reader* returns any range of them. A *tile* is such a range that is small
enough for the processor's cache; whole models are processed a tile at a time.
"""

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

# Like a Reader, but returns a flat, contiguous NumPy array of the type that `array_dtype` gives.
ArrayReader = Callable[[int, int], "np.ndarray"]

# Is called after each read from a file, with the stored tensor, the byte offset within that tensor,
# and the bytes. That lets a caller hash or uncache the input without reading it again.
Observer = Callable[["Stored", int, memoryview], None]

# A tile of this size in float32 fits a core's L2 cache, together with its 16-bit source and result.
TILE_ELEMENTS = 1 << 17

# Each tile of a merge takes a pass over a LoRA's whole wide factor, so wide rows get larger tiles.
_WIDE_ROW_ELEMENTS = TILE_ELEMENTS // 8


@dataclass(frozen=True)
class Tensor(ABC):
    """A description of a tensor, which holds no values and computes them when they are read.

    Subclasses are frozen dataclasses whose fields (tensors, tuples and plain values) say all that
    decides their elements. A release's id is a digest of `tag` and of those fields in order, so a
    class or a field may be renamed, but no tag changed and no field moved.

    Attributes:
        tag: The permanent name of the subclass in digests.
        dtype: A key of `DTYPES`, such as "bfloat16".
    """

    tag: ClassVar[str]
    shape: Shape
    dtype: str

    @abstractmethod
    def reader(self, on_read: Observer | None = None) -> Reader:
        """Returns a function that gives elements `start` to `stop` as a flat torch tensor.

        Whatever that function loads or caches is freed with it.

        Args:
            on_read: Is called after each read from a file, with the stored tensor, the byte offset
                within it and the bytes.
        """

    def array_reader(self, on_read: Observer | None = None) -> ArrayReader:
        """Returns a function that gives elements `start` to `stop` as a flat NumPy array.

        `on_read` is called after each read from a file, as in `reader`. Unless a subclass overrides
        this method, the arrays are converted from the torch tensors that `reader` gives.
        """
        from weightship.tensors.arrays import as_array

        read = self.reader(on_read)
        return lambda start, stop: as_array(read(start, stop), self.dtype)

    @property
    def numel(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of all the elements together, in bytes."""
        return self.numel * DTYPES[self.dtype].size

    def load(self, on_read: Observer | None = None) -> "torch.Tensor":
        """Computes the whole tensor in memory, and returns it in its own shape."""
        return self.reader(on_read)(0, self.numel).reshape(self.shape)

    def tiles(self, on_read: Observer | None = None) -> Iterator["torch.Tensor"]:
        """Yields all the elements in row-major order, as a series of small, flat torch tensors.

        Where these tiles start and stop depends only on the shape.
        """
        if self.numel:
            read = self.reader(on_read)
            for start, stop in tile_bounds(self.shape):
                yield read(start, stop)


@dataclass(frozen=True)
class ArrayTensor(Tensor):
    """A lazy tensor that is computed in NumPy, so that `array_reader` itself needs no torch."""

    @abstractmethod
    def array_reader(self, on_read: Observer | None = None) -> ArrayReader:
        """Returns a function that gives elements `start` to `stop` as a flat NumPy array."""

    def reader(self, on_read: Observer | None = None) -> Reader:
        """Returns a function that gives elements `start` to `stop` as a flat torch tensor.

        That tensor shares the memory of the NumPy array that `array_reader` computes.
        """
        from weightship.tensors.arrays import as_torch

        read = self.array_reader(on_read)
        return lambda start, stop: as_torch(read(start, stop), self.dtype)


@dataclass(frozen=True)
class ArchiveMember:
    """One member of a zip archive: its byte range in the file, and the CRC-32 recorded for it."""

    offset: int
    size: int
    crc: int


@dataclass(frozen=True)
class Stored(ArrayTensor):
    """A tensor whose elements lie in a file, contiguous and little-endian.

    Attributes:
        offset: The position of the first element in the file, in bytes.
        member: The member of a zip archive that holds the elements, if it has a checksum.
    """

    file: File
    offset: int
    member: ArchiveMember | None = None

    def array_reader(self, on_read: Observer | None = None) -> ArrayReader:
        """Returns a function that reads elements `start` to `stop` from the file, as a flat array.

        `on_read`, if given, is called with the bytes of each read.
        """
        import numpy as np

        from weightship.tensors.arrays import array_dtype

        dtype = array_dtype(self.dtype)

        def read(start: int, stop: int) -> np.ndarray:
            """Reads elements `start` to `stop` from the file, and shows `on_read` their bytes."""
            values = np.empty(stop - start, dtype)
            if stop > start:
                content = values.view(np.uint8).data
                self.file.read_into(self.offset + start * dtype.itemsize, content)
                if on_read is not None:
                    on_read(self, start * dtype.itemsize, content)
            return values

        return read


def bytes_of(values: "torch.Tensor") -> memoryview:
    """Returns the memory of a flat, contiguous torch tensor as bytes, with no copy."""
    return values.view(torch_dtype("uint8")).numpy().data


def tile_bounds(shape: Shape) -> Iterator[tuple[int, int]]:
    """Yields the start and stop, in elements, of each cache-sized piece of a tensor of `shape`.

    Such a piece, a tile, has at most twice `TILE_ELEMENTS` elements. It ends on a whole row, unless
    the tensor is a vector or its last axis is longer than `TILE_ELEMENTS`.
    """
    total = math.prod(shape)
    rows = (math.prod(shape[axis:]) for axis in range(1, len(shape)))
    width = next((row for row in rows if row <= TILE_ELEMENTS), 1)
    size = TILE_ELEMENTS if width <= _WIDE_ROW_ELEMENTS else 2 * TILE_ELEMENTS
    step = size // max(width, 1) * max(width, 1)
    return ((start, min(start + step, total)) for start in range(0, total, step))


def by_rows(width: int, read_rows: Callable[[int, int], "torch.Tensor"]) -> Reader:
    """Returns a function that reads any flat range of elements, given one that computes whole rows.

    Args:
        width: The number of elements in a row.
        read_rows: Returns the rows from `first` up to but not including `last`, in any shape.
    """

    def read(start: int, stop: int) -> "torch.Tensor":
        """Returns the flat elements `start` to `stop`, cut from the whole rows that cover them."""
        first, last = start // width, -(-stop // width)
        values = read_rows(first, last).reshape(-1)
        if values.stride(0) != 1:  # One row of a transpose is flat already, but still strided.
            values = values.new_empty(len(values)).copy_(values)
        if start % width == 0 and stop % width == 0:
            return values
        return values[start - first * width : stop - first * width]

    return read


def arrays_by_rows(width: int, read_rows: Callable[[int, int], "np.ndarray"]) -> ArrayReader:
    """Returns a function that reads any flat range of elements, given one that computes whole rows.

    `read_rows(first, last)` must return a contiguous NumPy array of the rows from `first` up to but
    not including `last`, each of `width` elements.
    """

    def read(start: int, stop: int) -> "np.ndarray":
        """Returns the flat elements `start` to `stop`, cut from the whole rows that cover them."""
        first, last = start // width, -(-stop // width)
        return read_rows(first, last).reshape(-1)[start - first * width : stop - first * width]

    return read


def stored_parts(*tensors: Tensor) -> list[Stored]:
    """Returns the tensors in files that the lazy `tensors` are computed from, each once.

    They come in the order in which a depth-first walk of the tensors' fields meets them.
    """
    found: dict[Stored, None] = {}
    seen: set[int] = set()

    def visit(value: object) -> None:
        """Adds to `found` each file-backed tensor in `value`, searching tuples and fields."""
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


def source_file_label(tensor: Tensor) -> str:
    """Returns the name, for messages, of the first file that a lazy tensor is computed from."""
    return stored_parts(tensor)[0].file.label
