"""MXFP4 as gpt-oss stores its experts: blocks of 32 values, each with a power of two."""

from collections.abc import Mapping
from typing import Any

from weightship.checkpoints.quantised.packed import FP4, grouped, unpacked
from weightship.tensors.lazy import Tensor
from weightship.tensors.views import window

MARK = "_blocks"


def experts(name: str, tensors: dict[str, Tensor], _: Mapping[str, Any], dtype: str) -> Tensor:
    blocks, scales = tensors.pop(name + MARK), tensors.pop(f"{name}_scales")
    count, outputs, groups, size = blocks.shape
    inputs = 2 * groups * size
    codes = unpacked(window(blocks, (count, outputs, groups * size)), inputs, FP4)
    # Unpacked, an expert has its inputs down the rows.
    strides = (inputs * outputs, 1, inputs)
    return window(grouped(codes, scales, dtype), (count, inputs, outputs), strides=strides)
