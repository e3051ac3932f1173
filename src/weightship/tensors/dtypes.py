"""The element types that safetensors can hold, under torch's names for them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class DType:
    """What a file needs to know of an element type.

    Attributes:
        code: The type's name in a safetensors header.
        size: The bytes in one element.
    """

    code: str
    size: int


DTYPES = {
    "float64": DType("F64", 8),
    "float32": DType("F32", 4),
    "float16": DType("F16", 2),
    "bfloat16": DType("BF16", 2),
    "float8_e4m3fn": DType("F8_E4M3", 1),
    "float8_e5m2": DType("F8_E5M2", 1),
    "float8_e8m0fnu": DType("F8_E8M0", 1),
    "complex64": DType("C64", 8),
    "int64": DType("I64", 8),
    "int32": DType("I32", 4),
    "int16": DType("I16", 2),
    "int8": DType("I8", 1),
    "uint64": DType("U64", 8),
    "uint32": DType("U32", 4),
    "uint16": DType("U16", 2),
    "uint8": DType("U8", 1),
    "bool": DType("BOOL", 1),
}
BY_CODE = {dtype.code: name for name, dtype in DTYPES.items()}

# The types that hold weights as they are, with no scales beside them.
PLAIN_FLOATS = ("float64", "float32", "float16", "bfloat16")


def torch_dtype(name: str) -> "torch.dtype":
    """Returns torch's dtype for a name such as "bfloat16". Calling this imports torch."""
    import torch

    return getattr(torch, name)
