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
        """Returns the release's path or URL: the output template with `release_id` for `{id}`."""

    def existing(self, release_id: str) -> Manifest | None:
        """Returns the manifest at the location where `release_id` would be published, or None.

        None means that the location is free. Raises InputError if anything but a release is there.
        """

    def lock_existing(self, release_id: str) -> AbstractContextManager[object]:
        """Returns a context that locks the folder where `release_id` would be published, if any.

        No other run can then link to it or remove it. A store that never replaces a release locks
        nothing.
        """

    def dependents(
        self, release_id: str, existing: Manifest, recipe: Publishing
    ) -> Dependents | None:
        """Returns the links to the `existing` release, and the files that a person added to it.

        Returns None if this kind of store never replaces a release.
        """

    def commit(self, manifest: Manifest) -> Manifest | None:
        """Publishes the staged files in one step, and returns the manifest that is now there.

        Returns None if another run got there first. The files are `manifest.every_file`. A store
        that cannot rename a folder writes release.json last, since that makes it a release.
        """


class Latest(Protocol):
    """A `latest` link as it was when it was opened. It need not exist yet."""

    @property
    def target(self) -> str | None:
        """The real path or the URL that the link leads to, or None if it leads nowhere."""

    @property
    def current(self) -> Manifest | None:
        """The manifest of the release that the link leads to, or None if it leads to none."""

    @property
    def is_foreign(self) -> bool:
        """Whether somebody has pointed the link at something that is not a release."""

    @property
    def history(self) -> History:
        """The link's recorded changes of target, oldest first.

        The last change may be unrecorded, as when the link was set with `ln`.
        """

    def move_to(self, release: str, history: History, move: Move) -> bool:
        """Points the link at the location `release`, with `history` plus `move` as its history.

        `move` is the record of this change of target. Returns True on success, and False if another
        run has changed the link meanwhile. The caller then opens it anew.
        """

    def amend(self, history: History) -> bool:
        """Replaces the link's history in one step, and leaves its target as it is.

        Returns False if another run has changed the link meanwhile, as `move_to` does.
        """


class Store(Protocol):
    """A kind of storage that holds releases, their `latest` links, and records beside both.

    An `output` is a recipe's, with its placeholders. In a `template`, only `{id}` is left.

    Attributes:
        needs_probe: Whether a run has to call `probe` before it builds a release.
    """

    needs_probe: bool

    def put(self, location: str, content: bytes) -> None:
        """Writes a small file atomically. If two runs write it at once, either content may stay."""

    def release_at(self, location: str) -> Manifest | None:
        """Returns the manifest of the release at a location, or None if none is there."""

    def releases(self, output: str, *, is_strict: bool) -> dict[str, Manifest]:
        """Returns the manifest of each release that matches a recipe's `output`, by location.

        Placeholders such as `{id}` match anything, and links such as `latest` are skipped. With
        `is_strict`, a release.json that cannot be opened must raise an error, and not be skipped.
        """

    def check_output(self, template: str) -> None:
        """Raises InputError if no release can be published at the output `template`.

        Every run calls this, even one with nothing to build, so it must leave nothing behind.
        """

    def probe(self, template: str) -> None:
        """Makes a test write near the output `template`, and raises if publishing there is unsafe.

        An example is an S3 server that ignores conditional writes.
        """

    def recover(self, recipe: Publishing) -> None:
        """Finishes or undoes a killed run's half-done replacement or deletion of a release."""

    def open_destination(
        self, template: str, staging: str | None
    ) -> AbstractContextManager[Destination]:
        """Returns a context that yields a `Destination`, to build and publish one release.

        Args:
            template: The recipe's `output`, with all but `{id}` filled in.
            staging: The recipe's `staging`: the local folder in which a remote store builds.
        """

    def remove_release(self, recipe: Publishing, location: str, manifest: Manifest) -> str | None:
        """Deletes a release and its gate scores, unless it is linked to or a person added a file.

        Returns a sentence for the user that says whether it was removed or kept, or None if another
        run has removed it meanwhile.
        """

    def check_latest(self, link: str) -> None:
        """Raises InputError if a `latest` cannot be kept at `link`, or something else is there."""

    def open_latest(self, link: str) -> AbstractContextManager[Latest]:
        """Returns a context in which the `latest` at `link` can be read and repointed."""

    def live_at(self, link: str) -> Manifest | None:
        """Returns the manifest of the release that `link` leads to, or None. It takes no lock."""

    def read_latest(self, link: str) -> tuple[History, Manifest | None]:
        """Returns the recorded targets of a `latest`, and the live release's manifest or None.

        The targets come oldest first. No lock is taken.
        """

    def recorded_link(self, location: str, relative: str) -> str:
        """Returns the location of a release's `latest`, which its manifest stores as `relative`.

        `relative` starts from the release's folder, `location`.
        """

    def links_in(self, folder: str) -> list[str]:
        """Lists the links, such as `latest`, that lie directly in a folder.

        A folder that may not be listed raises an error, so that no link is missed.
        """

    def histories(self, recipe: Publishing, releases: Mapping[str, Manifest]) -> list[History]:
        """Returns the past and present targets of each link that may lead to `releases`."""


def store_for(location: Path | str) -> Store:
    """Returns the store that holds a path or URL.

    A URL at which weightship cannot publish, such as https://, gets a store that reads, and refuses
    to write.
    """
    text, module = str(location), "disk"
    if is_url(text):
        # With a slash, so that a bucket's own URL counts as lying inside it.
        module = text.partition("://")[0] if output_root(f"{text}/") else "object_store"
    # By name, since the stores are built on modules that call this function.
    return importlib.import_module(f"{__package__}.{module}").STORE
