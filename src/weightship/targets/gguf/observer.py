"""Watches the matrix products that llama.cpp computes, for overflows and for progress.

It also shows a `Steering` each layer's choice of experts.

Ollama and GPUs round the input of an F16 matrix to float16. A build for the CPU may keep it in
float32, and then gives a finite product where they do not. So the input is looked at too.
"""

import ctypes
import re
from ctypes import c_bool, c_int32, c_int64, c_size_t, c_void_p
from typing import Any

import numpy as np

from weightship.errors import CheckFailed
from weightship.progress import Progress
from weightship.targets.gguf.expert_choices import Steering

_Callback = ctypes.CFUNCTYPE(c_bool, c_void_p, c_bool, c_void_p)
# The operations that take float16. Each gives a tensor of float32.
_MATRIX_PRODUCTS = (b"MUL_MAT", b"MUL_MAT_ID")
_PRODUCTS = (*_MATRIX_PRODUCTS, b"FLASH_ATTN_EXT")
_F32, _F16 = 0, 1
_CHOSEN_EXPERTS = re.compile(rb"ffn_moe_topk-\d+")
_LARGEST = float(np.finfo(np.float16).max)


class Overflow(CheckFailed):
    """A value left the range of float16 while llama.cpp ran a file."""

    @property
    def product(self) -> str:
        """Where that was, as in "the product with blk.1.ffn_down.weight"."""
        return str(self)


class _GgmlTensor(ctypes.Structure):
    """The first fields of `ggml_tensor`, as far as its inputs, which no function gives."""

    _fields_ = (
        ("type", c_int32),
        ("buffer", c_void_p),
        ("ne", c_int64 * 4),
        ("nb", c_size_t * 4),
        ("op", c_int32),
        ("op_params", c_int32 * 16),
        ("flags", c_int32),
        ("src", c_void_p * 2),
    )


class Observer:
    """Ends llama.cpp's pass at the first overflow.

    With `as_served`, that is a product which is not finite, or whose input a server would round to
    infinity. Without, it is only a product that this build has spoilt by such rounding.

    Attributes:
        callback: The C function to give llama.cpp as `cb_eval`.
        overflow: The overflow, once there has been one.
        progress: Is told the size of each matrix of weights that has been used.
        steering: May replace the experts that each layer has chosen.
    """

    def __init__(self, library: Any, *, as_served: bool) -> None:
        self._library, self._as_served = library, as_served
        self.callback = _Callback(self._observe)
        self.overflow: Overflow | None = None
        self.progress: Progress | None = None
        self.steering: Steering | None = None
        self._last_weights = "the embedding"  # Many products have no name of their own.

    def _observe(self, tensor: int, is_asking: bool, _: object) -> bool:
        """Tells whether a tensor is wanted, if `is_asking`, and else whether to go on after it."""
        operation, fields = self._library.ggml_op_desc(tensor), _GgmlTensor.from_address(tensor)
        if self.steering and _CHOSEN_EXPERTS.fullmatch(self._library.ggml_get_name(tensor)):
            if not is_asking:
                self.steering.replace(self._values(tensor, "i4")[0, 0])
            return True
        if is_asking:
            return operation in _PRODUCTS and all(fields.ne)
        matrix, given = fields.src
        is_finite = np.isfinite(self._largest(tensor))
        is_too_large = (
            (self._as_served or not is_finite)
            and operation in _MATRIX_PRODUCTS
            and [_GgmlTensor.from_address(each).type for each in (matrix, given)] == [_F16, _F32]
            and _LARGEST < self._largest(given) < np.inf
        )
        name = self._library.ggml_get_name(matrix).decode(errors="replace")
        if is_of_weights := name.endswith(".weight"):
            self._last_weights = name
            if self.progress:
                self.progress(self._library.ggml_nbytes(matrix))
        if not self.overflow and (is_too_large or (self._as_served and not is_finite)):
            where = "with" if is_of_weights else "after"
            self.overflow = Overflow(f"the product {where} {self._last_weights}")
        return self.overflow is None

    def _largest(self, tensor: int) -> float:
        """Returns the largest magnitude in a float32 tensor, or NaN if it holds one."""
        values = self._values(tensor, "f4")
        return float(np.maximum(values.max(), -values.min()))

    def _values(self, tensor: int, dtype: str) -> np.ndarray:
        """Returns an array of four axes over a tensor's own memory."""
        fields, size = _GgmlTensor.from_address(tensor), self._library.ggml_nbytes(tensor)
        content = (ctypes.c_char * size).from_address(self._library.ggml_get_data(tensor))
        return np.ndarray(fields.ne[::-1], dtype, content, strides=fields.nb[::-1])
