"""Reads MXFP4 as gpt-oss stores its experts: blocks of 32 values, each with a power of two."""

from collections.abc import Mapping
from typing import Any

from weightship.checkpoints.quantised.packed import FP4, scale_by_group, unpack_codes
from weightship.tensors.lazy import Tensor
from weightship.tensors.views import window

SUFFIX = "_blocks"


def read_experts(name: str, tensors: dict[str, Tensor], _: Mapping[str, Any], dtype: str) -> Tensor:
    """Dequantises a layer's stacked MXFP4 experts into lazy floats of (experts, inputs, outputs).

    Two tensors of uint8 are removed from `tensors`. `{name}_blocks` is (experts, outputs, groups,
    16), with two FP4 codes in each byte. `{name}_scales` is (experts, outputs, groups), and holds
    exponents plus 127.
    """
    blocks, scales = tensors.pop(name + SUFFIX), tensors.pop(f"{name}_scales")
    count, outputs, groups, size = blocks.shape
    inputs = 2 * groups * size
    codes = unpack_codes(window(blocks, (count, outputs, groups * size)), inputs, FP4)
    # Unpacked, an expert has its inputs down the rows.
    strides = (inputs * outputs, 1, inputs)
    return window(scale_by_group(codes, scales, dtype), (count, inputs, outputs), strides=strides)
