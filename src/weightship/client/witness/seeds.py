"""Seeded noise and sample indices that are the same on every machine and under every torch.

A witness stores neither its noise nor all of its indices, so these functions are part of its
format.
"""

import hashlib
import math
from collections.abc import Sequence

import torch


def noise(seed: str, shape: Sequence[int]) -> torch.Tensor:
    """Returns a float32 tensor of seeded noise, uniform between -2 and 2.

    The values are multiples of 1/64, which bfloat16 and float16 also hold exactly.
    """
    content = bytearray(hashlib.shake_128(seed.encode()).digest(math.prod(shape)))
    return torch.frombuffer(content, dtype=torch.int8).view(*shape).to(torch.float32) / 64


def sample_indices(seed: str, size: int, count: int) -> list[int]:
    """Splits `range(size)` into `count` near-equal stretches, and returns a seeded index from each.

    If `size` is at most `count`, it returns all indices.
    """
    if size <= count:
        return list(range(size))
    draws = hashlib.shake_128(seed.encode()).digest(4 * count)
    starts = [size * n // count for n in range(count + 1)]
    return [
        starts[n] + int.from_bytes(draws[4 * n : 4 * n + 4], "little") % (starts[n + 1] - starts[n])
        for n in range(count)
    ]
