"""Reads one file of a release back from its disk."""

import hashlib
import itertools
from collections import deque
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from weightship.checkpoints.formats.safetensors_file import read_header
from weightship.errors import InputError
from weightship.storage.files import File, LocalFile
from weightship.tensors.digests import range_digest
from weightship.tensors.finite import NAN, fault_in

_CHUNK_BYTES = 2 << 20
_BUFFERS = 4


@dataclass(frozen=True)
class Scan:
    sha256: str
    not_finite: tuple[str, ...] = ()


@dataclass(frozen=True)
class ReadBack:
    """A version of a file in which its writer, reading back, found every byte as sent.

    `scan` is what the writer saw of those bytes.
    """

    version: str
    scan: Scan

    def holds_for(self, file: File) -> bool:
        return isinstance(file, LocalFile) and file.version == self.version


def scan_file(
    file: File, masks: Collection[str], progress: Callable[[int], None] = lambda size: None
) -> Scan:
    """Hashes the file and, if it is a shard, looks at every weight in the same pass."""
    try:
        tensors = read_header(file)[0] if file.name.endswith(".safetensors") else {}
    except InputError:
        tensors = {}  # Its digest will differ too, and that is reported.
    if not tensors:
        progress(file.size)
        return Scan(file.sha256())
    digest = hashlib.sha256(file.read(0, min(tensor.offset for tensor in tensors.values())))
    faults = {}
    buffers = itertools.cycle([memoryview(bytearray(_CHUNK_BYTES)) for _ in range(_BUFFERS)])
    hashing: deque[Future[None]] = deque()
    # SHA-256 cannot be split, so it gets a thread to itself while this one reads ahead.
    with ThreadPoolExecutor(1) as hasher:
        for name, tensor in tensors.items():
            for start in range(0, tensor.nbytes, _CHUNK_BYTES):
                if len(hashing) == _BUFFERS:
                    hashing.popleft().result()
                chunk = next(buffers)[: tensor.nbytes - start]
                file.read_into(tensor.offset + start, chunk)
                hashing.append(hasher.submit(digest.update, chunk))
                fault = fault_in(chunk, tensor.dtype)
                if fault and (fault == NAN or name not in masks):
                    faults[name] = f"{name} holds {fault}"
                progress(len(chunk))
    return Scan(digest.hexdigest(), tuple(faults.values()))


def changed_tensors(file: File, digests: Mapping[str, str]) -> list[str]:
    """The tensors of a changed shard that are no longer what was released."""
    return [
        name
        for name, tensor in read_header(file)[0].items()
        if digests.get(name) != f"blake3:{range_digest(file, tensor.offset, tensor.nbytes).hex()}"
    ]
