"""Digests and checksums of tensors, taken while a save reads them anyway.

`SourceDigests` hashes the stored tensors. `derivation_digests` builds on those hashes to identify
each computed tensor, which is the basis of a release's id. `find_crc_failures` checks a torch
archive's CRC-32s from those of its tensors, which a save reads in any order.

Tensors are hashed with BLAKE3, which costs a fifth of SHA-256. Whole files get SHA-256.
"""

import functools
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, fields

from blake3 import blake3

from weightship.storage.files import File
from weightship.tensors.lazy import ArchiveMember, Stored, Tensor

# A stored tensor's byte range, as (file label, offset, size). It is the same in every process.
Extent = tuple[str, int, int]

_CRC_POLYNOMIAL = 0xEDB88320
_CRC_ONE = 1 << 31  # The polynomial 1, since a CRC's bits are in reverse order.


def extent_of(stored: Stored) -> Extent:
    """Returns the file's path or URL, the byte offset and the size of a tensor in a file."""
    return stored.file.label, stored.offset, stored.nbytes


def range_digest(file: File, offset: int, size: int) -> bytes:
    """Returns the BLAKE3 digest of `size` bytes of a file, from `offset` on."""
    digest = blake3()
    for chunk in file.chunks(offset, offset + size):
        digest.update(chunk)
    return digest.digest()


@dataclass(frozen=True)
class IntegrityEvidence:
    """What a stored tensor's bytes say about whether its file was written completely.

    Attributes:
        crc: The CRC-32 of the bytes, if their archive records one to compare it with.
        zeros_at: Where there is no CRC, an offset in the file within the tensor's longest run of
            zeros. None if there is no such run.
    """

    crc: int | None
    zeros_at: int | None


class SourceDigests:
    """Hashes stored tensors as a save reads them, so that they need no pass of their own.

    Give `on_read` to the tensors' readers, and call `finish` afterwards.
    """

    def __init__(self) -> None:
        self._running: dict[Extent, _RunningDigest] = {}

    def on_read(self, stored: Stored, offset: int, content: memoryview) -> None:
        """Feeds `content`, just read from byte `offset` of a tensor in a file, into its hash.

        Pass this method as `on_read` to a tensor's reader. Bytes that were hashed before are
        skipped. So is a read that starts beyond the bytes hashed so far; `finish` makes up for it.
        """
        running = self._running_digest(stored)
        if offset <= running.bytes_seen < offset + content.nbytes:
            running.update(content[running.bytes_seen - offset :])

    def finish(
        self, parts: Iterable[Stored]
    ) -> tuple[dict[Extent, str], dict[Extent, IntegrityEvidence]]:
        """Completes the hash of each stored tensor in `parts`, reading any bytes not yet hashed.

        Returns:
            Two dicts, keyed by each tensor's file, offset and size. The first has its BLAKE3 digest
            in hex. The second has its CRC-32 or the place of its longest run of zeros, if any,
            which help to tell whether the file is damaged.
        """
        digests, evidence = {}, {}
        for stored in parts:
            if (extent := extent_of(stored)) not in digests:
                running, end = self._running_digest(stored), stored.offset + stored.nbytes
                for chunk in stored.file.chunks(stored.offset + running.bytes_seen, end):
                    running.update(chunk)
                digests[extent], evidence[extent] = running.hasher.hexdigest(), running.evidence()
                del self._running[extent]
        return digests, evidence

    def _running_digest(self, stored: Stored) -> "_RunningDigest":
        """Returns the hash in progress for a tensor in a file, and starts one if there is none."""
        if (extent := extent_of(stored)) not in self._running:
            self._running[extent] = _RunningDigest(stored)
        return self._running[extent]


def derivation_digests(
    tensors: Mapping[str, Tensor], sources: Mapping[Extent, str]
) -> dict[str, str]:
    """Returns, for each lazy tensor, a digest of its input bytes and of the operations on them.

    Two tensors with the same digest are computed in the same way from the same bytes. No element is
    read or computed. A stored tensor, one that lies in a file, is described by its shape, its dtype
    and its entry in `sources`; any other by its class's `tag` and its dataclass fields.

    Args:
        sources: For each stored tensor's file, offset and size, a text that stands for its bytes,
            such as a digest from `SourceDigests`.
    """
    known: dict[int, str] = {}

    def digest(value: object) -> str:
        """Describes a value as text: a tensor by a hash, a tuple by its items, the rest by repr."""
        if isinstance(value, tuple):
            return f"({','.join(map(digest, value))})"
        if not isinstance(value, Tensor):
            return repr(value)
        if id(value) not in known:
            if isinstance(value, Stored):
                parts: tuple[object, ...] = (value.shape, value.dtype, sources[extent_of(value)])
            else:
                parts = (value.tag, *(getattr(value, f.name) for f in fields(value)))
            known[id(value)] = blake3(digest(parts).encode()).hexdigest()
        return known[id(value)]

    return {name: digest(tensor) for name, tensor in tensors.items()}


