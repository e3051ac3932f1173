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
        """Reads the `latest` object at the URL `link`. If there is none, the result has no target.

        Raises InputError if another kind of object, or a prefix, is there.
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
        """The manifest of the release that this `latest` points at, or None if none is there."""
        return release_at(self.target) if self.target else None

    def move_to(self, release: str, history: History, move: Move) -> bool:
        """Raises InputError, since `latest` cannot be repointed in a read-only store.

        The pointer of a store that can be written to overrides this.
        """
        raise _read_only_error(self.link)

    def amend(self, history: History) -> bool:
        """Rewrites this `latest` with another history, unless another run has changed it since."""
        assert self.target is not None
        return self.move_to(self.target, history[:-1], history[-1])

    def encode(self, release: str, moves: History, **further: str) -> bytes:
        """Returns the JSON of this `latest` object as it would be when pointing at `release`.

        It holds the release's relative path, `moves` as its history of targets, and any `further`
        keys.
        """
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
        """Returns the release's URL: the URL template with `{id}` replaced by `release_id`."""
        return self.template.replace(ID_PLACEHOLDER, release_id)

    def lock_existing(self, release_id: str) -> AbstractContextManager[object]:
        """Returns a context that locks nothing, since an object store never replaces a release."""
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
        """Raises InputError, since this store is read-only.

        A writable subclass overrides this to write a small object in one step.
        """
        raise _read_only_error(location)

    def open_destination(
        self, template: str, staging: str | None
    ) -> AbstractContextManager[Destination]:
        """Raises InputError, since this store is read-only.

        A writable subclass overrides this to open the output URL `template` for one release.
        """
        raise _read_only_error(template)

    def remove_release(self, recipe: Publishing, location: str, manifest: Manifest) -> str | None:
        """Raises InputError, since this store is read-only.

        A writable subclass overrides this to delete the release and its gate scores.
        """
        raise _read_only_error(location)

    def histories(self, recipe: Publishing, releases: Mapping[str, Manifest]) -> list[History]:
        """Raises InputError, since this store is read-only.

        A writable subclass returns the history of each `latest` that may lead to `releases`. Only
        the store that writes those links knows where they all lie.
        """
        raise _read_only_error(recipe.output)

    def check_output(self, template: str) -> None:
        """Accepts any output URL without making a request.

        Only a write could show a fault, and a run with nothing to build must not write.
        """

    def probe(self, template: str) -> None:
        """Does nothing, unless a subclass overrides it to test the store with a write.

        Such a subclass also sets `needs_probe`, so that a run calls this before it builds.
        """

    def recover(self, recipe: Publishing) -> None:
        """Does nothing, unless a subclass overrides it to finish a killed run's deletions."""

    def release_at(self, location: str) -> Manifest | None:
        """Returns the manifest under a prefix, or None if it has none. Raises if it is damaged."""
        record = find_object(f"{location}/{MANIFEST}")
        return read_manifest(record) if record else None

    def releases(self, output: str, *, is_strict: bool) -> dict[str, Manifest]:
        """Returns the manifest of each release whose URL matches a recipe's `output`, by URL.

        Placeholders such as `{id}` match anything. A manifest that cannot be read always raises,
        whatever `is_strict` says.
        """
        locations = glob_objects(output_pattern(output))
        return {location: found for location in locations if (found := self.release_at(location))}

    def check_latest(self, link: str) -> None:
        """Raises InputError if anything but a `latest` pointer object is at the URL `link`."""
        self.pointer.read(link)

    def open_latest(self, link: str) -> AbstractContextManager[Pointer]:
        """Reads the `latest` object at `link`, and returns a context that yields it to repoint.

        No lock is taken: repointing succeeds only if the object is unchanged since this read.
        """
        return contextlib.nullcontext(self.pointer.read(link))

    def live_at(self, link: str) -> Manifest | None:
        """Returns the manifest of the release that the `latest` at `link` points at, or None."""
        return self.pointer.read(link).current

    def read_latest(self, link: str) -> tuple[History, Manifest | None]:
        """Returns the recorded targets of the `latest` at `link`, and its release's manifest.

        The manifest is None if no release is live. Both come from one read of `latest`.
        """
        pointer = self.pointer.read(link)
        return pointer.history, pointer.current

    def recorded_link(self, location: str, relative: str) -> str:
        """Returns the URL of the `latest` that the release at `location` records as `relative`."""
        return join_url(location, relative)

    def links_in(self, folder: str) -> list[str]:
        """Lists the URLs of the `latest` pointer objects directly under the prefix `folder`."""
        return pointers_in(folder)


STORE: Store = ObjectStore()


def pointers_in(folder: str) -> list[str]:
    """Lists the URLs of the `latest` pointer objects directly under the prefix `folder`.

    An object that cannot be read raises an error, so that no pointer is missed.
    """
    return [link for link, content in read_objects(folder, read_pointer).items() if content]


@contextlib.contextmanager
def local_staging(template: str, root: str | None) -> Iterator[Path]:
    """Yields an empty, locked folder on a disk, in which to build a release before its upload.

    Args:
        template: The output URL. Runs with the same one take turns.
        root: Where to make the folder. With None, it lies in weightship's cache.
    """
    # Not the temporary folder, which is often held in memory.
    with workspace(Path(root or cache_folder() / "staging"), template) as folder:
        (folder / "release").mkdir()
        yield folder / "release"


def _read_only_error(url: str) -> InputError:
    """Returns the error for an attempt to write to a URL that weightship only reads."""
    return InputError(f"Cannot write to {url}: weightship only reads from such URLs.")
