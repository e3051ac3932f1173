"""Finds the links that lead to a release on a disk. No file system lists them for us."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from weightship.errors import InputError
from weightship.recipe.publishing import Publishing
from weightship.release.manifest import Manifest
from weightship.release.output import fixed_root, latest_link
from weightship.storage.workspace import sync


def links_around(recipe: Publishing, releases: Mapping[Path, Manifest]) -> set[Path]:
    """The recipe's link, each that weightship has set to these releases, and any that lies near."""
    root = fixed_root(recipe.output)
    links = {Path(link)} if (link := latest_link(recipe)) else set()
    for path, manifest in releases.items():
        links |= {*recorded_links(path, manifest.latest), *_noted_links(path)}
    near = {root.parent, *_entries(root.parent, links=False), Path(recipe.folder)}
    near |= {path.parent for path in (*releases, *links)}
    links |= {link for folder in near for link in _entries(folder, links=True)}
    return {link for link in links if link.is_symlink()}


def leading_to(release: Path, links: Iterable[Path]) -> list[Path]:
    """Those that lead to the folder, or to a file in it."""
    folder = os.path.realpath(release)
    return sorted(link for link in links if Path(os.path.realpath(link)).is_relative_to(folder))


def links_in(folder: Path) -> list[Path]:
    """Lists the links that lie directly in a folder. It raises rather than miss one."""
    try:
        return sorted(path for path in folder.iterdir() if path.is_symlink())
    except FileNotFoundError:
        return []
    except OSError as error:
        raise InputError(f"Cannot list {folder}: {error.strerror}.") from error


def recorded_links(path: Path, relative: str | None) -> list[Path]:
    """Reads the `latest` that a release records both from its path and from its real path.

    The recipe and a person may have come to the release through different links.
    """
    if relative is None:
        return []
    return [Path(os.path.normpath(start / relative)) for start in (path, path.resolve())]


def note_link(release: Path, manifest: Manifest, link: Path) -> None:
    """Leaves a note beside a release, of a link that `links_around` would not find."""
    link = link.parent.resolve() / link.name
    known = (*recorded_links(release, manifest.latest), *_noted_links(release))
    if link.parent != release.parent and link not in known:
        with links_note(release).open("ab") as note:
            note.write(os.fsencode(os.path.relpath(link, release.parent)) + b"\0")
        sync(links_note(release))


def links_note(release: Path) -> Path:
    return release.with_name(f".{release.name}.links")


def _noted_links(release: Path) -> list[Path]:
    folder, note = release.parent.resolve(), links_note(release)
    names = note.read_bytes().split(b"\0") if note.exists() else []
    return [Path(os.path.normpath(folder / os.fsdecode(name))) for name in names if name]


def _entries(folder: Path, *, links: bool) -> Iterator[Path]:
    """Its links, or else its subfolders."""
    with contextlib.suppress(OSError), os.scandir(folder) as scan:  # Another user's, perhaps.
        for entry in scan:
            if entry.is_symlink() if links else entry.is_dir(follow_symlinks=False):
                yield Path(entry.path)