def find_crc_failures(parts: Iterable[Stored], crcs: Mapping[Extent, int]) -> Iterator[Stored]:
    """Checks the CRC-32s of zip members, and yields one tensor from each member that is damaged.

    A member's CRC is combined from those of the tensors in it, so only its other bytes are read.

    Args:
        parts: The tensors whose members to check, as in a `torch.save` file. Those that lie in no
            member with a CRC are skipped.
        crcs: The CRC-32 of each part's own bytes, by its file, offset and size.
    """
    members: dict[tuple[str, ArchiveMember], list[Stored]] = defaultdict(list)
    for part in parts:
        if part.member:
            members[part.file.label, part.member].append(part)
    for (_, member), inside in members.items():
        file, done, crc = inside[0].file, member.offset, 0
        for part in sorted(inside, key=lambda part: (part.offset, -part.nbytes)):
            if part.offset >= done:  # Views of one storage may overlap.
                crc = _continue_crc(crc, file, done, part.offset)
                crc = _combine_crcs(crc, crcs[extent_of(part)], part.nbytes)
                done = part.offset + part.nbytes
        if _continue_crc(crc, file, done, member.offset + member.size) != member.crc:
            yield inside[0]


class _RunningDigest:
    """The hash and the integrity evidence of one stored tensor, fed with its bytes in order.

    Attributes:
        bytes_seen: How many bytes from the tensor's start have been hashed.
    """

    def __init__(self, stored: Stored) -> None:
        self.hasher, self.bytes_seen = blake3(), 0
        self._offset = stored.offset
        self._crc = 0 if stored.member else None
        self._longest, self._zeros_at = 0, 0

    def update(self, content: memoryview) -> None:
        """Adds a tensor's next bytes to its hash, and to its CRC-32 if its zip archive records one.

        Otherwise it tracks the longest run of zeros in the bytes, a sign of an unfinished file.
        """
        from weightship.tensors.byte_scans import longest_zero_run

        self.hasher.update(content)
        if self._crc is not None:
            self._crc = zlib.crc32(content, self._crc)
        elif (zeros := longest_zero_run(content)) and zeros[0] > self._longest:
            self._longest, self._zeros_at = zeros[0], self._offset + self.bytes_seen + zeros[1]
        self.bytes_seen += content.nbytes

    def evidence(self) -> IntegrityEvidence:
        """Returns what may show damage in the bytes hashed so far of one tensor.

        That is their CRC-32, if the tensor's zip archive records one to compare. Otherwise it is
        the file offset of their longest run of zeros, if one was found.
        """
        return IntegrityEvidence(self._crc, self._zeros_at if self._longest else None)


def _combine_crcs(first: int, second: int, second_size: int) -> int:
    """Returns the CRC-32 of two runs of bytes end to end, from their CRCs `first` and `second`.

    `second_size` is the second run's length in bytes. This is zlib's crc32_combine, which Python
    lacks.
    """
    return _multiply_polynomials(first, _x_to_the(8 * second_size)) ^ second


def _continue_crc(crc: int, file: File, start: int, stop: int) -> int:
    """Returns `crc` updated with the file's bytes from `start` to `stop`."""
    for chunk in file.chunks(start, stop):
        crc = zlib.crc32(chunk, crc)
    return crc


@functools.lru_cache(maxsize=4096)
def _x_to_the(power: int) -> int:
    """Returns the polynomial x ** power, modulo the CRC-32 polynomial, with bit 31 as x ** 0."""
    if power < 32:
        return _CRC_ONE >> power
    return _multiply_polynomials(_x_to_the(power // 2), _x_to_the(power - power // 2))


def _multiply_polynomials(a: int, b: int) -> int:
    """Multiplies two polynomials over GF(2), modulo the CRC-32 polynomial. Bit 31 is x ** 0."""
    product = 0
    while a:
        if a & _CRC_ONE:
            product ^= b
        a = (a & ~_CRC_ONE) << 1
        b = b >> 1 ^ (_CRC_POLYNOMIAL if b & 1 else 0)
    return product
