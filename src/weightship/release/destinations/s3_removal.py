"""Removes a release from a store, which has no lock and no rename.

A mark beside the release stops new promotions, and rewriting each pointer stops those under way.
A pointer that does not exist yet cannot be rewritten, so its maker leaves word, and is waited for.
Then release.json goes, so that the rest is no release. The mark holds a copy of it and goes last,
so a later run can finish a removal that was cut short.
"""

import contextlib
from collections.abc import Iterable

from weightship.errors import InputError
from weightship.references import parent_of
from weightship.release.destinations.object_store import pointers_in
from weightship.release.destinations.published import not_its_own
from weightship.release.destinations.s3_pointer import (
    REMOVAL_SUFFIX,
    S3Pointer,
    is_awaited,
    link_notes,
    removal_mark,
)
from weightship.release.manifest import read_manifest
from weightship.release.output import output_pattern
from weightship.release.scores import ScoreFolder
from weightship.storage.objects import StoreFolder, find_object, marked
from weightship.storage.places import inside
from weightship.storage.release_files import MANIFEST, RECORDS
from weightship.storage.store import Outdated
from weightship.storage.upload import put, remove


def pointers_around(releases: Iterable[str]) -> set[str]:
    """Those that lie beside them, and each that weightship has set to one of them."""
    noted = {link for release in releases for link in link_notes(release).values()}
    return noted.union(*map(pointers_in, {parent_of(release) for release in releases}))


def remove_release(release: str) -> str | None:
    """Returns a note, unless another run was quicker."""
    with contextlib.suppress(Outdated):
        if record := find_object(f"{release}/{MANIFEST}"):
            if added := not_its_own(StoreFolder(release).walk(), read_manifest(record)):
                return f"Kept `{release}`, because `{added[0]}` was added to it."
            put(removal_mark(release), record.read())
            return _finish(release)
    return None


def finish_removals(output: str) -> None:
    """Of any release of a recipe's output. What cannot be done now is left to the next run."""
    with contextlib.suppress(InputError):
        for release in marked(output_pattern(parent_of(output)), REMOVAL_SUFFIX):
            _finish(release)


def _finish(release: str) -> str | None:
    mark = find_object(removal_mark(release))
    if mark is None:
        return None
    if is_awaited(release):  # The mark stays, and the next run sees what came of it.
        return f"Kept `{release}` for now, because a new pointer is being set to it."
    manifest = read_manifest(mark)
    for link in sorted(pointers_around([release])):
        while (pointer := S3Pointer.read(link)).target != release and not pointer.outdate():
            pass
        if pointer.target == release:
            remove(mark.label)
            return f"Kept `{release}`, because `{link}` leads to it."
    for name in dict.fromkeys((MANIFEST, *manifest.files, *RECORDS)):
        remove(f"{release}/{name}")
    for url in inside(ScoreFolder(release, manifest.id).folder):
        remove(url)
    for url in (*link_notes(release), mark.label):
        remove(url)
    return f"Removed the old release `{release}`."
