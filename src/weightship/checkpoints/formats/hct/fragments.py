"""Reads HTNS files and zstd bundles: two containers for the numbered fragments of one matrix.

- An HTNS file has a 96-byte header, an index with each fragment's number, flags, offset, size and
  hash, and then the fragments, each perhaps compressed with zstd.
- A bundle is zstd data. Inside are the count of fragments, and then each one's number, hash, size
  and body. It has no header, so the shape is taken from the first fragment.

`matrices` turns the fragments' bodies into values.
"""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from weightship.checkpoints.formats.hct.binary import (
    Cursor,
    Undecodable,
    byte_reader,
    check_hash,
    check_length,
    check_size,
    decompress_zstd,
    reporting_undecodable,
    whole_file,
)
from weightship.storage.files import File
from weightship.tensors.lazy import Observer, Reader, Shape, Stored, Tensor

if TYPE_CHECKING:
    import numpy as np

MAGIC = b"HTNS"
BUNDLE_MAGIC = b"\x28\xb5\x2f\xfd"
_HEADER_BYTES = 96
_ENTRY, _ENTRY_BYTES = "HHII4xQ", 24
_HEADER_HASH, _FRAGMENT_HASHES = 1, 2
_ZSTD_FRAGMENT = 1
_SPECTRAL, _RANDOM_PROJECTION, _LOW_RANK = 0, 1, 2
# Skips to the body of a bundle's first fragment, for its magic number, width and height.
_BUNDLE_HEAD, _BUNDLE_HEAD_BYTES = "18x4sII", 30
# The inverse DCT takes about 100 bytes for each element of a side, if its length is a prime.
_ANY_FILE_SIDE, _MAX_SIDE_PER_BYTE = 1 << 20, 64

Fragment = tuple[int, bytearray | memoryview]  # Its number, and its body.


@dataclass(frozen=True)
class HctFragments(Tensor):
    """The lazy float32 tensor in an HTNS file or a bundle. `content` is all the file's bytes."""

    tag = "HctFragments"
    content: Stored

    def reader(self, on_read: Observer | None = None) -> Reader:
        """Decodes the whole tensor into memory, and returns a function that reads its elements.

        It cannot be decoded piecewise, because every element depends on all of the file's data.
        """
        import torch

        file = self.content.file
        content = byte_reader(self.content, on_read)(0, file.size)
        decode = _decode_htns if content[:4] == MAGIC else _decode_bundle
        with reporting_undecodable(file):
            values = torch.from_numpy(decode(content, file).reshape(-1))
        return lambda start, stop: values[start:stop]


def open_htns(file: File) -> Tensor:
    """Returns the lazy float32 tensor in an `.hct` file whose magic number is `HTNS`.

    Such a file holds DCT coefficients or low-rank terms. Its header and index are checked now, and
    Undecodable is raised for a fault.
    """
    _, _, count, shape = _parse_header(file.read(0, _HEADER_BYTES), file)
    _parse_index(file.read(_HEADER_BYTES, count * _ENTRY_BYTES), count, file)
    return HctFragments(shape, "float32", whole_file(file))


def open_bundle(file: File) -> Tensor:
    """Returns the lazy matrix in an `.hct` file that is one zstd stream of DCT coefficients.

    Only the start is decompressed now, to read the shape.
    """
    return HctFragments(_bundle_shape(file), "float32", whole_file(file))


def _parse_header(content: bytes | memoryview, file: File) -> tuple[int, int, int, Shape]:
    """Parses the header of an `HTNS` file into its encoding, flags, count of fragments and shape.

    Fragments are the numbered pieces in which this kind of `.hct` file stores a tensor. Raises
    Undecodable if the header is damaged, or the encoding is neither spectral (DCT) nor low-rank.
    """
    fields = Cursor(content, "its header").unpack("4xIBxHH19xB4Q22xQ")
    version, encoding, flags, count, rank, *sizes, digest = fields
    if version != 1:
        raise Undecodable(f"it is HTNS version {version}, and only 1 is known")
    if flags & _HEADER_HASH:
        check_hash(content[:88], digest, "its header")
    if encoding == _RANDOM_PROJECTION:
        raise Undecodable("the random-projection encoding is not supported")
    if encoding not in (_SPECTRAL, _LOW_RANK) or rank > len(sizes):
        raise Undecodable(f"its encoding ({encoding}) or rank ({rank}) is unknown")
    shape = tuple(sizes[:rank])
    _check_shape(shape, file)
    return encoding, flags, count or 1, shape


