"""A whole store, as one for GCS would be written. Its objects are in fsspec's memory:// system.

One lock stands in for the conditional writes of a real store.
"""

import contextlib
import threading

import fsspec

from weightship.release.destinations.object_store import (
    ObjectDestination,
    ObjectStore,
    Pointer,
    local_staging,
    pointers_in,
)
from weightship.release.scores import ScoreFolder

objects, lock = fsspec.filesystem("memory"), threading.Lock()


class MemoryPointer(Pointer):
    def move_to(self, release, history, move):
        with lock:
            is_unchanged = self.read(self.link) == self
            if is_unchanged:
                objects.pipe(self.link, self.encode(release, (*history, move)))
        return is_unchanged


class MemoryDestination(ObjectDestination):
    def existing(self, release_id):
        return STORE.release_at(self.path(release_id))

    def commit(self, manifest):
        with lock:
            if self.existing(manifest.id):
                return None
            for name in sorted(manifest.every_file, key=lambda name: name == "release.json"):
                STORE.put(f"{self.path(manifest.id)}/{name}", (self.staging / name).read_bytes())
        return manifest


class MemoryStore(ObjectStore):
    pointer = MemoryPointer

    def put(self, place, content):
        objects.pipe(place, content)

    @contextlib.contextmanager
    def open_destination(self, template, staging):
        with local_staging(template, staging) as folder:
            yield MemoryDestination(template, folder)

    def histories(self, recipe, releases):
        folders = {place.rpartition("/")[0] for place in releases}
        return [self.pointer.read(link).history for each in folders for link in pointers_in(each)]

    def remove_release(self, recipe, place, manifest):
        for folder in filter(objects.exists, (place, ScoreFolder(place, manifest.id).folder)):
            objects.rm(folder, recursive=True)
        return f"Removed the old release `{place}`."


STORE = MemoryStore()
