"""Writes one shard: read, apply, round once, hash and write, a tile at a time."""

import hashlib
import os
from collections import deque
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from blake3 import blake3

from weightship.errors import InputError
from weightship.formats.safetensors_file import encode_header
from weightship.release.manifest import FileRecord
from weightship.tensors.digests import Place, SourceDigests, place_of
from weightship.tensors.finite import NAN, fault_in
from weightship.tensors.lazy import Stored, Tensor, bytes_of, origin, stored_parts
from weightship.tensors.sums import one_torch_thread

_BATCH_BYTES = 2 << 20
_BATCHES_IN_FLIGHT = 6
_SYNC_BYTES = 64 << 20

# Pieces of the file, each with the hasher of the tensor that it belongs to.
_Batch = list[tuple[memoryview, blake3 | None]]


@dataclass(frozen=True)
class WrittenShard:
    record: FileRecord
    tensor_digests: Mapping[str, str]
    source_digests: Mapping[Place, str]


def write_shard(
    path: Path,
    tensors: Mapping[str, Tensor],
    masks: Collection[str],
    progress: Callable[[int], None] = lambda size: None,
) -> WrittenShard:
    sources = SourceDigests()
    hashers = {}
    with path.open("wb") as file, _Writer(file) as writer, one_torch_thread():
        writer.write(memoryview(encode_header(tensors)))
        for name, tensor in tensors.items():
            if not isinstance(tensor, Stored):  # An unchanged tensor has its source's digest.
                hashers[name] = blake3()
            for tile in tensor.tiles(sources.observe):
                content = bytes_of(tile.contiguous())
                fault = fault_in(content, tensor.dtype)
                if fault and (fault == NAN or name not in masks):
                    raise _not_finite(name, tensor, fault)
                writer.write(content, hashers.get(name))
                progress(content.nbytes)
        record = writer.finish()
    parts = stored_parts(*tensors.values())
    source_digests = sources.finish(parts)
    for source in {part.file for part in parts}:
        source.check_unchanged()
    digests = {
        name: source_digests[place_of(t)] if isinstance(t, Stored) else hashers[name].hexdigest()
        for name, t in tensors.items()
    }
    return WrittenShard(record, {n: f"blake3:{d}" for n, d in digests.items()}, source_digests)


def _not_finite(name: str, tensor: Tensor, fault: str) -> InputError:
    for part in stored_parts(tensor):
        part.file.check_unchanged()  # Half of a rewritten file looks like damage.
    if fault != NAN and tensor.dtype == "float16":
        way_out = "If it is too large for float16, set serving.dtype: bfloat16."
    else:
        way_out = "Training diverged or the file is damaged; use an earlier checkpoint."
    return InputError(f"{name} of {origin(tensor)} holds {fault} in {tensor.dtype}.\n{way_out}")


class _Writer:
    """Hashes, writes and syncs on a thread each, while the caller computes."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._digest = hashlib.sha256()
        self._size = self._sent = self._synced = 0
        self._batch: _Batch = []
        self._hashing, self._writing, self._syncing = (ThreadPoolExecutor(1) for _ in range(3))
        self._in_flight: deque[tuple[Future[None], Future[None]]] = deque()
        self._sync = self._syncing.submit(lambda: None)

    def __enter__(self) -> "_Writer":
        return self

    def __exit__(self, *_: object) -> None:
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
            self._sync = self._syncing.submit(os.fsync, self._file.fileno())

    def finish(self) -> FileRecord:
        self._send(0)
        self._file.flush()
        self._sync.result()
        os.fsync(self._file.fileno())
        return FileRecord(size=self._size, sha256=self._digest.hexdigest())

    def _send(self, in_flight: int) -> None:
        hashed = self._hashing.submit(self._hash, self._batch)
        written = self._writing.submit(self._file.writelines, [piece for piece, _ in self._batch])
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
