"""Finds NaN and infinity in raw bytes, at the speed of memory and without torch."""

import numpy as np

# The bits of positive infinity. Any pattern above that, sign aside, is a NaN.
_INFINITY = {
    "bfloat16": (2, 0x7F80),
    "float16": (2, 0x7C00),
    "float32": (4, 0x7F80_0000),
    "float64": (8, 0x7FF0 << 48),
}
NAN = "a NaN"
INFINITY = "an infinity"


def fault_in(content: memoryview, dtype: str) -> str | None:
    """NAN, INFINITY or None. A NaN is reported first."""
    if dtype not in _INFINITY or not content.nbytes:
        return None
    size, infinity = _INFINITY[dtype]
    largest = _largest_magnitude(content, size)
    return NAN if largest > infinity else INFINITY if largest == infinity else None


def _largest_magnitude(content: memoryview, size: int) -> int:
    largest_positive = int(np.frombuffer(content, f"<i{size}").max())
    largest_negative = int(np.frombuffer(content, f"<u{size}").max()) - (1 << 8 * size - 1)
    return max(largest_positive, largest_negative)
