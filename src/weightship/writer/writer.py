"""Writes a file on several threads, and reads each piece back as soon as it is written."""

import hashlib
import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from weightship.errors import InputError
from weightship.storage.files import LocalFile
from weightship.storage.write_back import write_back

_BATCH_BYTES = 2 << 20
_BATCHES_IN_FLIGHT = 6
# Writes end on multiples of this, so that the kernel can cache them in large pages.
_BLOCK_BYTES = 256 << 10
_PIECES_PER_WRITE = 1024  # IOV_MAX, on Linux and macOS.
# A larger burst of writes holds up the reads of a source that is on the same disk.
_SYNC_BYTES = 4 << 20

_Batch = list[memoryview]


@dataclass(frozen=True)
class Sent:
    """The bytes that a writer was given. `came_back`: it found those, and no more, in the file."""

    size: int
    sha256: str
    came_back: bool


class Writer:
    """Hashes, writes and syncs on a thread each, while the caller computes."""

    def __init__(
        self,
        file: BinaryIO,
        *,
        keep_cached: bool,
        on_growth: Callable[[int], None] = lambda size: None,
    ) -> None:
        self._file, self._keep_cached, self._on_growth = file, keep_cached, on_growth
        self._written = LocalFile(Path(file.name))
        self._digest = hashlib.sha256()
        self._size = self._sent = self._compared = self._synced = 0
        self._found, self._has_differed = bytearray(), False
        self._batch: _Batch = []
        self._hashing, self._writing, self._syncing = (ThreadPoolExecutor(1) for _ in range(3))
        self._in_flight: deque[tuple[Future[None], Future[None]]] = deque()
        self._sync = self._syncing.submit(lambda: None)

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, *_: object) -> None:
        for thread in (self._hashing, self._writing, self._syncing):
            thread.shutdown(cancel_futures=True)

    def write(self, content: memoryview) -> None:
        self._batch.append(content.cast("B"))
        self._size += content.nbytes
        whole_blocks = self._size - self._size % _BLOCK_BYTES - self._sent
        if whole_blocks >= _BATCH_BYTES:
            self._send(whole_blocks, _BATCHES_IN_FLIGHT)
        if self._size - self._synced >= _SYNC_BYTES and self._sync.done():
            self._sync.result()
            self._synced = self._size
            self._sync = self._syncing.submit(self._sync_and_forget)

    def finish(self) -> Sent:
        self._send(self._size - self._sent, 0)
        self._sync.result()
        os.fsync(self._file.fileno())
        came_back = not self._has_differed and os.fstat(self._file.fileno()).st_size == self._size
        return Sent(self._size, self._digest.hexdigest(), came_back)

    def _sync_and_forget(self) -> None:
        compared = self._compared
        write_back(self._file.fileno())
        # The next batches reuse these pages, which costs far less than fresh ones.
        if not self._keep_cached:
            self._written.uncache(0, compared)

    def _send(self, size: int, in_flight: int) -> None:
        batch, self._batch = _split(self._batch, size)
        self._sent += size
        hashed = self._hashing.submit(self._hash, batch)
        written = self._writing.submit(self._write_and_compare, batch)
        self._in_flight.append((hashed, written))
        while len(self._in_flight) > in_flight:
            for job in self._in_flight.popleft():
                job.result()

    def _hash(self, batch: _Batch) -> None:
        for content in batch:
            self._digest.update(content)

    def _write_and_compare(self, batch: _Batch) -> None:
        self._write(batch)
        # Comparing the bytes proves as much as hashing them again, at a fraction of the cost.
        for content in batch:
            self._has_differed |= not self._is_in_file(content, self._compared)
            self._compared += content.nbytes
        if not self._has_differed:
            self._on_growth(self._compared)

    def _is_in_file(self, content: memoryview, offset: int) -> bool:
        if len(self._found) < content.nbytes:
            self._found = bytearray(content.nbytes)
        try:
            self._written.read_into(offset, memoryview(self._found)[: content.nbytes])
        except InputError:
            return False  # Too short or unreadable: verify-hashes reads it again, and says which.
        return self._found.startswith(content)  # Far quicker than == between memoryviews.

    def _write(self, batch: _Batch) -> None:
        while batch:
            _, batch = _split(batch, os.writev(self._file.fileno(), batch[:_PIECES_PER_WRITE]))


def _split(pieces: _Batch, size: int) -> tuple[_Batch, _Batch]:
    """The first `size` bytes, and the rest."""
    for index, piece in enumerate(pieces):
        if size < piece.nbytes:
            return [*pieces[:index], piece[:size]], [piece[size:], *pieces[index + 1 :]]
        size -= piece.nbytes
    return pieces, []
