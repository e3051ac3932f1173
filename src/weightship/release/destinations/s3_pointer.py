"""Moves a `latest` pointer in S3.

There is no lock. A write is conditional on the version that was read, and whoever loses reads
again and decides anew.
"""

import contextlib
from collections.abc import Iterator

from weightship.errors import Error, InputError
from weightship.references import parent_of
from weightship.release.destinations.object_store import Pointer
from weightship.release.destinations.s3_claims import is_old
from weightship.release.promotion.history import History, Move
from weightship.storage.objects import find_object, read_each
from weightship.storage.release_files import MANIFEST
from weightship.storage.text import digest_of, read_text
from weightship.storage.upload import new_writer, put, remove

REMOVAL_SUFFIX = ".removal.json"
_FIRST_MOVE = "first-"


class S3Pointer(Pointer):
    """A pointer that moves by a conditional write, and never to a release that is being removed."""

    def move_to(self, release: str, history: History, move: Move) -> bool:
        is_hidden = self.link.rpartition("/")[2].startswith(".")
        if is_hidden or parent_of(self.link) != parent_of(release):  # No listing would find it.
            put(f"{_notes_of(release)}/{digest_of(self.link)[:16]}", self.link.encode())
        with _announced(self.link, release) if self.etag is None else contextlib.nullcontext():
            # In this order, since a removal takes release.json first and its mark last.
            if find_object(removal_mark(release)) or not find_object(f"{release}/{MANIFEST}"):
                raise InputError(f"{release} is being removed, as it is past its recipe's `keep`.")
            # The reply to a write may be lost, and another run may move it on before the retry.
            return self._write(release, (*history, move)) or move in self.read(self.link).history

    def outdate(self) -> bool:
        """Rewrites it to the same effect, so that whoever has read it has to decide anew."""
        return self.target is None or self._write(self.target, self.history, renewed=new_writer())

    def _write(self, release: str, moves: History, **further: str) -> bool:
        return put(self.link, self.content(release, moves, **further), replacing=self.etag)


def removal_mark(release: str) -> str:
    """While this object exists, no pointer moves to the release."""
    return f"{parent_of(release)}/.{release.rpartition('/')[2]}{REMOVAL_SUFFIX}"


def link_notes(release: str) -> dict[str, str]:
    """The hidden or distant pointers that were set to a release, by the note that says so."""
    return read_each(_notes_of(release), lambda note: read_text(note, 4096))


def is_awaited(release: str) -> bool:
    """Whether a pointer that does not exist yet may be about to lead to it."""
    times = read_each(_notes_of(release), lambda note: note.written_at)
    start = f"{_notes_of(release)}/{_FIRST_MOVE}"
    return any(note.startswith(start) and not is_old(time) for note, time in times.items())


@contextlib.contextmanager
def _announced(link: str, release: str) -> Iterator[None]:
    note = f"{_notes_of(release)}/{_FIRST_MOVE}{new_writer()}"
    put(note, link.encode())
    try:
        yield
    finally:
        with contextlib.suppress(Error):  # It then only puts a removal off, until it is old.
            remove(note)


def _notes_of(release: str) -> str:
    return f"{parent_of(release)}/.{release.rpartition('/')[2]}.links"
