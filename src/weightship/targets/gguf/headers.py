"""Encodes the header of a GGUF file from another file's entries, which need not be parsed."""

import struct
from collections.abc import Mapping

from weightship.checkpoints.formats.gguf_file import MAGIC, TensorInfo
from weightship.targets.gguf.ggml import ggml_shape, type_number

_VERSION, _UINT32 = 3, 4


def encode_header(
    entries: Mapping[str, bytes], tensors: Mapping[str, TensorInfo], alignment: int
) -> bytes:
    """Returns the bytes before a file's data. The offsets in `tensors` count from their end."""
    parts = [MAGIC + struct.pack("<IQQ", _VERSION, len(tensors), len(entries)), *entries.values()]
    for name, tensor in tensors.items():
        sizes = ggml_shape(tensor.shape)[::-1]
        layout = (len(sizes), *sizes, type_number(tensor.type), tensor.offset)
        parts.append(encode_string(name) + struct.pack(f"<I{len(sizes)}QIQ", *layout))
    header = b"".join(parts)
    return header + bytes(-len(header) % alignment)


def encode_number(key: str, number: int) -> bytes:
    """Encodes a metadata entry whose value is an unsigned integer of 32 bits."""
    return encode_string(key) + struct.pack("<II", _UINT32, number)


def encode_string(text: str) -> bytes:
    """Encodes a string as GGUF does: its length in 64 bits, then its UTF-8 bytes."""
    return struct.pack("<Q", len(text.encode())) + text.encode()
