"""The `latest` symlink on a disk: moving it, its history, and finding the links to a release.

The history of a link lies beside it, in `.NAME.history.json`. No file system lists the links that
lead to a folder, yet `keep` and `overwrite` must know them. So weightship notes each distant link
that it sets in `.NAME.links` beside the release, and searches nearby folders for the rest.
"""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from weightship.errors import InputError
from weightship.recipe.publishing import Publishing
from weightship.release.destinations.lookup import release_at
from weightship.release.manifest import Manifest
from weightship.release.output import folder_above_placeholders, latest_link
from weightship.release.promotion.history import (
    History,
    Move,
    history_as_json,
    history_ending_with,
    parse_history,
)
from weightship.release.writing import write_file
from weightship.storage.disk_writes import draft_of, sync
from weightship.storage.files import LocalFile
from weightship.storage.text import json_file, read_json
from weightship.storage.workspace import workspace


@dataclass(frozen=True)
class LockedLink:
    """A `Latest` on a disk, which this process has locked.

    Attributes:
        path: The symbolic link, which need not exist yet.
        scratch: A folder on the same disk, for drafts of the link and of its history.
    """

    path: Path
    scratch: Path
    target: str | None
    current: Manifest | None
    history: History

    @property
    def is_foreign(self) -> bool:
        """Whether the link leads to something that is not a release."""
        return self.target is not None and self.current is None

    def move_to(self, release: str, history: History, move: Move) -> bool:
        """Points the link at the folder `release`, and saves `history` plus `move` as its history.

        `move` is the record of this change of target. A link far from the release is also listed in
        `.NAME.links` beside it. Readers see the old release or the new one, never neither. It
        always returns True, since the lock keeps other runs from changing the link. Raises
        InputError if the release has gone.
        """
        folder = Path(release).resolve()
        with lock_release(folder):
            found = release_at(folder)
            if found is None or found.id != move.id:
                raise InputError(f"{release} was removed or replaced just now.")
            _note_link(folder, found, self.path)
            # Saved first, so that an unrecorded rollback is remembered even if this run dies now.
            self._save_history(history)
            with draft_of(self.path, folder=self.scratch) as draft:
                # Relative, because hosts may mount a shared disk at different paths.
                draft.symlink_to(os.path.relpath(folder, self.path.parent.resolve()))
            self._save_history((*history, move))
        return True

    def amend(self, history: History) -> bool:
        """Replaces the link's history, and returns True, since the lock keeps other runs away."""
        self._save_history(history)
        return True

    def _save_history(self, history: History) -> None:
        """Replaces the link's history file in one step, and syncs its folder."""
        with draft_of(_history_path(self.path), folder=self.scratch) as draft:
            write_file(draft, json_file("history", history_as_json(history)))
        sync(self.path.parent)


@contextlib.contextmanager
def open_link(link: Path) -> Iterator[LockedLink]:
    """Locks a `latest` symlink, waiting if need be, and yields its target, release and history."""
    check_link(link)
    with workspace(link.parent, f"link {link.name}") as scratch:
        target = str(link.resolve()) if link.exists() else None
        yield LockedLink(link, scratch, target, release_at(link), read_history(link))


def check_link(link: Path) -> None:
    """Raises InputError if the path exists and is no link, or if its history is damaged."""
    if os.path.lexists(link) and not link.is_symlink():
        raise InputError(
            f"latest names {link}, which is not a link, so it is never replaced.\n"
            "Choose another path, or move it away yourself."
        )
    read_history(link)


def history_of(link: Path) -> History:
    """Returns a `latest` symlink's changes of target, oldest first, without taking its lock.

    If the last change went unrecorded, as when the link was set with `ln`, it is added.
    """
    return history_ending_with(read_history(link), release_at(link))


def read_history(link: Path) -> History:
    """Reads a `latest` symlink's changes of target from its history file, or () if it has none.

    The last change may be unrecorded, as when the link was set with `ln`.
    """
    record = _history_path(link)
    return parse_history(read_json(LocalFile(record)), str(record)) if record.exists() else ()


