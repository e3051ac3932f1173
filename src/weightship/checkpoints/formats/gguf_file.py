"""Reads the header of a GGUF file. Such a file can be inspected, but is no input for a release.

The file is little-endian. It has a magic number, a version, the counts of tensors and of metadata
keys, the keys with their typed values, and each tensor's name, dimensions, type and offset. The
tensors' data follows at the next multiple of the alignment, and the offsets count from there. A
quantised type stores each row as blocks, with a fixed number of elements and bytes in each.

The `gguf` package's reader is not used: it maps a local file, trusts its counts, and is slow on a
vocabulary.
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
# The `struct` code of each scalar type, by GGUF's number for the type.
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
# The tensor types that the `gguf` package may lack, by number. Each has a byte for each element.
_NEWER_TYPES = {43: "F8_E4M3"}


@dataclass(frozen=True)
class Array:
    """Stands in for a list in the metadata, such as the vocabulary. Its items are not kept."""

    length: int


@dataclass(frozen=True)
class TensorInfo:
    """The header's entry for one tensor.

    Attributes:
        shape: In torch's order, with the length of a row last. The file has it in reverse.
        type: The name of the GGML type, such as Q4_K.
        offset: Where the data starts. In a `Header`, it counts from the start of the file.
    """

    shape: tuple[int, ...]
    type: str
    offset: int

    @property
    def width(self) -> int:
        """The number of elements in a row."""
        return self.shape[-1]

    @property
    def rows(self) -> int:
        """The number of rows, over all the axes but the last."""
        return math.prod(self.shape[:-1])

    @property
    def row_bytes(self) -> int:
        """The number of bytes that a row takes in the file."""
        block, size = block_sizes(self.type)
        return self.width // block * size

    @property
    def nbytes(self) -> int:
        """The number of bytes that the whole tensor takes in the file."""
        return self.rows * self.row_bytes


@dataclass(frozen=True)
class Header:
    """The parsed header of a GGUF file.

    Attributes:
        metadata: The value of each key, with an `Array` for each list.
        entries: The bytes of each key and its value as they are in the file, to copy or compare.
        alignment: The tensors' data starts at a multiple of this many bytes.
    """

    file: File
    metadata: Mapping[str, Any]
    entries: Mapping[str, bytes]
    tensors: Mapping[str, TensorInfo]
    alignment: int

    def read_rows(self, name: str, first: int, count: int) -> bytes:
        """Returns the raw bytes of up to `count` rows of the tensor `name`, from row `first` on."""
        tensor = self.tensors[name]
        size = min(count, tensor.rows - first) * tensor.row_bytes
        return self.file.read(tensor.offset + first * tensor.row_bytes, size)


def is_gguf(file: File) -> bool:
    """Tells whether a file starts with GGUF's magic number."""
    return file.read(0, len(MAGIC)) == MAGIC


def block_sizes(tensor_type: str) -> tuple[int, int]:
    """Returns the number of elements and the number of bytes in one block of a GGML type."""
    import gguf

    if tensor_type in _NEWER_TYPES.values():
        return 1, 1
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[tensor_type]]


def read_header(file: File) -> Header:
    """Parses the header of a GGUF file of version 2 or 3, and reads no tensor data.

    Raises InputError if the header is malformed, or if a tensor reaches past the end of the file.
    """
    require_extra("gguf", "gguf", "Reading a GGUF file")
    reader = _HeaderReader(file)
    if reader.take(len(MAGIC)) != MAGIC or reader.read_number("I") not in (2, 3):
        raise InputError(f"{file.label} is not a little-endian GGUF file of version 2 or 3.")
    tensor_count, key_count = reader.read_number("Q"), reader.read_number("Q")
    if max(tensor_count, key_count) > MAX_ENTRIES:
        raise reader.damage_error(f"it claims more than {MAX_ENTRIES:,} tensors or keys")
    metadata, entries = {}, {}
    for _ in range(key_count):
        start, key = reader.position, reader.read_text()
        metadata[key] = reader.read_value(reader.read_number("I"))
        entries[key] = file.read(start, reader.position - start)
    listed = {reader.read_text(): reader.read_tensor_info() for _ in range(tensor_count)}
    if (len(listed), len(metadata)) != (tensor_count, key_count):
        raise reader.damage_error("it has two tensors or keys of one name")
    alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 1:
        raise reader.damage_error(f"its alignment is {alignment!r}")
    data = reader.position + -reader.position % alignment
    tensors = {name: TensorInfo(t.shape, t.type, data + t.offset) for name, t in listed.items()}
    for name, tensor in tensors.items():
        if tensor.offset + tensor.nbytes > file.size:
            raise InputError(f"{file.label} is truncated: it ends before the end of {name!r}.")
    return Header(file, metadata, entries, tensors, alignment)


