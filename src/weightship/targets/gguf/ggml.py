"""ggml's own routines for turning rows of floats into blocks and back."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from weightship.checkpoints.formats.gguf_file import TensorInfo, block_sizes
from weightship.targets.gguf.installation import LlamaCpp

_SLAB_ELEMENTS = 1 << 18
_MAX_THREADS = 32


class _Traits(ctypes.Structure):
    _fields_ = (
        ("type_name", ctypes.c_char_p),
        ("blck_size", ctypes.c_int64),
        ("blck_size_interleave", ctypes.c_int64),
        ("type_size", ctypes.c_size_t),
        ("is_quantized", ctypes.c_bool),
        ("to_float", ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_int64)),
    )


class Ggml:
    def __init__(self, llama_cpp: LlamaCpp) -> None:
        self._library = ctypes.CDLL(str(llama_cpp.library("ggml-base")))
        self._library.ggml_get_type_traits.restype = ctypes.POINTER(_Traits)
        pointer, count = ctypes.c_void_p, ctypes.c_int64
        arguments = (ctypes.c_int, pointer, pointer, count, count, count, pointer)
        self._library.ggml_quantize_chunk.argtypes = arguments

    def dequantise(self, content: bytes, tensor: TensorInfo) -> np.ndarray:
        """Some rows of the tensor, in float32."""
        values = np.empty((len(content) // tensor.row_bytes, tensor.width), np.float32)
        traits = self._library.ggml_get_type_traits(type_number(tensor.type)).contents
        traits.to_float(content, values.ctypes.data, values.size)
        return values

    def quantise(self, values: np.ndarray, tensor_type: str) -> bytes:
        """A row's bytes depend on no other row."""
        block, size = block_sizes(tensor_type)
        values = np.ascontiguousarray(values, np.float32)
        blocks = np.empty(values.size // block * size, np.uint8)
        self._library.ggml_quantize_chunk(
            type_number(tensor_type), values.ctypes.data, blocks.ctypes.data, 0, *values.shape, None
        )
        return blocks.tobytes()


def type_number(tensor_type: str) -> int:
    import gguf

    return int(gguf.GGMLQuantizationType[tensor_type])


def slabs(tensor: TensorInfo) -> range:
    """The first row of each part that is worked on at once. The step is their height."""
    return range(0, tensor.rows, max(_SLAB_ELEMENTS // tensor.width, 1))


def workers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS))
