"""Keeps a model that is larger than memory from filling the page cache to no purpose.

The kernel then reuses the same few pages. Fresh ones can cost a virtual machine ten times as much
as the read itself, and other programs keep what they had cached.
"""

import threading
from collections.abc import Sequence

import psutil

from weightship.tensors.lazy import Stored

# Whole blocks, because the kernel keeps a large page that is dropped only in part.
_BLOCK_BYTES = 4 << 20
# Within a layer, a forward pass takes the tensors in an order of its own.
_STEPS_KEPT = 24


def can_be_cached(nbytes: int) -> bool:
    return nbytes < psutil.virtual_memory().available


def drop_behind(stored: Stored, offset: int, content: memoryview) -> None:
    """An observer that drops from the page cache each block whose end was just read."""
    start = stored.offset + offset
    first, last = start // _BLOCK_BYTES, (start + content.nbytes) // _BLOCK_BYTES
    if last > first:
        stored.file.uncache(first * _BLOCK_BYTES, last * _BLOCK_BYTES)


class Trail:
    """Drops what several threads have all left behind, on their way through the same steps.

    A step that none has taken stays: the head comes first in a file, and last in a forward pass.
    """

    def __init__(self, steps: Sequence[Sequence[Stored]]) -> None:
        self._steps, self._lock = steps, threading.Lock()
        self._taken: set[int] = set()
        self._furthest: dict[int, int] = {}

    def take(self, step: int) -> None:
        thread = threading.get_ident()
        with self._lock:
            self._furthest[thread] = max(step, self._furthest.get(thread, 0))
            edge = min(self._furthest.values()) - _STEPS_KEPT
            behind = {each for each in self._taken if each < edge}
            self._taken = (self._taken - behind) | {step}
        for stored in (stored for each in behind for stored in self._steps[each]):
            stored.file.uncache(stored.offset, stored.offset + stored.nbytes)
