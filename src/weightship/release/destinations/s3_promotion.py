"""Moves `latest` pointers and removes releases in S3, so that no live release is ever removed.

There is no lock. A pointer's write is conditional on the version that was read, and whoever loses
reads again and decides anew.

A removal first puts a marker beside the release, which stops new promotions. It then rewrites each
pointer, which stops promotions that are under way. A pointer that does not exist yet cannot be
rewritten, so its maker announces it in a note, and the removal is put off. Then release.json goes,
so that the rest is no release. The marker holds a copy of release.json and goes last, so a later
run can finish a removal that was cut short.
"""

import contextlib
from collections.abc import Iterable, Iterator

from weightship.errors import Error, InputError
from weightship.references import parent_of
from weightship.release.destinations.lookup import files_added_to_release
from weightship.release.destinations.object_store import Pointer, pointers_in
from weightship.release.destinations.s3_upload import is_abandoned
from weightship.release.manifest import read_manifest
from weightship.release.output import output_pattern
from weightship.release.promotion.history import History, Move
from weightship.release.scores import ScoreFolder
from weightship.storage.fsspec_client import Outdated
from weightship.storage.objects import ObjectFolder, find_marked, find_object, read_objects
from weightship.storage.paths import list_folder
from weightship.storage.release_files import MANIFEST, RECORDS
from weightship.storage.text import digest_of, read_text
from weightship.storage.upload import new_writer_id, put, remove

_REMOVAL_SUFFIX = ".removal.json"
_FIRST_MOVE = "first-"


class S3Pointer(Pointer):
    """A pointer that moves by a conditional write, and never to a release that is being removed."""

    def move_to(self, release: str, history: History, move: Move) -> bool:
        """Points this `latest` at the URL `release`, with `history` plus `move` as its history.

        `move` is the record of this change of target. A `latest` that is hidden or lies elsewhere
        is also listed under `.NAME.links/` beside the release. Returns True on success, and False
        if another run has rewritten it since it was read. Raises InputError if the release is being
        removed, or has gone.
        """
        is_hidden = self.link.rpartition("/")[2].startswith(".")
        if is_hidden or parent_of(self.link) != parent_of(release):  # No listing finds the link.
            put(f"{_notes_prefix(release)}/{digest_of(self.link)[:16]}", self.link.encode())
        with (
            _announcing_new_pointer(self.link, release)
            if self.etag is None
            else contextlib.nullcontext()
        ):
            # In this order, since a removal takes release.json first and its marker last.
            if find_object(_removal_marker_url(release)) or not find_object(
                f"{release}/{MANIFEST}"
            ):
                raise InputError(f"{release} is being removed, as it is past its recipe's `keep`.")
            # The reply to a write may be lost, and another run may move it on before the retry.
            return self._write(release, (*history, move)) or move in self.read(self.link).history

    def invalidate(self) -> bool:
        """Rewrites this `latest` with the same target, only to change its ETag.

        Another run that is about to repoint it then fails its conditional write, and reads it
        again. Returns False if another run has rewritten it since it was read, and otherwise True.
        A `latest` that does not exist yet is not written.
        """
        return self.target is None or self._write(
            self.target, self.history, renewed=new_writer_id()
        )

    def _write(self, release: str, moves: History, **further: str) -> bool:
        """Writes this `latest` to point at `release`, on condition that its ETag is unchanged.

        Returns whether it was written. `moves` is its new history of targets, and `further` are
        extra JSON keys.
        """
        return put(self.link, self.encode(release, moves, **further), replacing=self.etag)


def remove_release(release: str) -> str | None:
    """Deletes a release and its gate scores, unless a `latest` leads to it or a file was added.

    Returns a sentence for the user that says whether it was removed or kept, or None if another run
    has removed it meanwhile.
    """
    with contextlib.suppress(Outdated):
        if record := find_object(f"{release}/{MANIFEST}"):
            if added := files_added_to_release(ObjectFolder(release).walk(), read_manifest(record)):
                return f"Kept `{release}`, because `{added[0]}` was added to it."
            put(_removal_marker_url(release), record.read())
            return _finish_removal(release)
    return None


