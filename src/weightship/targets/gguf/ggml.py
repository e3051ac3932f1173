"""Turns rows of floats into ggml's quantised blocks and back, with ggml's own routines."""

import ctypes
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import numpy as np

from weightship.checkpoints.formats.gguf_file import TensorInfo, block_sizes
from weightship.targets.gguf.installation import LlamaCpp

_ToFloat = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int64)
_Q8_0_BLOCK = np.dtype([("scale", "<f2"), ("codes", "V32")])


class Ggml:
    """The libraries of one llama.cpp that quantise and dequantise. Any thread may call them."""

    def __init__(self, llama_cpp: LlamaCpp) -> None:
        """Loads the libraries with ctypes, and declares the signatures that are used."""
        self._base = ctypes.CDLL(str(llama_cpp.library("ggml-base")))
        self._base.ggml_get_type_traits.restype = ctypes.POINTER(_TypeTraits)
        arguments = (c_int, c_void_p, c_void_p, c_int64, c_int64, c_int64, c_void_p)
        self._base.ggml_quantize_chunk.argtypes = arguments
        self._to_float: dict[str, Any] = {}
        # The CPU backend widens float16 ten times as fast. A build may name it after a processor.
        if llama_cpp.library("ggml-cpu").exists():
            backend = ctypes.CDLL(str(llama_cpp.library("ggml-cpu")))
            backend.ggml_cpu_init()
            self._to_float["F16"] = _ToFloat(("ggml_cpu_fp16_to_fp32", backend))

    def dequantise(self, rows: np.ndarray, tensor: TensorInfo) -> np.ndarray:
        """Decodes `rows`, a contiguous matrix of the bytes of a `tensor`'s rows, to float32."""
        if tensor.type not in self._to_float:
            traits = self._base.ggml_get_type_traits(type_number(tensor.type)).contents
            self._to_float[tensor.type] = traits.to_float
        values = np.empty((len(rows), tensor.width), np.float32)
        self._to_float[tensor.type](rows.ctypes.data, values.ctypes.data, values.size)
        return values

    def quantise(self, values: np.ndarray, tensor_type: str) -> np.ndarray:
        """Quantises a matrix to the GGUF type `tensor_type`, and returns the bytes of each row.

        A row's bytes depend on no other row, so a tensor can be quantised a few rows at a time.
        """
        block, size = block_sizes(tensor_type)
        values = np.ascontiguousarray(values, np.float32)
        rows = np.empty((len(values), values.shape[1] // block * size), np.uint8)
        self._base.ggml_quantize_chunk(
            type_number(tensor_type), values.ctypes.data, rows.ctypes.data, 0, *values.shape, None
        )
        return rows


def quantise_q8_0(halves: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Returns the bytes that `Ggml.quantise` gives for Q8_0, in under a third of the time.

    ggml's routine for files takes one value at a time, and its vectorised one rounds otherwise.

    Args:
        halves: The bytes of finite rows in float16.
        values: The same rows in float32.
    """
    # Without their signs, floats sort as their bits do. NumPy is slow along an axis of 32, so each
    # step doubles the length of the run whose maximum an element holds.
    largest = halves.reshape(-1).view(np.uint16) & 0x7FFF
    for shift in (1, 2, 4, 8, 16):
        largest = np.maximum(largest[:-shift], largest[shift:])
    scales = largest[::32].view(np.float16).astype(np.float32) / 127
    inverses = np.divide(1, scales, out=np.zeros_like(scales), where=scales != 0)
    scaled = values.reshape(-1, 32) * inverses[:, None]
    # ggml rounds a half away from zero. The lowest bit moves one that way, and no other value past.
    scaled.view(np.uint32)[:] |= 1
    blocks = np.empty(len(scales), _Q8_0_BLOCK)
    blocks["scale"] = scales
    blocks["codes"] = np.rint(scaled, out=scaled).astype(np.int8).view("V32")[:, 0]
    return blocks.view(np.uint8).reshape(len(values), -1)


def type_number(tensor_type: str) -> int:
    """Returns ggml's number for a tensor type, such as Q4_K."""
    import gguf

    return int(gguf.GGMLQuantizationType[tensor_type])


def ggml_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the shape without its leading dimensions of one, which ggml does not count."""
    return ggml_shape(shape[1:]) if shape[0] == 1 and shape[1:] else shape


class _TypeTraits(ctypes.Structure):
    """The first fields of ggml's `ggml_type_traits`, as far as the routine that dequantises."""

    _fields_ = (
        ("type_name", c_char_p),
        ("blck_size", c_int64),
        ("blck_size_interleave", c_int64),
        ("type_size", c_size_t),
        ("is_quantized", c_bool),
        ("to_float", _ToFloat),
    )
