"""Keeps a model that is larger than memory from filling the page cache to no purpose.

If pages are dropped once they are read, the kernel reuses the same few. Fresh pages can cost a
virtual machine ten times as much as the read itself, and other programs keep what they had cached.

`CachePolicy` decides what stays. The last reader of a page drops it: a writer or a forward pass
that runs alone drops its own pages, and passes that run behind the writer share a
`TrailingEvictor`.
"""

import threading
from collections.abc import Sequence
from dataclasses import dataclass

from weightship.resources import available_memory
from weightship.tensors.lazy import Stored

# Pages are dropped in whole blocks, because the kernel keeps a large page if only a part is named.
_BLOCK_BYTES = 4 << 20
# So many steps behind the slowest thread stay cached, because a forward pass takes the tensors of
# a layer in an order of its own.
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
        """Chooses what stays in the page cache for a model of `nbytes`, by the memory now free.

        The weights that are read stay if the model fits once. The written copy stays too if it fits
        twice.
        """
        available = available_memory()
        return cls(keeps_input=nbytes < available, keeps_output=2 * nbytes < available)

    def after_read(self, stored: Stored, offset: int, content: memoryview) -> None:
        """Drops the bytes that were just read from the page cache, unless `keeps_input` is set.

        `content` was read at byte `offset` of the tensor `stored`. Whole 4 MiB blocks of the file
        are dropped, each once its end has been read. Pass this method as `on_read` to a tensor's
        reader.
        """
        start = stored.offset + offset
        first, last = start // _BLOCK_BYTES, (start + content.nbytes) // _BLOCK_BYTES
        if last > first and not self.keeps_input:
            stored.file.uncache(first * _BLOCK_BYTES, last * _BLOCK_BYTES)


KEEP_ALL = CachePolicy(keeps_input=True, keeps_output=True)


class TrailingEvictor:
    """Drops tensors from the page cache once all the threads that read them have moved on.

    The threads go through the same numbered steps, and `steps` lists the stored tensors of each. A
    step that no thread has reached is never dropped, because the head comes first in a file, and
    last in a forward pass.
    """

    def __init__(self, steps: Sequence[Sequence[Stored]]) -> None:
        self._steps, self._lock = steps, threading.Lock()
        self._taken: set[int] = set()
        self._furthest: dict[int, int] = {}

    def advance_to(self, step: int) -> None:
        """Records the calling thread's progress, and drops old tensors from the page cache.

        `step` is an index into the groups of tensors that all the threads read in order. A visited
        group is dropped once the slowest thread is more than `_STEPS_KEPT` steps beyond it.
        """
        thread = threading.get_ident()
        with self._lock:
            self._furthest[thread] = max(step, self._furthest.get(thread, 0))
            edge = min(self._furthest.values()) - _STEPS_KEPT
            behind = {each for each in self._taken if each < edge}
            self._taken = (self._taken - behind) | {step}
        for stored in (stored for each in behind for stored in self._steps[each]):
            stored.file.uncache(stored.offset, stored.offset + stored.nbytes)
