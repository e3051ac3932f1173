"""What all the HCT layouts need: bounded reading, hashes and zstd."""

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
# Past ANY_FILE_ELEMENTS, a tensor needs a file of a size to match.
ANY_FILE_ELEMENTS = 1 << 26
MAX_ELEMENTS_PER_BYTE = 4096

# Returns the bytes start..stop.
ByteReader = Callable[[int, int], memoryview]


class Undecodable(Exception):
    """Says what is wrong with a file. `naming` adds which file."""


@contextmanager
def naming(file: File) -> Iterator[None]:
    try:
        yield
    except Undecodable as error:
        raise InputError(
            f"{file.label} cannot be decoded: {error}.\n"
            "Copy or convert it again. Or remove it, and take that tensor from the original "
            "model with `base` and `fill_missing_from_base: true`."
        ) from error


class Cursor:
    """Takes little-endian values from the front of some bytes."""

    def __init__(self, content: bytes | bytearray | memoryview, what: str) -> None:
        self.rest = memoryview(content)
        self._what = what

    def take(self, size: int) -> memoryview:
        if size > len(self.rest):
            raise Undecodable(f"{self._what} is truncated")
        taken, self.rest = self.rest[:size], self.rest[size:]
        return taken

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self.take(struct.calcsize(f"<{layout}")))

    def array(self, dtype: str, count: int) -> "np.ndarray":
        import numpy as np

        return np.frombuffer(self.take(count * np.dtype(dtype).itemsize), f"<{dtype}")

    def finish(self) -> None:
        if self.rest:
            raise Undecodable(f"{self._what} has {len(self.rest):,} surplus bytes")


def whole_file(file: File) -> Stored:
    return Stored((file.size,), "uint8", file, 0)


def byte_reader(content: Stored, observe: Observer | None) -> ByteReader:
    read = content.reader(observe)
    return lambda start, stop: read(start, stop).numpy().data


def check_size(shape: Shape, file: File) -> None:
    limit = min(MAX_ELEMENTS, max(ANY_FILE_ELEMENTS, file.size * MAX_ELEMENTS_PER_BYTE))
    if math.prod(size or 1 for size in shape) > limit:
        raise Undecodable(
            f"it claims the shape {list(shape)}; the limit for a file of {file.size:,} bytes is "
            f"{limit:,} elements"
        )


def check_length(file: File, expected: int) -> None:
    if file.size != expected:
        problem = "is truncated" if file.size < expected else "has surplus bytes"
        raise Undecodable(f"it {problem} ({file.size:,} bytes, where {expected:,} are declared)")


def check_hash(content: bytes | memoryview, expected: int, what: str) -> None:
    import xxhash

    if xxhash.xxh3_64_intdigest(content) != expected:
        raise Undecodable(f"the hash of {what} does not match")


def unzstd(source: IO[bytes] | bytes | memoryview, limit: int, what: str) -> bytearray:
    """Expands a frame up to `limit` bytes. It may not state its size, or may lie about it."""
    import zstandard

    content = bytearray()
    try:
        stream = zstandard.ZstdDecompressor().stream_reader(source, read_across_frames=True)
        while chunk := stream.read(min(CHUNK_BYTES, limit - len(content))):
            content += chunk
    except zstandard.ZstdError as error:
        raise Undecodable(f"{what} is not standard zstd ({error})") from error
    return content
