"""Searches a tensor's raw bytes for signs of damage: NaN, infinity and long runs of zeros.

Both searches run on every byte of a model, so they work at the speed of memory and need no torch.
"""

import numpy as np

# For each dtype, its size in bytes and the bits of positive infinity. Any larger bit pattern, sign
# aside, is a NaN.
_INFINITY_BITS = {
    "bfloat16": (2, 0x7F80),
    "float16": (2, 0x7C00),
    "float32": (4, 0x7F80_0000),
    "float64": (8, 0x7FF0 << 48),
}
NAN = "a NaN"
INFINITY = "an infinity"

# Zeros are looked for in blocks of this many 64-bit words.
_BLOCK_WORDS = 32
_BLOCK_BYTES = 8 * _BLOCK_WORDS


def find_non_finite(content: memoryview, dtype: str) -> str | None:
    """Returns NAN if the bytes hold a NaN, else INFINITY if they hold an infinity, else None.

    Only bfloat16, float16, float32 and float64 are searched; any other `dtype` gives None.
    """
    if dtype not in _INFINITY_BITS or not content.nbytes:
        return None
    size, infinity = _INFINITY_BITS[dtype]
    largest = _largest_magnitude(content, size)
    return NAN if largest > infinity else INFINITY if largest == infinity else None


def longest_zero_run(content: memoryview) -> tuple[int, int] | None:
    """Returns the length and the offset, in bytes, of the longest run of zeros in `content`.

    Only aligned blocks of 256 zero bytes count. Returns None if there is no such block.
    """
    count = content.nbytes // _BLOCK_BYTES
    blocks = np.frombuffer(content, np.uint64, count * _BLOCK_WORDS).reshape(count, _BLOCK_WORDS)
    if np.count_nonzero(blocks[:, 0]) == count:
        return None
    edges = np.flatnonzero(np.diff(~blocks.any(axis=1), prepend=False, append=False))
    if not len(edges):
        return None
    starts, lengths = edges[::2], edges[1::2] - edges[::2]
    return int(lengths.max()) * _BLOCK_BYTES, int(starts[lengths.argmax()]) * _BLOCK_BYTES


def _largest_magnitude(content: memoryview, size: int) -> int:
    """Returns the largest bit pattern, without its sign bit, among floats of `size` bytes.

    The floats are viewed as integers, so no masked copy is needed. The maximum of the signed view
    is the largest positive float, and that of the unsigned view is the negative float of the
    largest magnitude.
    """
    largest_positive = int(np.frombuffer(content, f"<i{size}").max())
    largest_negative = int(np.frombuffer(content, f"<u{size}").max()) - (1 << 8 * size - 1)
    return max(largest_positive, largest_negative)
