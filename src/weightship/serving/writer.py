"""Writes a file on several threads, and reads each piece back as soon as it is written."""

import hashlib
import os
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from blake3 import blake3

from weightship.cores import has_one_core
from weightship.errors import InputError
from weightship.storage.files import LocalFile

_BATCH_BYTES = 2 << 20
_BATCHES_IN_FLIGHT = 6
# A larger burst of writes holds up the reads of a source that is on the same disk.
_SYNC_BYTES = 16 << 20

# Pieces of the file, each with the hasher of the tensor that it belongs to.
_Batch = list[tuple[memoryview, blake3 | None]]


@dataclass(frozen=True)
class Sent:
    """The bytes that a writer was given. `came_back`: it found those, and no more, in the file."""

    size: int
    sha256: str
    came_back: bool


class Writer:
    """Hashes, writes and syncs on a thread each, while the caller computes, if there are cores."""

    def __init__(self, file: BinaryIO, *, keep_cached: bool) -> None:
        self._file, self._keep_cached = file, keep_cached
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

    def write(self, content: memoryview, hasher: blake3 | None = None) -> None:
        self._batch.append((content, hasher))
        self._size += content.nbytes
        if not self._in_flight and has_one_core():
            # Threads would only take turns, and each would find the piece gone from the cache.
            batch = self._take_batch()
            self._hash(batch)
            self._write_and_compare(batch)
        elif self._size - self._sent >= _BATCH_BYTES:
            self._send(_BATCHES_IN_FLIGHT)
        if self._size - self._synced >= _SYNC_BYTES and self._sync.done():
            self._sync.result()
            self._synced = self._size
            self._sync = self._syncing.submit(self._sync_and_forget)

    def finish(self) -> Sent:
        self._send(0)
        self._sync.result()
        os.fsync(self._file.fileno())
        came_back = not self._has_differed and os.fstat(self._file.fileno()).st_size == self._size
        return Sent(self._size, self._digest.hexdigest(), came_back)

    def _sync_and_forget(self) -> None:
        compared = self._compared
        os.fsync(self._file.fileno())
        # The next batches reuse these pages, which costs far less than fresh ones.
        if not self._keep_cached:
            self._written.uncache(0, compared)

    def _take_batch(self) -> _Batch:
        batch, self._batch, self._sent = self._batch, [], self._size
        return batch

    def _send(self, in_flight: int) -> None:
        batch = self._take_batch()
        hashed = self._hashing.submit(self._hash, batch)
        written = self._writing.submit(self._write_and_compare, batch)
        self._in_flight.append((hashed, written))
        while len(self._in_flight) > in_flight:
            for job in self._in_flight.popleft():
                job.result()

    def _hash(self, batch: _Batch) -> None:
        for content, hasher in batch:
            if hasher is not None:
                hasher.update(content)
            self._digest.update(content)

    def _write_and_compare(self, batch: _Batch) -> None:
        self._write(batch)
        # Comparing the bytes proves as much as hashing them again, at a fraction of the cost.
        for content, _ in batch:
            self._has_differed |= not self._is_in_file(content, self._compared)
            self._compared += content.nbytes

    def _is_in_file(self, content: memoryview, offset: int) -> bool:
        if len(self._found) < content.nbytes:
            self._found = bytearray(content.nbytes)
        try:
            self._written.read_into(offset, memoryview(self._found)[: content.nbytes])
        except InputError:
            return False  # Too short or unreadable: verify-hashes reads it again, and says which.
        return self._found.startswith(content)  # Far quicker than == between memoryviews.

    def _write(self, batch: _Batch) -> None:
        self._file.writelines(content for content, _ in batch)
        self._file.flush()
