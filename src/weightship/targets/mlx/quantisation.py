"""Converts rows of weights to MLX's affine quantisation, and back.

Each group of weights in a row has a scale and a bias, and a weight is `code * scale + bias`. The
codes of a row are one little-endian stream of bits, stored as 32-bit words.

Quantising is MLX's own. Dequantising is done in NumPy, which takes a fifth of the time on a CPU,
and gives the checks a reading of the format that does not come from MLX.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from weightship.targets.mlx.loading import to_mlx, to_numpy
from weightship.tensors.arrays import convert_dtype

# The parameters of a quantised module, in the order in which they are passed around.
PARTS = ("weight", "scales", "biases")


@dataclass(frozen=True)
class Packing:
    """How a module's weight is quantised: how many weights share a scale, and each code's bits."""

    group_size: int
    bits: int


def packing_of(module: Any) -> Packing | None:
    """Returns how an MLX module is quantised, or None if it has no affine quantisation."""
    return Packing(module.group_size, module.bits) if set(PARTS) <= module.keys() else None


def packings_of(model: Any) -> dict[str, Packing]:
    """Returns how each quantised weight of an MLX model is packed, by the weight's name."""
    found = {f"{name}.weight": packing_of(module) for name, module in model.named_modules()}
    return {name: packing for name, packing in found.items() if packing}


def part_names(weight: str) -> list[str]:
    """Returns the names of the codes, scales and biases of the quantised weight called `weight`."""
    return [f"{weight.removesuffix('.weight')}.{part}" for part in PARTS]


def quantise(rows: np.ndarray, dtype: str, packing: Packing) -> list[np.ndarray]:
    """Returns the codes, scales and biases that MLX makes of `rows`, whose elements are `dtype`."""
    parts = mx.quantize(to_mlx(rows, dtype), packing.group_size, packing.bits)
    return [to_numpy(part) for part in parts]


def dequantise(parts: Sequence[np.ndarray], dtype: str, packing: Packing) -> np.ndarray:
    """Returns the float32 rows that codes, and scales and biases of `dtype`, stand for."""
    words, scales, biases = parts
    groups = _unpack(words, packing.bits).reshape(-1, packing.group_size).astype(np.float32)
    groups *= to_float32(scales, dtype).reshape(-1, 1)
    groups += to_float32(biases, dtype).reshape(-1, 1)
    return groups.reshape(len(words), -1)


def to_float32(values: np.ndarray, dtype: str) -> np.ndarray:
    """Converts an array that holds elements of the float type `dtype` to float32, without torch."""
    if dtype == "bfloat16":
        return convert_dtype(values, dtype, "float32")
    return values.astype(np.float32, copy=False)


def _unpack(words: np.ndarray, bits: int) -> np.ndarray:
    """Returns the codes of `bits` bits in `words` as a flat array, with one code in each byte."""
    stream = words.reshape(-1).view(np.uint8)
    if bits == 8:
        return stream
    # A pack is the fewest codes that fill whole bytes. It is read as an integer with a byte for
    # each code, which overlaps the next pack, and each code is then shifted into its own byte.
    size, codes = math.lcm(bits, 8) // 8, math.lcm(bits, 8) // bits
    padded = np.concatenate([stream, np.zeros(codes, np.uint8)])
    packs = np.ndarray(len(stream) // size, f"<u{codes}", padded, strides=(size,)).copy()
    mask = (1 << bits) - 1
    spread = packs & mask
    for index in range(1, codes):
        packs <<= 8 - bits
        spread |= packs & (mask << 8 * index)
    return spread.view(np.uint8)
