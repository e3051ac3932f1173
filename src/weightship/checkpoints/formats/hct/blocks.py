"""Reads the HCTN layout: a tensor's bytes in blocks that are compressed one by one.

A file has a 64-byte header, perhaps an 8-byte quantisation record, an index with each block's
offset and size (and in version 2 its hash), and then the blocks, in LZ4 or zstd.

Decompressed and joined, the blocks make the *payload*. That is either the elements as they are, or
a float16 scale for each group of 32 elements, followed by 8-bit or 4-bit integers.
"""

import functools
import math
import struct
from dataclasses import dataclass
from typing import TYPE_CHECKING

from weightship.checkpoints.formats.hct.binary import (
    ByteReader,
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
from weightship.tensors.dtypes import DTYPES, torch_dtype
from weightship.tensors.lazy import Observer, Reader, Shape, Stored, Tensor

if TYPE_CHECKING:
    import torch

MAGIC = b"HCTN"
MAX_BLOCK_BYTES = 1 << 28
_HEADER_BYTES = 64
_HEADER_HASH, _BLOCK_HASHES, _QUANTISATION_RECORD = 1, 2, 4  # The bits of the header's flags.
_LZ4, _ZSTD = 0, 1
# Both are by the header's code for the dtype.
_FLOATS = {0: "float32", 1: "float16", 2: "bfloat16"}
_QUANTISED_BITS = {3: 8, 4: 4}
_GROUP = 32  # Elements that share one scale.
# haagenti may start its last match closer to the end than liblz4 allows in a full buffer.
_LZ4_SPARE_BYTES = 64


@dataclass(frozen=True)
class _Header:
    """The checked header of an HCTN file.

    Attributes:
        dtype: The dtype that the elements decode to.
        bits: The width of a quantised element, or 0 if the elements are stored as they are.
        payload_bytes: The size of all the blocks together, decompressed.
        block_bytes: The size of each block but the last, decompressed.
        entry: The layout of one entry of the index.
        has_hashes: Whether the hashes in the index are to be checked.
        index_start: The position of the index in the file.
        data_start: The position of the first block, from which the index's offsets count.
    """

    shape: Shape
    dtype: str
    bits: int
    codec: int
    payload_bytes: int
    block_bytes: int
    entry: struct.Struct
    has_hashes: bool
    index_start: int
    data_start: int


@dataclass(frozen=True)
class HctBlocks(Tensor):
    """The lazy tensor in an HCTN file.

    Attributes:
        content: All the bytes of the file.
        is_quantised: Whether the file holds integers and scales, which decode to float32.
    """

    tag = "HctBlocks"
    content: Stored
    is_quantised: bool

    def reader(self, on_read: Observer | None = None) -> Reader:
        """Returns a function that reads a range of elements, decompressing blocks on demand."""
        import torch

        file, read_bytes = self.content.file, byte_reader(self.content, on_read)
        with reporting_undecodable(file):
            header = _parse_header(read_bytes(0, _HEADER_BYTES), file)
        payload = _payload_reader(header, read_bytes, file)
        if header.bits:
            return _dequantising_reader(payload, self.numel, header.bits)
        dtype, size = torch_dtype(self.dtype), DTYPES[self.dtype].size

        def read(start: int, stop: int) -> torch.Tensor:
            """Returns the unquantised elements `start` to `stop`, from the decompressed blocks."""
            if start == stop:
                return torch.empty(0, dtype=dtype)
            return torch.frombuffer(payload(start * size, stop * size), dtype=dtype)

        return read


def open_blocks(file: File) -> Tensor:
    """Returns the lazy tensor in an `.hct` file of compressed blocks (magic number `HCTN`).

    Raises Undecodable for a malformed header. With zstd, the first block is decompressed now, so
    that an unreadable file raises InputError early.
    """
    header = _parse_header(file.read(0, _HEADER_BYTES), file)
    if header.codec == _ZSTD:
        # These are often unreadable, and one block is enough to say so before any work starts.
        payload = _payload_reader(header, lambda a, b: memoryview(file.read(a, b - a)), file)
        payload(0, min(1, header.payload_bytes))
    return HctBlocks(header.shape, header.dtype, whole_file(file), bool(header.bits))


def _parse_header(content: bytes | memoryview, file: File) -> _Header:
    """Parses the 64-byte header of an `.hct` file of blocks, and checks it against the file's size.

    In order, it holds the magic number `HCTN`, the version, the codec, the dtype's code, flags, the
    decompressed and the stored size of all blocks, the size and the count of blocks, the rank, and
    three dimensions. Version 2 has a hash in the last 8 bytes. Raises Undecodable for any fault.
    """
    fields = Cursor(Cursor(content, "its header").take(_HEADER_BYTES), "its header")
    version, codec, code, flags, payload, stored, block, count, rank = fields.unpack("4xIBBHQQIIB")
    sizes = list(fields.unpack("3Q"))
    if version not in (1, 2):
        raise Undecodable(f"it is HCTN version {version}, and only 1 and 2 are known")
    if version == 2:
        sizes[2] &= 0xFFFFFF  # The hash lies over the rest of the third dimension.
        if flags & _HEADER_HASH:
            check_hash(content[:56], int.from_bytes(content[56:64], "little"), "its header")
    if codec not in (_LZ4, _ZSTD) or code not in _FLOATS | _QUANTISED_BITS or rank > len(sizes):
        raise Undecodable(f"its codec ({codec}), dtype ({code}) or rank ({rank}) is unknown")
    shape = tuple(sizes[:rank])
    check_size(shape, file)
    if not 0 < block <= MAX_BLOCK_BYTES or count != -(-payload // block):
        raise Undecodable(f"{count:,} blocks of {block:,} bytes do not make {payload:,} bytes")

    numel, bits = math.prod(shape), _QUANTISED_BITS.get(code, 0)
    if bits == 8 and payload == numel:  # Integers as they were, with no scales.
        dtype, bits, needed = "int8", 0, numel
    elif bits:
        dtype, needed = "float32", _scale_bytes(numel) + -(-numel * bits // 8)
    else:
        dtype, needed = _FLOATS[code], numel * DTYPES[_FLOATS[code]].size
    if payload != needed:
        raise Undecodable(f"the shape {list(shape)} needs {needed:,} bytes, not {payload:,}")

    entry = struct.Struct("<IIQ" if version == 2 else "<II")
    index_start = _HEADER_BYTES + (8 if flags & _QUANTISATION_RECORD else 0)
    data_start = index_start + count * entry.size
    check_length(file, data_start + stored)
    has_hashes = version == 2 and bool(flags & _BLOCK_HASHES)
    return _Header(
        shape, dtype, bits, codec, payload, block, entry, has_hashes, index_start, data_start
    )


def _payload_reader(header: _Header, read_bytes: ByteReader, file: File) -> ByteReader:
    """Returns a function that reads a byte range of an `.hct` file's decompressed blocks.

    It checks each block's hash, if the file has hashes. `read_bytes` gives a range of the file's
    raw bytes.
    """
    index = read_bytes(_HEADER_BYTES, header.data_start)[header.index_start - _HEADER_BYTES :]
    step = header.block_bytes

    @functools.lru_cache(maxsize=1)  # Neighbouring tiles share a block.
    def block(number: int) -> bytes | bytearray:
        """Reads and decompresses the block `number`, checking its hash if the file has hashes."""
        what = f"block {number}"
        offset, size, *digest = header.entry.unpack_from(index, number * header.entry.size)
        start = header.data_start + offset
        if start + size > file.size:
            raise Undecodable(f"{what} lies past the end of the file")
        stored = read_bytes(start, start + size)
        if header.has_hashes:
            check_hash(stored, digest[0], what)
        return _decompress_block(
            stored, header.codec, min(step, header.payload_bytes - number * step), what
        )

    def read(start: int, stop: int) -> memoryview:
        """Returns the decompressed bytes `start` to `stop`. Raises InputError for a bad block."""
        with reporting_undecodable(file):
            pieces = [
                memoryview(block(number))[max(start - number * step, 0) : stop - number * step]
                for number in range(start // step, -(-stop // step))
            ]
        return memoryview(bytearray().join(pieces))

    return read


def _decompress_block(stored: memoryview, codec: int, size: int, what: str) -> bytes | bytearray:
    """Decompresses one zstd or LZ4 block, and raises Undecodable unless that gives `size` bytes.

    `what` names the block in the error, as in "block 3".
    """
    if codec == _ZSTD:
        try:
            content = decompress_zstd(stored, size + 1, what)
        except Undecodable as error:
            raise Undecodable(
                f"{error}. haagenti's own zstd encoder writes such blocks; its LZ4 is readable"
            ) from error
    else:
        import lz4.block

        try:
            content = lz4.block.decompress(stored, uncompressed_size=size + _LZ4_SPARE_BYTES)
        except lz4.block.LZ4BlockError as error:
            raise Undecodable(f"{what} is not valid LZ4") from error
    if len(content) != size:
        raise Undecodable(f"{what} does not expand to the {size:,} bytes that it should")
    return content


def _scale_bytes(numel: int) -> int:
    """Returns the size in bytes of the scales of `numel` quantised elements: a float16 per 32."""
    return 2 * -(-numel // _GROUP)


def _dequantising_reader(payload: ByteReader, numel: int, bits: int) -> Reader:
    """Returns a function that reads a range of quantised elements as float32, each times its scale.

    `payload` reads the decompressed bytes: a float16 scale for each 32 elements, and then the
    integers. 8-bit integers are signed. 4-bit ones are stored plus 8, two to a byte, the low half
    first.
    """
    import numpy as np
    import torch

    first = _scale_bytes(numel)
    scales = np.frombuffer(payload(0, first), "<f2")

    def read(start: int, stop: int) -> "torch.Tensor":
        """Returns the quantised elements `start` to `stop` as float32, each times its scale."""
        if bits == 8:
            levels = np.frombuffer(payload(first + start, first + stop), np.int8)
        else:
            pairs = np.frombuffer(payload(first + start // 2, first + -(-stop // 2)), np.uint8)
            nibbles = np.stack([pairs & 15, pairs >> 4], axis=1).reshape(-1)
            levels = nibbles[start % 2 :][: stop - start].astype(np.int8) - 8
        groups = scales[start // _GROUP : -(-stop // _GROUP)].astype(np.float32)
        with np.errstate(invalid="ignore"):
            values = levels * groups.repeat(_GROUP)[start % _GROUP :][: stop - start]
        return torch.from_numpy(values)

    return read
