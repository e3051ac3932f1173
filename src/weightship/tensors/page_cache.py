"""Keeps a model that is larger than memory from filling the page cache to no purpose.

The kernel then reuses the same few pages. Fresh ones can cost a virtual machine ten times as much
as the read itself, and other programs keep what they had cached.

`CachePolicy` decides what stays. The last reader of a page drops it: a writer or a forward pass
that runs alone drops its own pages, and passes that run behind the writer share a `Trail`.
"""

import threading
from collections.abc import Sequence
from dataclasses import dataclass

import psutil

from weightship.tensors.lazy import Stored

# Whole blocks, because the kernel keeps a large page that is dropped only in part.
_BLOCK_BYTES = 4 << 20
# Within a layer, a forward pass takes the tensors in an order of its own.
_STEPS_KEPT = 24


@dataclass(frozen=True)
class CachePolicy:
    """What one pass over a model leaves in the page cache.

    Attributes:
        keeps_input: Whether the weights that were read stay.
        keeps_output: Whether a written copy of them stays too.
    """

    keeps_input: bool
    keeps_output: bool

    @classmethod
    def for_model(cls, nbytes: int) -> "CachePolicy":
        """Keeps as many copies of a model of this size as fit into the memory that is free now."""
        available = psutil.virtual_memory().available
        return cls(keeps_input=nbytes < available, keeps_output=2 * nbytes < available)

    def after_read(self, stored: Stored, offset: int, content: memoryview) -> None:
        """Drops each block whose end was just read, unless the input stays. It is an `Observer`."""
        start = stored.offset + offset
        first, last = start // _BLOCK_BYTES, (start + content.nbytes) // _BLOCK_BYTES
        if last > first and not self.keeps_input:
            stored.file.uncache(first * _BLOCK_BYTES, last * _BLOCK_BYTES)


KEEP_ALL = CachePolicy(keeps_input=True, keeps_output=True)


class Trail:
    """Drops the tensors that several threads have all left behind, as they take the same steps.

    A step that none has taken stays: the head comes first in a file, and last in a forward pass.
    """

    def __init__(self, steps: Sequence[Sequence[Stored]]) -> None:
        self._steps, self._lock = steps, threading.Lock()
        self._taken: set[int] = set()
        self._furthest: dict[int, int] = {}

    def take(self, step: int) -> None:
        """Notes that this thread is at `step`, and drops what lies well behind the slowest one."""
        thread = threading.get_ident()
        with self._lock:
            self._furthest[thread] = max(step, self._furthest.get(thread, 0))
            edge = min(self._furthest.values()) - _STEPS_KEPT
            behind = {each for each in self._taken if each < edge}
            self._taken = (self._taken - behind) | {step}
        for stored in (stored for each in behind for stored in self._steps[each]):
            stored.file.uncache(stored.offset, stored.offset + stored.nbytes)
