"""Writes a file on several threads, and lets another read it while it grows."""

import hashlib
import os
import threading
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

from blake3 import blake3

from weightship.errors import Error
from weightship.release.manifest import FileRecord
from weightship.storage.files import File, LocalFile

_BATCH_BYTES = 2 << 20
_BATCHES_IN_FLIGHT = 6
_SYNC_BYTES = 64 << 20

# Pieces of the file, each with the hasher of the tensor that it belongs to.
_Batch = list[tuple[memoryview, blake3 | None]]


class GrowingFile(File):
    """A file with the size that it will have. A read waits until its bytes are there.

    Attributes:
        position: Where the last read ended.
    """

    def __init__(self, path: Path, size: int) -> None:
        self.file = LocalFile(path)
        self.label, self.size = self.file.label, size
        self.position, self._length, self._has_ended = 0, 0, False
        self._change = threading.Condition()

    def grown_to(self, length: int) -> None:
        with self._change:
            self._length = length
            self._change.notify()

    def end(self) -> None:
        """Every further read raises."""
        with self._change:
            self._has_ended = True
            self._change.notify()

    def read_into(self, offset: int, buffer: memoryview) -> None:
        with self._change:
            self._change.wait_for(lambda: self._has_ended or self._length >= offset + buffer.nbytes)
            if self._has_ended:
                raise Error(f"The writing of {self.label} has stopped.")
        self.file.read_into(offset, buffer)
        self.position = offset + buffer.nbytes

    def check_unchanged(self) -> None:
        """It is meant to change."""


class Writer:
    """Hashes, writes and syncs on a thread each, while the caller computes."""

    def __init__(self, file: BinaryIO, growing: GrowingFile, *, keep_cached: bool) -> None:
        self._file, self._growing, self._keep_cached = file, growing, keep_cached
        self._digest = hashlib.sha256()
        self._size = self._sent = self._synced = 0
        self._batch: _Batch = []
        self._hashing, self._writing, self._syncing = (ThreadPoolExecutor(1) for _ in range(3))
        self._in_flight: deque[tuple[Future[None], Future[None]]] = deque()
        self._sync = self._syncing.submit(lambda: None)

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, *_: object) -> None:
        self._growing.end()
        for thread in (self._hashing, self._writing, self._syncing):
            thread.shutdown(cancel_futures=True)

    def write(self, content: memoryview, hasher: blake3 | None = None) -> None:
        self._batch.append((content, hasher))
        self._size += content.nbytes
        if self._size - self._sent >= _BATCH_BYTES:
            self._send(_BATCHES_IN_FLIGHT)
        if self._size - self._synced >= _SYNC_BYTES and self._sync.done():
            self._sync.result()
            self._synced = self._size
            self._sync = self._syncing.submit(self._sync_and_forget)

    def finish(self) -> FileRecord:
        self._send(0)
        self._sync.result()
        os.fsync(self._file.fileno())
        return FileRecord(size=self._size, sha256=self._digest.hexdigest())

    def _sync_and_forget(self) -> None:
        read_back = self._growing.position
        os.fsync(self._file.fileno())
        # The next batches reuse these pages, which costs far less than fresh ones.
        if not self._keep_cached:
            self._growing.file.uncache(0, read_back)

    def _send(self, in_flight: int) -> None:
        hashed = self._hashing.submit(self._hash, self._batch)
        written = self._writing.submit(self._write, self._batch)
        self._in_flight.append((hashed, written))
        self._batch, self._sent = [], self._size
        while len(self._in_flight) > in_flight:
            for job in self._in_flight.popleft():
                job.result()

    def _hash(self, batch: _Batch) -> None:
        for content, hasher in batch:
            if hasher is not None:
                hasher.update(content)
            self._digest.update(content)

    def _write(self, batch: _Batch) -> None:
        self._file.writelines(content for content, _ in batch)
        self._file.flush()
        self._growing.grown_to(self._file.tell())