def _parse_index(content: bytes | memoryview, count: int, file: File) -> list[tuple[int, ...]]:
    """Parses an `HTNS` file's index into (number, flags, offset, size, hash) for `count` fragments.

    Fragments are the numbered pieces of the tensor's data, and their offsets count from the end of
    the index. Raises Undecodable unless the last one ends where the file does, and their sizes add
    up to no more than that space.
    """
    index = Cursor(content, "its index")
    entries = [index.unpack(_ENTRY) for _ in range(count)]
    data_bytes = max(offset + size for _, _, offset, size, _ in entries)
    check_length(file, _HEADER_BYTES + count * _ENTRY_BYTES + data_bytes)
    if sum(size for _, _, _, size, _ in entries) > data_bytes:
        raise Undecodable("its fragments overlap")
    return entries


def _decode_htns(content: memoryview, file: File) -> "np.ndarray":
    """Decodes all the bytes of an `.hct` file with the magic number `HTNS` into a float32 matrix.

    The tensor's first axis gives the rows, and its other axes the columns. A vector is one row.
    """
    from weightship.checkpoints.formats.hct import matrices

    encoding, flags, count, shape = _parse_header(content, file)
    data = content[_HEADER_BYTES + count * _ENTRY_BYTES :]
    fragments: list[Fragment] = []
    room = _decompression_limit(shape)
    for number, kind, offset, size, digest in _parse_index(content[_HEADER_BYTES:], count, file):
        stored = data[offset : offset + size]
        if flags & _FRAGMENT_HASHES:
            check_hash(stored, digest, f"fragment {number}")
        body = (
            decompress_zstd(stored, room, f"fragment {number}") if kind & _ZSTD_FRAGMENT else stored
        )
        room = max(room - len(body), 0)
        fragments.append((number, body))
    decode = matrices.decode_spectral if encoding == _SPECTRAL else matrices.decode_low_rank
    return decode(_in_order(fragments), *_as_matrix(shape))


def _bundle_shape(file: File) -> Shape:
    """Reads the (rows, columns) of the matrix in an `.hct` file that is one zstd stream.

    Only the start is decompressed. Raises Undecodable if that is not in the `3TCH` layout of DCT
    coefficients, or the shape is implausible.
    """
    head = decompress_zstd(file.stream(), _BUNDLE_HEAD_BYTES, "it")
    magic, width, height = Cursor(head, "it").unpack(_BUNDLE_HEAD)
    if magic != b"3TCH":
        raise Undecodable("it is a zstd frame, but holds no bundle of spectral fragments")
    _check_shape((height, width), file)
    return height, width


def _decode_bundle(content: memoryview, file: File) -> "np.ndarray":
    """Decodes an `.hct` file that is one zstd stream of DCT coefficients into a float32 matrix.

    `content` is all the file's bytes. The hash of each piece in the stream is checked.
    """
    from weightship.checkpoints.formats.hct import matrices

    shape = _bundle_shape(file)
    bundle = Cursor(decompress_zstd(content, _decompression_limit(shape), "it"), "it")
    fragments: list[Fragment] = []
    for _ in range(*bundle.unpack("H")):
        number, digest, size = bundle.unpack("H2xQI")
        body = bundle.take(size)
        check_hash(body, digest, f"fragment {number}")
        fragments.append((number, body))
    bundle.finish()
    return matrices.decode_spectral(_in_order(fragments), *shape)


def _check_shape(shape: Shape, file: File) -> None:
    """Raises Undecodable if `shape` has no elements, or is too large for the file's size."""
    if 0 in shape:
        raise Undecodable(f"it claims the empty shape {list(shape)}")
    check_size(shape, file)
    limit = max(_ANY_FILE_SIDE, file.size * _MAX_SIDE_PER_BYTE)
    if max(_as_matrix(shape)) > limit:
        raise Undecodable(
            f"it claims the shape {list(shape)}; the limit for a file of {file.size:,} bytes is "
            f"{limit:,} rows or columns"
        )


def _as_matrix(shape: Shape) -> tuple[int, int]:
    """Returns (rows, columns) for a tensor flattened to a matrix that keeps its first axis.

    A vector is one row.
    """
    rows = shape[0] if len(shape) > 1 else 1
    return rows, math.prod(shape) // rows


def _decompression_limit(shape: Shape) -> int:
    """Returns the most bytes that the data of an HCT tensor of this shape may decompress to.

    That is more than any layout needs for its values and for the headers of 65,535 fragments, the
    pieces in which they are stored.
    """
    return 16 * math.prod(shape) + (4 << 20)


def _in_order(fragments: list[Fragment]) -> list[Cursor]:
    """Sorts the (number, bytes) pieces of an HCT tensor, and returns a `Cursor` over each.

    Raises Undecodable unless they are numbered from 0, with none missing or repeated.
    """
    bodies = dict(fragments)
    if not fragments or sorted(bodies) != list(range(len(fragments))):
        raise Undecodable("a fragment is missing or repeated")
    return [Cursor(bodies[number], f"fragment {number}") for number in sorted(bodies)]
