"""Reads and writes the header of a safetensors file.

The file starts with the header's length, in 8 little-endian bytes. The header is a JSON object that
gives each tensor's `dtype`, `shape` and `data_offsets`, counted from the header's end. The tensors'
bytes follow, with no gaps.

The safetensors library is not used: its reader maps the file, which counts as resident memory, and
its writer wants every tensor in memory at once.
"""

import json
import struct
from collections.abc import Mapping
from typing import Any

from weightship.errors import InputError
from weightship.storage.files import File, refuse_lfs_pointer
from weightship.storage.text import parse_json
from weightship.tensors.dtypes import BY_CODE, DTYPES
from weightship.tensors.lazy import Stored, Tensor

MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
MAX_RANK = 16
_METADATA = "__metadata__"


def is_shape(value: object) -> bool:
    """Tells whether a value is a tuple of at most `MAX_RANK` integers, each from 0 to below 2**48.

    The readers use this to check strides and offsets as well as shapes.
    """
    return (
        isinstance(value, tuple)
        and len(value) <= MAX_RANK
        and all(type(size) is int and 0 <= size < 2**48 for size in value)
    )


def is_safetensors(file: File) -> bool:
    """Tells whether a file starts as safetensors does, with a JSON object after 8 bytes."""
    return file.read(8, 1) == b"{"


def read_header(file: File) -> tuple[dict[str, Stored], Any]:
    """Returns a safetensors file's lazy tensors in file order, and its `__metadata__` or None.

    Raises InputError unless the header is sound and its tensors fill the rest of the file exactly.
    """
    refuse_lfs_pointer(file)
    if not is_safetensors(file):
        raise InputError(f"{file.label} ({file.size:,} bytes) has no safetensors header.")
    (length,) = struct.unpack("<Q", file.read(0, 8))
    if length > MAX_HEADER_BYTES:
        raise InputError(
            f"{file.label} claims a header of {length:,} bytes; the limit is {MAX_HEADER_BYTES:,}."
        )
    if 8 + length > file.size:
        raise _wrong_size_error(file, 8 + length)
    header = parse_json(file.read(8, length), f"The header of {file.label}")
    metadata = header.pop(_METADATA, None)
    tensors = [
        (name, _parse_entry(file, 8 + length, name, entry)) for name, entry in header.items()
    ]
    tensors.sort(key=lambda item: (item[1].offset, item[1].nbytes))
    end = 8 + length
    for name, tensor in tensors:
        if tensor.offset != end:
            raise InputError(f"{file.label} is damaged: {name} overlaps a tensor or leaves a gap.")
        end += tensor.nbytes
    if end != file.size:
        raise _wrong_size_error(file, end)
    return dict(tensors), metadata


def encode_header(tensors: Mapping[str, Tensor], framework: str = "pt") -> bytes:
    """Returns the bytes that start a safetensors file whose tensors follow in this order.

    The header has the metadata `{"format": framework}`. It is padded with spaces, so that the data
    starts at a multiple of 8 bytes.
    """
    header: dict[str, object] = {_METADATA: {"format": framework}}
    offset = 0
    for name, tensor in tensors.items():
        header[name] = {
            "dtype": DTYPES[tensor.dtype].code,
            "shape": tensor.shape,
            "data_offsets": [offset, offset + tensor.nbytes],
        }
        offset += tensor.nbytes
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    return struct.pack("<Q", len(encoded)) + encoded


def _parse_entry(file: File, data_start: int, name: str, entry: Any) -> Stored:
    """Returns the stored tensor that one header entry describes, or raises InputError.

    `data_start` is the position in the file from which the entry's offsets count.
    """
    match entry:
        case {
            "dtype": str(code),
            "shape": list(shape),
            "data_offsets": [int(start), int(stop)],
        } if name.isprintable() and is_shape(tuple(shape)):
            if code not in BY_CODE:
                raise InputError(f"{file.label}: {name} has the unsupported dtype {code!r}.")
            tensor = Stored(tuple(shape), BY_CODE[code], file, data_start + start)
            if tensor.nbytes == stop - start:
                return tensor
    raise InputError(f"{file.label} is damaged: the header entry of {name!r} makes no sense.")


def _wrong_size_error(file: File, expected: int) -> InputError:
    """Returns the error for a file whose size is not the `expected` bytes that its header needs."""
    problem = "is truncated" if file.size < expected else "has surplus bytes"
    return InputError(
        f"{file.label} {problem}: it has {file.size:,} bytes, and its header needs {expected:,}.\n"
        "Copy it again, or wait until its writer has finished."
    )
