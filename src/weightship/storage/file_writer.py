"""Writes a large file while it is still being computed, and hashes it and reads it back too."""

import hashlib
import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from weightship.errors import InputError
from weightship.storage.disk_writes import write_back
from weightship.storage.files import LocalFile

_BATCH_BYTES = 2 << 20
_BATCHES_IN_FLIGHT = 6
# Writes end on multiples of this, so that the kernel can cache them in large pages.
_BLOCK_BYTES = 256 << 10
_PIECES_PER_WRITE = 1024  # IOV_MAX, on Linux and macOS.
# A larger burst of writes holds up the reads of a source that is on the same disk.
_SYNC_BYTES = 4 << 20

_Batch = list[memoryview]


@dataclass(frozen=True)
class WrittenFile:
    """The size and digest of the bytes that a `FileWriter` was given.

    Attributes:
        is_read_back: Whether the writer found exactly those bytes in the file, and no more.
    """

    size: int
    sha256: str
    is_read_back: bool


class FileWriter:
    """Writes a file, and reads each piece back as soon as it is written.

    Hashing, writing and syncing have a thread each, so that the caller can go on computing. Use it
    as a context manager, and call `finish` after the last `write`.

    Args:
        keep_cached: Whether the written pages stay in the page cache.
        on_growth: Is called with the number of bytes that have been written and read back so far.
    """

    def __init__(
        self,
        file: BinaryIO,
        *,
        keep_cached: bool,
        on_growth: Callable[[int], None] = lambda size: None,
    ) -> None:
        self._file, self._keep_cached, self._on_growth = file, keep_cached, on_growth
        self._reader = LocalFile(Path(file.name))
        self._digest = hashlib.sha256()
        self._size = self._submitted = self._compared = self._synced = 0
        self._read_buffer, self._has_differed = bytearray(), False
        self._batch: _Batch = []
        self._hashing, self._writing, self._syncing = (ThreadPoolExecutor(1) for _ in range(3))
        self._in_flight: deque[tuple[Future[None], Future[None]]] = deque()
        self._sync = self._syncing.submit(lambda: None)

    def __enter__(self) -> "FileWriter":
        return self

    def __exit__(self, *_: object) -> None:
        for thread in (self._hashing, self._writing, self._syncing):
            thread.shutdown(cancel_futures=True)

    def write(self, content: memoryview) -> None:
        """Queues bytes to be written, and waits only if too many batches are under way.

        The bytes are not copied, so the caller must not change them afterwards.
        """
        self._batch.append(content.cast("B"))
        self._size += content.nbytes
        whole_blocks = self._size - self._size % _BLOCK_BYTES - self._submitted
        if whole_blocks >= _BATCH_BYTES:
            self._submit_batch(whole_blocks, _BATCHES_IN_FLIGHT)
        if self._size - self._synced >= _SYNC_BYTES and self._sync.done():
            self._sync.result()
            self._synced = self._size
            self._sync = self._syncing.submit(self._sync_and_uncache)

    def finish(self) -> WrittenFile:
        """Writes what is still queued, syncs the file, and returns its size and SHA-256.

        The result also says whether reading the file back gave exactly those bytes.
        """
        self._submit_batch(self._size - self._submitted, 0)
        self._sync.result()
        os.fsync(self._file.fileno())
        is_read_back = (
            not self._has_differed and os.fstat(self._file.fileno()).st_size == self._size
        )
        return WrittenFile(self._size, self._digest.hexdigest(), is_read_back)

    def _sync_and_uncache(self) -> None:
        """Flushes the file to disk, and drops the part already read back from the page cache.

        If the writer was made with `keep_cached`, nothing is dropped.
        """
        compared = self._compared
        write_back(self._file.fileno())
        # The next batches reuse these pages, which costs far less than fresh ones.
        if not self._keep_cached:
            self._reader.uncache(0, compared)

    def _submit_batch(self, size: int, in_flight: int) -> None:
        """Hands the next `size` queued bytes to the hashing and writing threads.

        It then waits until at most `in_flight` batches are unfinished, and raises any of their
        errors.
        """
        batch, self._batch = _split(self._batch, size)
        self._submitted += size
        hashed = self._hashing.submit(self._hash, batch)
        written = self._writing.submit(self._write_and_compare, batch)
        self._in_flight.append((hashed, written))
        while len(self._in_flight) > in_flight:
            for job in self._in_flight.popleft():
                job.result()

    def _hash(self, batch: _Batch) -> None:
        """Adds a batch to the file's SHA-256."""
        for content in batch:
            self._digest.update(content)

    def _write_and_compare(self, batch: _Batch) -> None:
        """Writes a batch of buffers to the file, reads it back, and notes any difference.

        If all bytes so far have matched, it reports their number to the writer's `on_growth`
        callback.
        """
        self._write(batch)
        # Comparing the bytes proves as much as hashing them again, at a fraction of the cost.
        for content in batch:
            self._has_differed |= not self._is_in_file(content, self._compared)
            self._compared += content.nbytes
        if not self._has_differed:
            self._on_growth(self._compared)

    def _is_in_file(self, content: memoryview, offset: int) -> bool:
        """Tells whether reading the file at `offset` succeeds, and gives exactly these bytes."""
        if len(self._read_buffer) < content.nbytes:
            self._read_buffer = bytearray(content.nbytes)
        try:
            self._reader.read_into(offset, memoryview(self._read_buffer)[: content.nbytes])
        except InputError:
            return False  # Too short or unreadable: verify-hashes reads it again, and says which.
        return self._read_buffer.startswith(content)  # Far quicker than == between memoryviews.

    def _write(self, batch: _Batch) -> None:
        """Appends a whole batch to the file, in as many system calls as that takes."""
        while batch:
            _, batch = _split(batch, os.writev(self._file.fileno(), batch[:_PIECES_PER_WRITE]))


def _split(pieces: _Batch, size: int) -> tuple[_Batch, _Batch]:
    """Splits a list of buffers into the first `size` bytes and the rest, without copying."""
    for index, piece in enumerate(pieces):
        if size < piece.nbytes:
            return [*pieces[:index], piece[:size]], [piece[size:], *pieces[index + 1 :]]
        size -= piece.nbytes
    return pieces, []