def finish_removals(output: str) -> None:
    """Finishes the interrupted deletions of releases in the folders of a recipe's `output`.

    They are found by their `.NAME.removal.json` markers. What cannot be done now is left to the
    next run.
    """
    with contextlib.suppress(InputError):
        for release in find_marked(output_pattern(parent_of(output)), _REMOVAL_SUFFIX):
            _finish_removal(release)


def pointers_around(releases: Iterable[str]) -> set[str]:
    """Returns the URL of each `latest` that is beside one of `releases` or was ever set to one."""
    noted = {link for release in releases for link in _noted_pointers(release).values()}
    return noted.union(*map(pointers_in, {parent_of(release) for release in releases}))


def _finish_removal(release: str) -> str | None:
    """Deletes a release that has a `.NAME.removal.json` marker, with its scores and that marker.

    The release is kept if a `latest` leads to it, which cancels the removal, or if another run is
    creating a `latest` to it. Returns a sentence for the user that says whether it was removed or
    kept, or None if the marker has gone.
    """
    marker = find_object(_removal_marker_url(release))
    if marker is None:
        return None
    if _has_pending_pointer(release):  # The marker stays, so the next run tries again.
        return f"Kept `{release}` for now, because a new pointer is being set to it."
    manifest = read_manifest(marker)
    for link in sorted(pointers_around([release])):
        while (pointer := S3Pointer.read(link)).target != release and not pointer.invalidate():
            pass
        if pointer.target == release:
            remove(marker.label)
            return f"Kept `{release}`, because `{link}` leads to it."
    for name in dict.fromkeys((MANIFEST, *manifest.files, *RECORDS)):
        remove(f"{release}/{name}")
    for url in list_folder(ScoreFolder(release, manifest.id).folder):
        remove(url)
    for url in (*_noted_pointers(release), marker.label):
        remove(url)
    return f"Removed the old release `{release}`."


@contextlib.contextmanager
def _announcing_new_pointer(link: str, release: str) -> Iterator[None]:
    """Keeps other runs from deleting `release` while the block creates the `latest` at `link`.

    It does so with a temporary object under `.NAME.links/` beside the release.
    """
    note = f"{_notes_prefix(release)}/{_FIRST_MOVE}{new_writer_id()}"
    put(note, link.encode())
    try:
        yield
    finally:
        with contextlib.suppress(Error):  # A note that stays only delays a removal for a day.
            remove(note)


def _has_pending_pointer(release: str) -> bool:
    """Tells whether another run is creating a new `latest` that will point at `release`.

    Such a run leaves a `first-*` object under `.NAME.links/`. One that is over a day old is
    ignored.
    """
    times = read_objects(_notes_prefix(release), lambda note: note.written_at)
    start = f"{_notes_prefix(release)}/{_FIRST_MOVE}"
    return any(note.startswith(start) and not is_abandoned(time) for note, time in times.items())


def _noted_pointers(release: str) -> dict[str, str]:
    """Returns the `latest` URLs that are recorded under `.NAME.links/` beside `release`.

    Each is keyed by the URL of the object that records it. A `latest` is recorded there when it is
    set to the release, if it has a hidden name or lies under another prefix, and briefly while it
    is being created.
    """
    return read_objects(_notes_prefix(release), lambda note: read_text(note, 4096))


def _notes_prefix(release: str) -> str:
    """Returns the prefix `.NAME.links` beside `release`, which records `latest` links to it."""
    return f"{parent_of(release)}/.{release.rpartition('/')[2]}.links"


def _removal_marker_url(release: str) -> str:
    """Returns the URL of `.NAME.removal.json`, which marks `release` as being deleted.

    While that object exists, no `latest` can be pointed at the release.
    """
    return f"{parent_of(release)}/.{release.rpartition('/')[2]}{_REMOVAL_SUFFIX}"
