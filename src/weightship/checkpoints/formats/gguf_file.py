"""Reads the header of a GGUF file. Such a file can be inspected, but is no input for a release.

The `gguf` package's reader maps a local file, trusts its counts, and is slow on a vocabulary.
"""

import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from weightship.errors import InputError, require_extra
from weightship.storage.files import File

MAGIC = b"GGUF"
MAX_HEADER_BYTES = 256 << 20
MAX_ENTRIES = 1 << 16  # Of metadata, and of tensors.
_MAX_DIMENSIONS = 4
_DEFAULT_ALIGNMENT = 32
# By the number of the value's type, as `struct` spells them.
_SCALARS = {
    0: "B",
    1: "b",
    2: "H",
    3: "h",
    4: "I",
    5: "i",
    6: "f",
    7: "?",
    10: "Q",
    11: "q",
    12: "d",
}
_STRING, _ARRAY = 8, 9


@dataclass(frozen=True)
class Array:
    """Stands for a list in the metadata, such as the vocabulary."""

    length: int


@dataclass(frozen=True)
class TensorInfo:
    """`shape` is in torch's order, with the length of a row last. `type` is such as Q4_K."""

    shape: tuple[int, ...]
    type: str
    offset: int

    @property
    def width(self) -> int:
        return self.shape[-1]

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def row_bytes(self) -> int:
        block, size = block_sizes(self.type)
        return self.width // block * size

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes


@dataclass(frozen=True)
class Header:
    """`entries` has the bytes of each key of `metadata`, with its value."""

    file: File
    metadata: Mapping[str, Any]
    entries: Mapping[str, bytes]
    tensors: Mapping[str, TensorInfo]
    alignment: int

    def read_rows(self, name: str, first: int, count: int) -> bytes:
        """Fewer where the tensor ends."""
        tensor = self.tensors[name]
        size = min(count, tensor.rows - first) * tensor.row_bytes
        return self.file.read(tensor.offset + first * tensor.row_bytes, size)


def is_gguf(file: File) -> bool:
    return file.read(0, len(MAGIC)) == MAGIC


def block_sizes(tensor_type: str) -> tuple[int, int]:
    """The elements and the bytes in a block."""
    import gguf

    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[tensor_type]]


def read_header(file: File) -> Header:
    require_extra("gguf", "gguf", "Reading a GGUF file")
    reader = _Reader(file)
    if reader.take(len(MAGIC)) != MAGIC or reader.number("I") not in (2, 3):
        raise InputError(f"{file.label} is not a little-endian GGUF file of version 2 or 3.")
    tensor_count, key_count = reader.number("Q"), reader.number("Q")
    if max(tensor_count, key_count) > MAX_ENTRIES:
        raise reader.damaged(f"it claims more than {MAX_ENTRIES:,} tensors or keys")
    metadata, entries = {}, {}
    for _ in range(key_count):
        start, key = reader.position, reader.text()
        metadata[key] = reader.value(reader.number("I"))
        entries[key] = file.read(start, reader.position - start)
    listed = {reader.text(): reader.tensor() for _ in range(tensor_count)}
    if (len(listed), len(metadata)) != (tensor_count, key_count):
        raise reader.damaged("it has two tensors or keys of one name")
    alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 1:
        raise reader.damaged(f"its alignment is {alignment!r}")
    data = reader.position + -reader.position % alignment
    tensors = {name: TensorInfo(t.shape, t.type, data + t.offset) for name, t in listed.items()}
    for name, tensor in tensors.items():
        if tensor.offset + tensor.nbytes > file.size:
            raise InputError(f"{file.label} is truncated: it ends before the end of {name!r}.")
    return Header(file, metadata, entries, tensors, alignment)


class _Reader:
    def __init__(self, file: File) -> None:
        self._file, self._stream = file, file.stream()
        self.position = 0

    def damaged(self, why: str) -> InputError:
        return InputError(f"{self._file.label} is not a valid GGUF file: {why}.")

    def take(self, size: int) -> bytes:
        self.position += size
        if self.position > self._file.size:
            raise self.damaged("it ends inside its header")
        if self.position > MAX_HEADER_BYTES:
            raise self.damaged(f"its header is over the limit of {MAX_HEADER_BYTES:,} bytes")
        return self._stream.read(size)

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0]

    def text(self) -> str:
        return self.take(self.number("Q")).decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.text()
        if kind != _ARRAY:
            return self.number(self._scalar(kind))
        kind, length = self.number("I"), self.number("Q")
        if kind == _STRING:
            for _ in range(length):
                self.take(int.from_bytes(self.take(8), "little"))
        else:  # llama.cpp does not read nested arrays either.
            self.take(length * struct.calcsize(self._scalar(kind)))
        return Array(length)

    def tensor(self) -> TensorInfo:
        import gguf

        dimensions = self.number("I")
        if dimensions > _MAX_DIMENSIONS:
            raise self.damaged(f"a tensor has {dimensions:,} dimensions")
        shape = tuple(reversed([self.number("Q") for _ in range(dimensions)])) or (1,)
        number = self.number("I")
        if number not in gguf.GGML_QUANT_SIZES:
            raise self.damaged(f"the `gguf` package knows no tensor type {number}")
        tensor = TensorInfo(shape, gguf.GGMLQuantizationType(number).name, self.number("Q"))
        if tensor.width % block_sizes(tensor.type)[0] or max(shape) >> 40:
            raise self.damaged(f"a tensor of type {tensor.type} has the shape {list(shape)}")
        return tensor

    def _scalar(self, kind: int) -> str:
        if kind not in _SCALARS:
            raise self.damaged(f"it holds a value of type {kind}")
        return _SCALARS[kind]
