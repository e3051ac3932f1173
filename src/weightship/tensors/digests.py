"""Digests of tensors. BLAKE3, which costs a fifth of SHA-256; files get SHA-256."""

from collections.abc import Iterable, Mapping
from dataclasses import fields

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


class SourceDigests:
    """Hashes stored tensors as a save reads them, so that they need no pass of their own."""

    def __init__(self) -> None:
        self._progress: dict[Place, tuple[blake3, int]] = {}

    def observe(self, stored: Stored, offset: int, content: memoryview) -> None:
        hasher, done = self._progress.get(place_of(stored)) or (blake3(), 0)
        if offset <= done < offset + content.nbytes:
            hasher.update(content[done - offset :])
            self._progress[place_of(stored)] = hasher, offset + content.nbytes

    def finish(self, parts: Iterable[Stored]) -> dict[Place, str]:
        """Reads whatever the save skipped or took out of order."""
        digests = {}
        for stored in parts:
            hasher, done = self._progress.pop(place_of(stored), (blake3(), 0))
            if place_of(stored) not in digests:
                for chunk in stored.file.chunks(
                    stored.offset + done, stored.offset + stored.nbytes
                ):
                    hasher.update(chunk)
                digests[place_of(stored)] = hasher.hexdigest()
        return digests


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
                parts = (type(value).__name__, *(getattr(value, f.name) for f in fields(value)))
            known[id(value)] = blake3(digest(parts).encode()).hexdigest()
        return known[id(value)]

    return {name: digest(tensor) for name, tensor in tensors.items()}
