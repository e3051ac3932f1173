"""`latest` in a store: a small object that names a release, and all that it named before.

There is no lock. A write is conditional on the version that was read, and whoever loses reads
again and decides anew.
"""

import contextlib
import posixpath
from dataclasses import dataclass

from weightship.errors import InputError
from weightship.release.manifest import Manifest, read_manifest
from weightship.release.names import MANIFEST
from weightship.release.promotion import History, having_served
from weightship.storage.objects import StoreFolder, find_object, read_pointer
from weightship.storage.store import Outdated, bucket_and_key, joined, parent_of
from weightship.storage.text import json_file
from weightship.storage.upload import put


@dataclass(frozen=True)
class Pointer:
    """One version of the object at `link`. With no `etag`, it does not exist yet."""

    link: str
    etag: str | None = None
    target: str | None = None
    history: History = ()

    def move_to(self, release: str, manifest: Manifest) -> bool:
        """False if someone has moved it since it was read."""
        start, end = (f"/{bucket_and_key(url)[1]}" for url in (parent_of(self.link), release))
        content = {
            "points_to": posixpath.relpath(end, start),
            "history": having_served(self.history, manifest),
        }
        return put(self.link, json_file(self.link, content).read(), replacing=self.etag)


def open_pointer(link: str) -> Pointer:
    while True:
        with contextlib.suppress(Outdated):
            return _read(link)


def release_in_store(url: str) -> Manifest | None:
    record = find_object(f"{url}/{MANIFEST}")
    return read_manifest(record) if record else None


def _read(link: str) -> Pointer:
    file = find_object(link)
    if file is None and StoreFolder(link).is_empty:
        return Pointer(link)
    content = file and read_pointer(file)
    if not (file and content and isinstance(content.get("history"), list)):
        raise InputError(
            f"latest names {link}, which is not a pointer, so it is never replaced.\n"
            "Choose another URL, or move it away yourself."
        )
    target = joined(parent_of(link), content["points_to"])
    return Pointer(link, file.etag, target, tuple(map(str, content["history"])))
