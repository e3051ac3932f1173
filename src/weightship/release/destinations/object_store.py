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
from weightship.release.destinations.published import release_at
from weightship.release.destinations.store import Destination, Store
from weightship.release.manifest import Manifest, read_manifest
from weightship.release.output import ID_PLACEHOLDER, output_pattern
from weightship.release.promotion.history import History, Move, as_json, ids_in, parse_history
from weightship.storage.cache_folder import cache_folder
from weightship.storage.objects import StoreFolder, find_object, matches, read_each, read_pointer
from weightship.storage.release_files import MANIFEST
from weightship.storage.store import Outdated, bucket_and_key, joined
from weightship.storage.text import json_file
from weightship.storage.workspace import workspace


@dataclass(frozen=True)
class Pointer:
    """A `Latest` that is a small object, naming a release and all that it named before.

    This is one version of the object at `link`. With no `etag`, the object does not exist yet.
    """

    link: str
    etag: str | None = None
    target: str | None = None
    history: History = ()
    # Only weightship writes a pointer, so a target that is no release is one that was removed.
    is_foreign = False

    @classmethod
    def read(cls, link: str) -> Self:
        """Reads the current version. Raises if the object is no pointer."""
        while True:
            with contextlib.suppress(Outdated):
                file = find_object(link)
                content = file and read_pointer(file)
                break
        if file is None and StoreFolder(link).is_empty:
            return cls(link)
        if not (file and content and isinstance(content.get("history"), list)):
            raise InputError(
                f"latest names {link}, which is not a pointer, so it is never replaced.\n"
                "Choose another URL, or move it away yourself."
            )
        history = parse_history(content.get("moves", content["history"]), link)
        return cls(link, file.etag, joined(parent_of(link), content["points_to"]), history)

    @functools.cached_property
    def current(self) -> Manifest | None:
        return release_at(self.target) if self.target else None

    def move_to(self, release: str, history: History, move: Move) -> bool:
        raise _read_only(self.link)

    def content(self, release: str, moves: History, **further: str) -> bytes:
        """Returns the bytes of a version that points at `release`."""
        start, end = (f"/{bucket_and_key(url)[1]}" for url in (parent_of(self.link), release))
        content = {
            "points_to": posixpath.relpath(end, start),
            "history": ids_in(moves),
            "moves": as_json(moves),
        }
        return json_file(self.link, content | further).read()


@dataclass(frozen=True)
class ObjectDestination:
    """The part of a `Destination` that is the same wherever no release is ever replaced."""

    template: str
    staging: Path

    def path(self, release_id: str) -> str:
        return self.template.replace(ID_PLACEHOLDER, release_id)

    def holding(self, release_id: str) -> AbstractContextManager[object]:
        return contextlib.nullcontext()

    def dependents(self, release_id: str, existing: Manifest, recipe: Publishing) -> None:
        return None


class ObjectStore:
    """A `Store` that only reads, as it is for a URL whose scheme is for inputs alone.

    A subclass sets `pointer`, and overrides each method that raises here.
    """

    needs_probe = False
    pointer: type[Pointer] = Pointer

    def put(self, place: str, content: bytes) -> None:
        raise _read_only(place)

    def open_destination(
        self, template: str, staging: str | None
    ) -> AbstractContextManager[Destination]:
        raise _read_only(template)

    def remove_release(self, recipe: Publishing, place: str, manifest: Manifest) -> str | None:
        raise _read_only(place)

    def histories(self, recipe: Publishing, releases: Mapping[str, Manifest]) -> list[History]:
        """Raises, since only the store that sets pointers knows where they all lie."""
        raise _read_only(recipe.output)

    def check_output(self, template: str) -> None:
        """Does nothing: an up-to-date run leaves a store alone, and only writing tells more."""

    def probe(self, template: str) -> None:
        """Does nothing, unless a subclass sets `needs_probe` and overrides this."""

    def recover(self, recipe: Publishing) -> None:
        """Does nothing, unless a subclass removes releases in several steps."""

    def release_at(self, place: str) -> Manifest | None:
        record = find_object(f"{place}/{MANIFEST}")
        return read_manifest(record) if record else None

    def releases(self, output: str, *, is_strict: bool) -> dict[str, Manifest]:
        """Is always strict, since `release_at` raises on what it cannot read."""
        places = matches(output_pattern(output))
        return {place: found for place in places if (found := self.release_at(place))}

    def check_latest(self, link: str) -> None:
        self.pointer.read(link)

    def open_latest(self, link: str) -> AbstractContextManager[Pointer]:
        return contextlib.nullcontext(self.pointer.read(link))

    def live_at(self, link: str) -> Manifest | None:
        return self.pointer.read(link).current

    def read_latest(self, link: str) -> tuple[History, Manifest | None]:
        pointer = self.pointer.read(link)
        return pointer.history, pointer.current

    def recorded_link(self, place: str, relative: str) -> str:
        return joined(place, relative)

    def links_in(self, folder: str) -> list[str]:
        return pointers_in(folder)


STORE: Store = ObjectStore()


def pointers_in(folder: str) -> list[str]:
    """Lists the pointers that lie directly under a prefix. It raises rather than miss one."""
    return [link for link, content in read_each(folder, read_pointer).items() if content]


@contextlib.contextmanager
def local_staging(template: str, root: str | None) -> Iterator[Path]:
    """Yields an empty, locked folder on a disk, in which to build a release for this output."""
    # Not the temporary folder, which is often held in memory.
    with workspace(Path(root or cache_folder() / "staging"), template) as folder:
        (folder / "release").mkdir()
        yield folder / "release"


def _read_only(url: str) -> InputError:
    return InputError(f"Cannot write to {url}: weightship only reads from such URLs.")