class _HeaderReader:
    """Reads the fields of a GGUF header in order, within the file and within the size limit."""

    def __init__(self, file: File) -> None:
        self._file, self._stream = file, file.stream()
        self.position = 0

    def damage_error(self, why: str) -> InputError:
        """Returns an InputError that says the file is not valid GGUF, with `why` as the reason."""
        return InputError(f"{self._file.label} is not a valid GGUF file: {why}.")

    def take(self, size: int) -> bytes:
        """Returns the header's next `size` bytes.

        Raises InputError if they reach past the end of the file, or past `MAX_HEADER_BYTES`.
        """
        self.position += size
        if self.position > self._file.size:
            raise self.damage_error("it ends inside its header")
        if self.position > MAX_HEADER_BYTES:
            raise self.damage_error(f"its header is over the limit of {MAX_HEADER_BYTES:,} bytes")
        return self._stream.read(size)

    def read_number(self, code: str) -> Any:
        """Reads one little-endian number, of the type that this `struct` code names."""
        return struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0]

    def read_text(self) -> str:
        """Reads a string: an 8-byte length, and that many bytes of UTF-8."""
        return self.take(self.read_number("Q")).decode(errors="replace")

    def read_value(self, kind: int) -> Any:
        """Reads the next metadata value, whose type has the number `kind` in GGUF.

        A list is skipped over, and comes back as an `Array` that holds only its length.
        """
        if kind == _STRING:
            return self.read_text()
        if kind != _ARRAY:
            return self.read_number(self._struct_code(kind))
        kind, length = self.read_number("I"), self.read_number("Q")
        if kind == _STRING:
            for _ in range(length):
                self.take(int.from_bytes(self.take(8), "little"))
        else:  # llama.cpp does not read nested arrays either.
            self.take(length * struct.calcsize(self._struct_code(kind)))
        return Array(length)

    def read_tensor_info(self) -> TensorInfo:
        """Reads the shape, type and offset that follow a tensor's name in the header.

        The offset counts from the start of the tensors' data, and not from the start of the file.
        """
        import gguf

        dimensions = self.read_number("I")
        if dimensions > _MAX_DIMENSIONS:
            raise self.damage_error(f"a tensor has {dimensions:,} dimensions")
        shape = tuple(reversed([self.read_number("Q") for _ in range(dimensions)])) or (1,)
        number = self.read_number("I")
        if number not in gguf.GGML_QUANT_SIZES and number not in _NEWER_TYPES:
            raise self.damage_error(f"the `gguf` package knows no tensor type {number}")
        name = _NEWER_TYPES.get(number) or gguf.GGMLQuantizationType(number).name
        tensor = TensorInfo(shape, name, self.read_number("Q"))
        if tensor.width % block_sizes(tensor.type)[0] or max(shape) >> 40:
            raise self.damage_error(f"a tensor of type {tensor.type} has the shape {list(shape)}")
        return tensor

    def _struct_code(self, kind: int) -> str:
        """Returns the `struct` code for GGUF's type number `kind`: "f" for 6, which is float32.

        Raises InputError unless the type is a number or a boolean.
        """
        if kind not in _SCALARS:
            raise self.damage_error(f"it holds a value of type {kind}")
        return _SCALARS[kind]