@contextlib.contextmanager
def lock_release(release: Path) -> Iterator[Path]:
    """Locks a release against being replaced, removed or linked to. Yields a scratch folder."""
    with workspace(release.parent, f"release {release.name}") as scratch:
        yield scratch


def links_around(recipe: Publishing, releases: Mapping[Path, Manifest]) -> set[Path]:
    """Returns the existing symlinks that may lead to one of `releases`.

    They are the recipe's `latest`, each link that weightship has set to one of the releases, and
    any symlink in the folders near the releases or the recipe.
    """
    root = folder_above_placeholders(recipe.output)
    links = {Path(link)} if (link := latest_link(recipe)) else set()
    for path, manifest in releases.items():
        links |= {*recorded_links(path, manifest.latest), *_noted_links(path)}
    near = {root.parent, *_list_folder(root.parent, links=False), Path(recipe.folder)}
    near |= {path.parent for path in (*releases, *links)}
    links |= {link for folder in near for link in _list_folder(folder, links=True)}
    return {link for link in links if link.is_symlink()}


def links_leading_to(release: Path, links: Iterable[Path]) -> list[Path]:
    """Returns those of the links that lead to the release's folder, or to a file in it."""
    folder = os.path.realpath(release)
    return sorted(link for link in links if Path(os.path.realpath(link)).is_relative_to(folder))


def links_in(folder: Path) -> list[Path]:
    """Lists the symlinks directly in a folder, or none if the folder does not exist.

    Raises InputError if the folder cannot be listed for any other reason.
    """
    try:
        return sorted(path for path in folder.iterdir() if path.is_symlink())
    except FileNotFoundError:
        return []
    except OSError as error:
        raise InputError(f"Cannot list {folder}: {error.strerror}.") from error


def recorded_links(path: Path, relative: str | None) -> list[Path]:
    """Returns the two paths that a manifest's `latest`, given as `relative`, may stand for.

    One starts from the release's `path` as written and one from its real path, because the recipe
    and a person may have come to the release through different symlinks. The list is empty if
    `relative` is None.
    """
    if relative is None:
        return []
    return [Path(os.path.normpath(start / relative)) for start in (path, path.resolve())]


def links_note_path(release: Path) -> Path:
    """Returns the path of `.NAME.links`, which lists links to `release` from other folders."""
    return release.with_name(f".{release.name}.links")


def _note_link(release: Path, manifest: Manifest, link: Path) -> None:
    """Adds `link` to the `.NAME.links` file beside `release`, so that clean-up finds the link.

    Nothing is written if the link is listed already, lies beside the release, or is the `latest`
    that `manifest` records.
    """
    link = link.parent.resolve() / link.name
    known = (*recorded_links(release, manifest.latest), *_noted_links(release))
    if link.parent != release.parent and link not in known:
        with links_note_path(release).open("ab") as note:
            note.write(os.fsencode(os.path.relpath(link, release.parent)) + b"\0")
        sync(links_note_path(release))


def _noted_links(release: Path) -> list[Path]:
    """Returns the symlinks listed in `.NAME.links` beside `release`, which were once set to it.

    They may point elsewhere by now.
    """
    folder, note = release.parent.resolve(), links_note_path(release)
    names = note.read_bytes().split(b"\0") if note.exists() else []
    return [Path(os.path.normpath(folder / os.fsdecode(name))) for name in names if name]


def _list_folder(folder: Path, *, links: bool) -> Iterator[Path]:
    """Yields a folder's symlinks if `links` is set, or else its subfolders. Errors are ignored."""
    with contextlib.suppress(OSError), os.scandir(folder) as scan:  # Another user's, perhaps.
        for entry in scan:
            if entry.is_symlink() if links else entry.is_dir(follow_symlinks=False):
                yield Path(entry.path)


def _history_path(link: Path) -> Path:
    """Returns the path of `.NAME.history.json`, which records where `link` has pointed."""
    return link.with_name(f".{link.name}.history.json")
