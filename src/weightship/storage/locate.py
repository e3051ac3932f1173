"""Turns what a user typed (a path, a Hub id or a URL) into a `Location` that can be read.

The modules for the Hub and for object stores are imported only when a reference needs them.
"""

import difflib
import glob
import os
from pathlib import Path

from weightship.errors import InputError, NotThere, listed
from weightship.references import HUB_SCHEME, is_hub_id, is_url, parent_of, path_or_hub_id
from weightship.storage.files import File
from weightship.storage.folders import Folder, LocalFolder, Location

_MAX_SUGGESTIONS = 3


def locate(text: str) -> Location:
    """Resolves a path, an object store URL or a Hub id to a `Location` that can be read.

    Relative paths start at the working folder. `hf://` marks a Hub id even where a local folder has
    the same name. Raises InputError if `text` names nothing.
    """
    hub_id = text.removeprefix(HUB_SCHEME)
    reference = hub_id if hub_id != text and is_hub_id(hub_id) else path_or_hub_id(text, Path.cwd())
    if is_url(reference):
        from weightship.storage.objects import locate_in_store

        return locate_in_store(reference)
    if not reference.startswith("/"):
        from weightship.storage.hub import open_repository

        return Location(open_repository(reference))
    path = Path(reference)
    if os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises on a name that is too long
        return Location(LocalFolder(path))
    if not os.path.lexists(path):
        raise NotThere(f"{path} does not exist.{suggest_paths(reference)}")
    return Location(LocalFolder(path.parent), path.name)


def files_at(text: str) -> list[File]:
    """Opens the file that a path, URL or Hub id names, or every file below it if it is a folder.

    Raises InputError if subfolders are nested more than eight deep.
    """
    location = locate(text)
    inside = [location] if location.file is not None else location.folder.walk().values()
    return [each.open() for each in inside]


def folder_above(folder: Folder) -> Folder | None:
    """Returns a folder's parent, or None for a Hub folder or a parent that cannot be listed.

    A folder directly under "/", and a bucket, give None too.
    """
    above = parent_of(folder.label)
    try:
        return None if folder.commit or not above else locate(above).folder
    except InputError:  # The root of a store, or a folder that may be passed but not listed.
        return None


def suggest_paths(reference: str) -> str:
    """Suggests up to three existing paths for a misspelt path or glob, as lines to end a message.

    Returns "" if no name is similar, or if the reference is not an absolute path.
    """
    path = Path(reference)
    if is_url(reference) or not path.is_absolute():
        return ""
    # The misspelling is in the first part of the path that matches nothing.
    missing = next((p for p in (*path.parents[::-1], path) if not _existing_paths(str(p))), path)
    siblings = [
        os.path.join(folder, name)  # noqa: PTH118
        for folder in _existing_paths(str(missing.parent))[:100]
        for name in glob.glob("*", root_dir=folder)  # noqa: PTH207
    ]
    close = difflib.get_close_matches(
        missing.name, {Path(each).name for each in siblings}, _MAX_SUGGESTIONS
    )
    found = [each for name in close for each in siblings if Path(each).name == name]
    return f"\nThe nearest names:{listed(found, _MAX_SUGGESTIONS)}" if found else ""


def _existing_paths(pattern: str) -> list[str]:
    """Returns the path itself if it exists, and otherwise the paths that match it as a glob."""
    return [pattern] if os.path.lexists(pattern) else glob.glob(pattern)  # noqa: PTH207
