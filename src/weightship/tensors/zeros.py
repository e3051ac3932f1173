"""Finds long runs of zero bytes, at next to no cost where there are none."""

import numpy as np

_BLOCK_WORDS = 32
_BLOCK_BYTES = 8 * _BLOCK_WORDS


def longest_zeros(content: memoryview) -> tuple[int, int] | None:
    """The length and the offset of the longest run, counted in whole blocks."""
    count = content.nbytes // _BLOCK_BYTES
    blocks = np.frombuffer(content, np.uint64, count * _BLOCK_WORDS).reshape(count, _BLOCK_WORDS)
    if np.count_nonzero(blocks[:, 0]) == count:
        return None
    edges = np.flatnonzero(np.diff(~blocks.any(axis=1), prepend=False, append=False))
    if not len(edges):
        return None
    starts, lengths = edges[::2], edges[1::2] - edges[::2]
    return int(lengths.max()) * _BLOCK_BYTES, int(starts[lengths.argmax()]) * _BLOCK_BYTES
