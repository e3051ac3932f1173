"""What all stores of objects share: the reading, which fsspec does, and the format of `latest`.

A store that can be written to extends these three classes with its own way to write safely.
"""

import contextlib
import functools
import posixpath
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from weightship.errors import InputError
from weightship.recipe.publishing import Publishing
from weightship.references import parent_of
from weightship.release.destinations.lookup import release_at
from weightship.release.destinations.store import Destination, Store
from weightship.release.manifest import Manifest, read_manifest
from weightship.release.output import ID_PLACEHOLDER, output_pattern
from weightship.release.promotion.history import (
    History,
    Move,
    history_as_json,
    ids_in,
    parse_history,
)
from weightship.storage.cache_folder import cache_folder
from weightship.storage.fsspec_client import Outdated, bucket_and_key, join_url
from weightship.storage.objects import (
    ObjectFolder,
    find_object,
    glob_objects,
    read_objects,
    read_pointer,
)
from weightship.storage.release_files import MANIFEST
from weightship.storage.text import json_file
from weightship.storage.workspace import workspace


@dataclass(frozen=True)
class Pointer:
    """A `Latest` in a store of objects: a small JSON object that names a release and its history.

    An instance is one version of that object, as it was read.

    Attributes:
        link: The object's URL.
        etag: The version that was read. None if the object does not exist yet.
        target: The URL of the release that it names.
    """

    link: str
    etag: str | None = None
    target: str | None = None
    history: History = ()
    # Only weightship writes a pointer, so a target that is no release is one that was removed.
    is_foreign = False

    @classmethod
    def read(cls, link: str) -> Self:
        """Reads the current version of the pointer at a URL, which need not exist yet.

        Raises InputError if something else lies there.
        """
        while True:
            with contextlib.suppress(Outdated):
                file = find_object(link)
                content = file and read_pointer(file)
                break
        if file is None and ObjectFolder(link).is_empty:
            return cls(link)
        if not (file and content and isinstance(content.get("history"), list)):
            raise InputError(
                f"latest names {link}, which is not a pointer, so it is never replaced.\n"
                "Choose another URL, or move it away yourself."
            )
        history = parse_history(content.get("moves", content["history"]), link)
        return cls(link, file.etag, join_url(parent_of(link), content["points_to"]), history)

    @functools.cached_property
    def current(self) -> Manifest | None:
        """The manifest of the release at the target, or None if no release is there."""
        return release_at(self.target) if self.target else None

    def move_to(self, release: str, history: History, move: Move) -> bool:
        """Raises InputError. A store that can be written to overrides this."""
        raise _read_only_error(self.link)

    def encode(self, release: str, moves: History, **further: str) -> bytes:
        """Returns the bytes of a version that points at `release`, with any `further` JSON keys."""
        start, end = (f"/{bucket_and_key(url)[1]}" for url in (parent_of(self.link), release))
        content = {
            "points_to": posixpath.relpath(end, start),
            "history": ids_in(moves),
            "moves": history_as_json(moves),
        }
        return json_file(self.link, content | further).read()


@dataclass(frozen=True)
class ObjectDestination:
    """The part of a `Destination` that is shared by all stores that never replace a release.

    A subclass adds `existing` and `commit`.
    """

    template: str
    staging: Path

    def path(self, release_id: str) -> str:
        """Returns the URL that the release with this id has at this output."""
        return self.template.replace(ID_PLACEHOLDER, release_id)

    def lock_existing(self, release_id: str) -> AbstractContextManager[object]:
        """Locks nothing, since no release is ever replaced."""
        return contextlib.nullcontext()

    def dependents(self, release_id: str, existing: Manifest, recipe: Publishing) -> None:
        """Returns None, which tells the caller that this store never replaces a release."""


class ObjectStore:
    """A `Store` that only reads. It serves the URLs whose scheme is for inputs alone.

    To make a store that writes, a subclass sets `pointer` to its own kind of `Pointer`, and
    overrides each method that raises here.
    """

    needs_probe = False
    pointer: type[Pointer] = Pointer

    def put(self, location: str, content: bytes) -> None:
        """Raises InputError. A subclass writes a small record in one step."""
        raise _read_only_error(location)

    def open_destination(
        self, template: str, staging: str | None
    ) -> AbstractContextManager[Destination]:
        """Raises InputError. A subclass opens the output for one release."""
        raise _read_only_error(template)

    def remove_release(self, recipe: Publishing, location: str, manifest: Manifest) -> str | None:
        """Raises InputError. A subclass removes the release and its scores."""
        raise _read_only_error(location)

    def histories(self, recipe: Publishing, releases: Mapping[str, Manifest]) -> list[History]:
        """Raises InputError, since only the store that sets pointers knows where they all lie."""
        raise _read_only_error(recipe.output)

    def check_output(self, template: str) -> None:
        """Does nothing: an up-to-date run leaves a store alone, and only writing tells more."""

    def probe(self, template: str) -> None:
        """Does nothing, unless a subclass sets `needs_probe` and overrides this."""

    def recover(self, recipe: Publishing) -> None:
        """Does nothing, unless a subclass removes releases in several steps."""

    def release_at(self, location: str) -> Manifest | None:
        """Returns the manifest under a prefix, or None if it has none. Raises if it is damaged."""
        record = find_object(f"{location}/{MANIFEST}")
        return read_manifest(record) if record else None

    def releases(self, output: str, *, is_strict: bool) -> dict[str, Manifest]:
        """Returns the manifests of the releases that match an output, by URL.

        It is always strict, since `release_at` raises on what it cannot read.
        """
        locations = glob_objects(output_pattern(output))
        return {location: found for location in locations if (found := self.release_at(location))}

    def check_latest(self, link: str) -> None:
        """Raises InputError if something other than a pointer lies at the link's URL."""
        self.pointer.read(link)

    def open_latest(self, link: str) -> AbstractContextManager[Pointer]:
        """Reads the pointer in order to move it. No lock is taken: the move is conditional."""
        return contextlib.nullcontext(self.pointer.read(link))

    def live_at(self, link: str) -> Manifest | None:
        """Returns the manifest of the release that a pointer names, if any."""
        return self.pointer.read(link).current

    def read_latest(self, link: str) -> tuple[History, Manifest | None]:
        """Returns a pointer's moves and the manifest of its release, from one version of it."""
        pointer = self.pointer.read(link)
        return pointer.history, pointer.current

    def recorded_link(self, location: str, relative: str) -> str:
        """Returns the URL of the `latest` that the release at `location` records as `relative`."""
        return join_url(location, relative)

    def links_in(self, folder: str) -> list[str]:
        """Lists the pointers that lie directly under a prefix."""
        return pointers_in(folder)


STORE: Store = ObjectStore()


def pointers_in(folder: str) -> list[str]:
    """Lists the pointers that lie directly under a prefix. It raises rather than miss one."""
    return [link for link, content in read_objects(folder, read_pointer).items() if content]


@contextlib.contextmanager
def local_staging(template: str, root: str | None) -> Iterator[Path]:
    """Yields an empty, locked folder on a disk, in which to build a release for this output.

    Args:
        root: The recipe's `staging`. By default the folder lies in weightship's cache.
    """
    # Not the temporary folder, which is often held in memory.
    with workspace(Path(root or cache_folder() / "staging"), template) as folder:
        (folder / "release").mkdir()
        yield folder / "release"


def _read_only_error(url: str) -> InputError:
    """Returns the error for an attempt to write to a URL that weightship only reads."""
    return InputError(f"Cannot write to {url}: weightship only reads from such URLs.")
