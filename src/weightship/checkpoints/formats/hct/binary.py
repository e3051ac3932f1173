"""What all the HCT layouts need: bounded reading, checks of sizes and hashes, and zstd.

An argument called `what` names the bytes in an error, as in "its header" or "block 3".
"""

import math
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, TYPE_CHECKING, Any

from weightship.errors import InputError
from weightship.storage.files import CHUNK_BYTES, File
from weightship.tensors.lazy import Observer, Shape, Stored

if TYPE_CHECKING:
    import numpy as np

MAX_ELEMENTS = 1 << 32
# A file of any size may claim ANY_FILE_ELEMENTS. To claim more, it needs a size to match.
ANY_FILE_ELEMENTS = 1 << 26
MAX_ELEMENTS_PER_BYTE = 4096

# Returns the bytes start..stop.
ByteReader = Callable[[int, int], memoryview]


class Undecodable(Exception):
    """Says what is wrong with an HCT file. `reporting_undecodable` adds which file it is."""


@contextmanager
def reporting_undecodable(file: File) -> Iterator[None]:
    """Turns an `Undecodable` within the block into an InputError that names the file."""
    try:
        yield
    except Undecodable as error:
        raise InputError(
            f"{file.label} cannot be decoded: {error}.\n"
            "Copy or convert it again. Or remove it, and take that tensor from the original "
            "model with `base` and `fill_missing_from_base: true`."
        ) from error


class Cursor:
    """Takes little-endian values from the front of some bytes.

    Attributes:
        rest: The bytes that have not been taken yet.
    """

    def __init__(self, content: bytes | bytearray | memoryview, what: str) -> None:
        self.rest = memoryview(content)
        self._what = what

    def take(self, size: int) -> memoryview:
        """Takes the next `size` bytes, or raises Undecodable if fewer are left."""
        if size > len(self.rest):
            raise Undecodable(f"{self._what} is truncated")
        taken, self.rest = self.rest[:size], self.rest[size:]
        return taken

    def unpack(self, layout: str) -> tuple[Any, ...]:
        """Takes the values that a `struct` format describes, given without its byte order."""
        return struct.unpack(f"<{layout}", self.take(struct.calcsize(f"<{layout}")))

    def array(self, dtype: str, count: int) -> "np.ndarray":
        """Takes `count` elements of a NumPy type such as "f4", as an array over the same memory."""
        import numpy as np

        return np.frombuffer(self.take(count * np.dtype(dtype).itemsize), f"<{dtype}")

    def finish(self) -> None:
        """Raises Undecodable if any bytes are left."""
        if self.rest:
            raise Undecodable(f"{self._what} has {len(self.rest):,} surplus bytes")


def whole_file(file: File) -> Stored:
    """Returns all of a file's bytes as a flat, lazy uint8 tensor."""
    return Stored((file.size,), "uint8", file, 0)


def byte_reader(content: Stored, on_read: Observer | None) -> ByteReader:
    """Returns a function that reads the bytes `start` to `stop` of `content`, a uint8 tensor.

    `on_read`, if given, is called with the bytes of each read.
    """
    read = content.reader(on_read)
    return lambda start, stop: read(start, stop).numpy().data


def check_size(shape: Shape, file: File) -> None:
    """Raises Undecodable if `shape` has more elements than `file` could plausibly expand to.

    Any file may have 2**26 elements. Beyond that the limit is 4,096 for each byte, and 2**32 in
    all.
    """
    limit = min(MAX_ELEMENTS, max(ANY_FILE_ELEMENTS, file.size * MAX_ELEMENTS_PER_BYTE))
    if math.prod(size or 1 for size in shape) > limit:
        raise Undecodable(
            f"it claims the shape {list(shape)}; the limit for a file of {file.size:,} bytes is "
            f"{limit:,} elements"
        )


def check_length(file: File, expected: int) -> None:
    """Raises Undecodable unless the file has exactly the `expected` number of bytes."""
    if file.size != expected:
        problem = "is truncated" if file.size < expected else "has surplus bytes"
        raise Undecodable(f"it {problem} ({file.size:,} bytes, where {expected:,} are declared)")


def check_hash(content: bytes | memoryview, expected: int, what: str) -> None:
    """Raises Undecodable unless the 64-bit XXH3 hash of the content is `expected`.

    `what` names the content in the error, as in "block 3".
    """
    import xxhash

    if xxhash.xxh3_64_intdigest(content) != expected:
        raise Undecodable(f"the hash of {what} does not match")


def decompress_zstd(source: IO[bytes] | bytes | memoryview, limit: int, what: str) -> bytearray:
    """Decompresses zstd data, and stops without an error after `limit` bytes.

    The limit is needed because a frame may not state its size, or may lie about it. Invalid data
    raises Undecodable, with `what` as its name.
    """
    import zstandard

    content = bytearray()
    try:
        stream = zstandard.ZstdDecompressor().stream_reader(source, read_across_frames=True)
        while chunk := stream.read(min(CHUNK_BYTES, limit - len(content))):
            content += chunk
    except zstandard.ZstdError as error:
        raise Undecodable(f"{what} is not standard zstd ({error})") from error
    return content
