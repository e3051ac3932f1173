import zlib

from hypothesis import given, settings
from hypothesis import strategies as st

from weightship.storage.files import MemoryFile
from weightship.tensors.digests import SourceDigests, find_crc_failures
from weightship.tensors.lazy import ArchiveMember, Stored

RANGES = st.lists(st.tuples(st.integers(0, 299), st.integers(1, 300)), min_size=1, max_size=6)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.randoms(use_true_random=True), RANGES, st.none() | st.integers(0, 299))
def test_any_views_of_a_member_give_zlibs_verdict(rng, ranges, damaged):
    content = bytearray(rng.randbytes(300))
    member = ArchiveMember(7, len(content), zlib.crc32(content))
    if damaged is not None:
        content[damaged] ^= 1
    file = MemoryFile("archive", bytes(7) + content + bytes(5))
    parts = [Stored((min(n, 300 - at),), "uint8", file, 7 + at, member) for at, n in ranges]
    crcs = {place: seen.crc for place, seen in SourceDigests().finish(parts)[1].items()}
    assert bool(list(find_crc_failures(parts, crcs))) == (damaged is not None)
