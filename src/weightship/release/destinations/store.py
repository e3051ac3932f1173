"""The interfaces that each kind of store implements, and `store_for`, which finds the right one.

A location is an absolute path or a URL. To add a store, write a module in this package that is
named after its URL scheme and holds a `STORE`. Nothing lists it.
A store of objects extends `ObjectStore`, which does all the reading. How a store keeps runs apart,
by locks or by conditional writes, is its own matter.
"""

import importlib
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from weightship.recipe.publishing import Publishing
from weightship.references import is_url
from weightship.release.manifest import Manifest
from weightship.release.promotion.history import History, Move
from weightship.storage.paths import output_root


@dataclass(frozen=True)
class Dependents:
    """What else would be affected if a release were replaced.

    Attributes:
        added_files: The files that a person has added to the release's folder.
        links: The links that lead to the release.
    """

    added_files: Sequence[str]
    links: Sequence[Path]


class Destination(Protocol):
    """An output that a run has opened, to build one release and put it there."""

    @property
    def staging(self) -> Path:
        """An empty folder on a disk, in which to build the release."""

    def path(self, release_id: str) -> Path | str:
        """Returns the location that the release with this id has at this output."""

    def existing(self, release_id: str) -> Manifest | None:
        """Returns the release that lies where this one would go. Raises if anything else does."""

    def lock_existing(self, release_id: str) -> AbstractContextManager[object]:
        """Keeps other runs from linking to or removing the release that this one may replace."""

    def dependents(
        self, release_id: str, existing: Manifest, recipe: Publishing
    ) -> Dependents | None:
        """Returns what depends on the existing release, or None if it can never be replaced."""

    def commit(self, manifest: Manifest) -> Manifest | None:
        """Publishes the staged files in one step, and returns the manifest that is now there.

        Returns None if another run got there first.
        """


class Latest(Protocol):
    """A `latest` link as it was when it was opened. It need not exist yet."""

    @property
    def target(self) -> str | None:
        """The real path or the URL that the link leads to, or None if it leads nowhere."""

    @property
    def current(self) -> Manifest | None:
        """The release at the target, if there is one."""

    @property
    def is_foreign(self) -> bool:
        """Whether somebody has pointed the link at something that is not a release."""

    @property
    def history(self) -> History:
        """The moves as they were recorded, which may lack the one to the current release."""

    def move_to(self, release: str, history: History, move: Move) -> bool:
        """Points the link at a release, and records `move` after `history`.

        Returns False if another run has moved the link meanwhile. The caller then opens it anew.
        """


class Store(Protocol):
    """A kind of storage that holds releases, their `latest` links, and records beside both.

    An `output` is a recipe's, with its placeholders. In a `template`, only `{id}` is left.

    Attributes:
        needs_probe: Whether a run has to call `probe` before it builds a release.
    """

    needs_probe: bool

    def put(self, location: str, content: bytes) -> None:
        """Writes a small record in one step. If another run does so too, either record stays."""

    def release_at(self, location: str) -> Manifest | None:
        """Returns the manifest of the release at a location, or None if none is there."""

    def releases(self, output: str, *, is_strict: bool) -> dict[str, Manifest]:
        """Returns the manifests of the releases that match an output, by location, without links.

        With `is_strict`, it must raise where it may have missed one.
        """

    def check_output(self, template: str) -> None:
        """Refuses an output that cannot work. Every run calls this, so it leaves no trace."""

    def probe(self, template: str) -> None:
        """Refuses a store that cannot take a release safely, by writing to it."""

    def recover(self, recipe: Publishing) -> None:
        """Finishes or undoes a replacement or removal that a killed run left half done."""

    def open_destination(
        self, template: str, staging: str | None
    ) -> AbstractContextManager[Destination]:
        """Opens an output for one release. `staging` is the recipe's key of that name."""

    def remove_release(self, recipe: Publishing, location: str, manifest: Manifest) -> str | None:
        """Removes a release and its scores, unless a link leads to it or a file was added to it.

        Returns a note that says which happened, or None if another run was quicker.
        """

    def check_latest(self, link: str) -> None:
        """Refuses a `latest` that cannot work, or that would replace something else."""

    def open_latest(self, link: str) -> AbstractContextManager[Latest]:
        """Opens a link in order to move it."""

    def live_at(self, link: str) -> Manifest | None:
        """Returns the release that a link leads to, without waiting for any other run."""

    def read_latest(self, link: str) -> tuple[History, Manifest | None]:
        """Returns a link's recorded moves and its release, without waiting for any other run."""

    def recorded_link(self, location: str, relative: str) -> str:
        """Returns the link that the release at `location` records as the path `relative`."""

    def links_in(self, folder: str) -> list[str]:
        """Lists the links that lie directly in a folder. It raises rather than miss one."""

    def histories(self, recipe: Publishing, releases: Mapping[str, Manifest]) -> list[History]:
        """Returns the history of every link that may lead to one of these releases."""


def store_for(location: Path | str) -> Store:
    """Returns the store that holds a path or URL.

    A URL whose scheme is only for inputs gets a store that reads, and refuses to write.
    """
    text, module = str(location), "disk"
    if is_url(text):
        # With a slash, so that a bucket's own URL counts as lying inside it.
        module = text.partition("://")[0] if output_root(f"{text}/") else "object_store"
    # By name, since the stores are built on modules that call this function.
    return importlib.import_module(f"{__package__}.{module}").STORE
