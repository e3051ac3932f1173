"""Digests of tensors. BLAKE3, which costs a fifth of SHA-256; files get SHA-256."""

import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields

from blake3 import blake3

from weightship.storage.files import File
from weightship.tensors.lazy import Stored, Tensor

# A stored tensor's file, offset and size: the same in every process that opens it.
Place = tuple[str, int, int]


def place_of(stored: Stored) -> Place:
    return stored.file.label, stored.offset, stored.nbytes


def range_digest(file: File, offset: int, size: int) -> bytes:
    digest = blake3()
    for chunk in file.chunks(offset, offset + size):
        digest.update(chunk)
    return digest.digest()


@dataclass(frozen=True)
class Evidence:
    """What a stored tensor's bytes say about whether its file is whole.

    Attributes:
        crc: Their CRC-32, where an archive has one to compare it with.
        zeros_at: Otherwise, an offset in the file within their longest run of zeros, if any.
    """

    crc: int | None
    zeros_at: int | None


class _Reading:
    """A stored tensor's bytes, as far as they have been seen in order."""

    def __init__(self, stored: Stored) -> None:
        self.hasher, self.done = blake3(), 0
        self._offset = stored.offset
        self._crc = 0 if stored.member else None
        self._longest, self._zeros_at = 0, 0

    def take(self, content: memoryview) -> None:
        from weightship.tensors.zeros import longest_zeros

        self.hasher.update(content)
        if self._crc is not None:
            self._crc = zlib.crc32(content, self._crc)
        elif (zeros := longest_zeros(content)) and zeros[0] > self._longest:
            self._longest, self._zeros_at = zeros[0], self._offset + self.done + zeros[1]
        self.done += content.nbytes

    def evidence(self) -> Evidence:
        return Evidence(self._crc, self._zeros_at if self._longest else None)


class SourceDigests:
    """Hashes stored tensors as a save reads them, so that they need no pass of their own."""

    def __init__(self) -> None:
        self._readings: dict[Place, _Reading] = {}

    def observe(self, stored: Stored, offset: int, content: memoryview) -> None:
        reading = self._reading(stored)
        if offset <= reading.done < offset + content.nbytes:
            reading.take(content[reading.done - offset :])

    def finish(self, parts: Iterable[Stored]) -> tuple[dict[Place, str], dict[Place, Evidence]]:
        """Reads whatever the save skipped or took out of order."""
        digests, evidence = {}, {}
        for stored in parts:
            if (place := place_of(stored)) not in digests:
                reading, end = self._reading(stored), stored.offset + stored.nbytes
                for chunk in stored.file.chunks(stored.offset + reading.done, end):
                    reading.take(chunk)
                digests[place], evidence[place] = reading.hasher.hexdigest(), reading.evidence()
                del self._readings[place]
        return digests, evidence

    def _reading(self, stored: Stored) -> _Reading:
        if (place := place_of(stored)) not in self._readings:
            self._readings[place] = _Reading(stored)
        return self._readings[place]


def recipe_digests(tensors: Mapping[str, Tensor], sources: Mapping[Place, str]) -> dict[str, str]:
    """For each tensor, a digest of the bytes that it starts from and all that is done to them."""
    known: dict[int, str] = {}

    def digest(value: object) -> str:
        if isinstance(value, tuple):
            return f"({','.join(map(digest, value))})"
        if not isinstance(value, Tensor):
            return repr(value)
        if id(value) not in known:
            if isinstance(value, Stored):
                parts: tuple[object, ...] = (value.shape, value.dtype, sources[place_of(value)])
            else:
                parts = (value.tag, *(getattr(value, f.name) for f in fields(value)))
            known[id(value)] = blake3(digest(parts).encode()).hexdigest()
        return known[id(value)]

    return {name: digest(tensor) for name, tensor in tensors.items()}
