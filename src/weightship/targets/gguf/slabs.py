"""Works through a GGUF file a slab at a time. A slab is a few rows, which fit a core's cache."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

import numpy as np

from weightship.checkpoints.formats.gguf_file import Header
from weightship.progress import Progress
from weightship.resources import usable_cores
from weightship.storage.parallel import map_ahead

Result = TypeVar("Result")

_SLAB_ELEMENTS = 1 << 18
_SLABS_PER_CALL = 8  # Handing work to a thread takes about as long as comparing one slab.
_MAX_THREADS = 32
_KEPT_BYTES = 32 << 20


@dataclass(frozen=True)
class Slab:
    """The rows of the tensor `name` from `first` up to `last`, counted over all leading axes."""

    name: str
    first: int
    last: int

    def read(self, header: Header) -> np.ndarray:
        """Reads the slab from a file, as a matrix of the bytes of each row."""
        tensor = header.tensors[self.name]
        size = tensor.row_bytes
        rows = np.empty((self.last - self.first, size), np.uint8)
        header.file.read_into(tensor.offset + self.first * size, rows.reshape(-1).data)
        return rows


def slabs_of(header: Header, name: str) -> Iterator[Slab]:
    """Yields the slabs of one tensor of a file, in order."""
    tensor = header.tensors[name]
    rows, height = tensor.rows, max(_SLAB_ELEMENTS // tensor.width, 1)
    return (Slab(name, first, min(first + height, rows)) for first in range(0, rows, height))


def map_slabs(
    function: Callable[[Slab], Result], header: Header, names: Iterable[str], doing: str
) -> Iterator[tuple[Slab, Result]]:
    """Calls a function on the slabs of the named tensors, on a thread for each CPU.

    It yields each slab with its result, in order, and works only a little ahead, so that memory
    does not grow with a tensor. Progress through the file is logged as `doing`.
    """
    slabs = (slab for name in names for slab in slabs_of(header, name))
    progress = Progress(doing, sum(tensor.nbytes for tensor in header.tensors.values()))
    threads = min(usable_cores(), _MAX_THREADS)
    # glibc gives freed memory back to the kernel, beyond twice the largest block that it has freed.
    # Without this one, each slab would pay for fresh pages, which doubles the time of a tie.
    np.empty(_KEPT_BYTES // 2, np.uint8)

    def work(group: list[Slab]) -> list[tuple[Slab, Result]]:
        """Returns each slab of the group with its result."""
        results = [(slab, function(slab)) for slab in group]
        progress(sum((s.last - s.first) * header.tensors[s.name].row_bytes for s in group))
        return results

    groups = iter(lambda: list(islice(slabs, _SLABS_PER_CALL)), [])
    with ThreadPoolExecutor(threads) as pool:
        for results in map_ahead(pool, work, groups, 2 * threads):
            yield from results
