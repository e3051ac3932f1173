"""Checks an archive's CRC-32s from those of its tensors, which a save reads in any order."""

import functools
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from weightship.storage.files import File
from weightship.tensors.digests import Place, place_of
from weightship.tensors.lazy import Member, Stored

_POLYNOMIAL = 0xEDB88320
_ONE = 1 << 31  # A CRC's bits are in reverse order.


def failing(parts: Iterable[Stored], crcs: Mapping[Place, int]) -> Iterator[Stored]:
    """A part from each member whose checksum fails. Reads only what no part's CRC covers."""
    members: dict[tuple[str, Member], list[Stored]] = defaultdict(list)
    for part in parts:
        if part.member:
            members[part.file.label, part.member].append(part)
    for (_, member), inside in members.items():
        file, done, crc = inside[0].file, member.offset, 0
        for part in sorted(inside, key=lambda part: (part.offset, -part.nbytes)):
            if part.offset >= done:  # Views of one storage may overlap.
                crc = _continued(crc, file, done, part.offset)
                crc = joined(crc, crcs[place_of(part)], part.nbytes)
                done = part.offset + part.nbytes
        if _continued(crc, file, done, member.offset + member.size) != member.crc:
            yield inside[0]


def joined(first: int, second: int, second_size: int) -> int:
    """The CRC of two runs of bytes, end to end: zlib's crc32_combine, which Python lacks."""
    return _product(first, _x_to_the(8 * second_size)) ^ second


def _continued(crc: int, file: File, start: int, stop: int) -> int:
    for chunk in file.chunks(start, stop):
        crc = zlib.crc32(chunk, crc)
    return crc


@functools.lru_cache(maxsize=4096)
def _x_to_the(power: int) -> int:
    if power < 32:
        return _ONE >> power
    return _product(_x_to_the(power // 2), _x_to_the(power - power // 2))


def _product(a: int, b: int) -> int:
    """Of two polynomials over GF(2), modulo the CRC's."""
    product = 0
    while a:
        if a & _ONE:
            product ^= b
        a = (a & ~_ONE) << 1
        b = b >> 1 ^ (_POLYNOMIAL if b & 1 else 0)
    return product
