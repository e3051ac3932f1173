"""Tests, lists and opens paths and store URLs alike, treating a missing one as no error.

A `path` here is an absolute path on a disk or the URL of an object or prefix. To open what a user
named, with an error if that is missing, see `locate`.
"""

import contextlib
import glob
import os
import re
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from weightship.errors import InputError
from weightship.references import is_url
from weightship.storage.files import File, LocalFile


def is_path_or_url(reference: str) -> bool:
    """Tells whether a resolved reference is an absolute path or a URL, rather than a Hub id."""
    return reference.startswith("/") or is_url(reference)


def output_root(location: str) -> str | None:
    """Returns "/" for a path, or the root of a URL's bucket, such as "s3://bucket/".

    Returns None for a URL at which weightship cannot publish: a bare bucket name, or a scheme with
    no module of its name in `release.destinations`. That module is not imported. A release and its
    `latest` need the same root, since each names the other by a relative path.
    """
    if not is_url(location):
        return "/"
    bucket = re.match(r"(\w+)://[^/]+/", location)
    has_store = bucket and find_spec(f"weightship.release.destinations.{bucket[1]}")
    return bucket[0] if bucket and has_store else None


def local_path(path: str) -> Path | None:
    """Returns the path as a `Path` on this machine, or None if it is a URL."""
    return None if is_url(path) else Path(path)


def resolve_links(path: Path | str) -> str:
    """Resolves every symbolic link in a path. A URL has none, and is returned as it is."""
    return str(path) if is_url(str(path)) else os.path.realpath(path)


def link_target(path: str) -> str:
    """Returns the real path of a symbolic link. Any other path is returned as it was written."""
    return resolve_links(path) if Path(path).is_symlink() else path


def exists(path: str) -> bool:
    """Tells whether a file, folder, link, object or non-empty prefix is at a path or URL.

    A broken link counts as existing.
    """
    if not is_url(path):
        return os.path.lexists(path)
    from weightship.storage.objects import ObjectFolder

    return file_at(path) is not None or not ObjectFolder(path).is_empty


def file_at(path: str) -> File | None:
    """Opens the file or object at the path. Returns None if none is there.

    On a disk, a file that cannot be opened gives None too.
    """
    if is_url(path):
        from weightship.storage.objects import find_object

        return find_object(path)
    with contextlib.suppress(InputError):
        return LocalFile(Path(path))
    return None


def glob_paths(pattern: str) -> list[str]:
    """Returns the paths or URLs that match a glob pattern. Only on a disk does `**` span levels."""
    if is_url(pattern):
        from weightship.storage.objects import glob_objects

        return glob_objects(pattern)
    return glob.glob(pattern, recursive=True)  # noqa: PTH207 - Path.glob takes no absolute pattern


def list_folder(folder: str) -> list[str]:
    """Returns the paths of the files and folders directly in a folder, except for hidden ones.

    A folder that is missing or may not be listed gives an empty list.
    """
    with contextlib.suppress(InputError):  # Access to a checkpoint may not cover its parent.
        return glob_paths(f"{glob.escape(folder)}/*")
    return []


def last_write_time(path: str, is_counted: Callable[[str], bool] = lambda name: True) -> float:
    """Returns when a file or folder was last written to, in seconds since the epoch.

    A folder's time is the latest among its contents, two levels deep. Zero means that nothing was
    found.

    Args:
        is_counted: Tells from the name of an entry in the folder whether its time is considered.
    """
    times = [0.0]
    if is_url(path):
        from weightship.storage.objects import ObjectFolder

        folder = ObjectFolder(path)
        for each in (folder, *map(folder.subfolder, folder.folders)):
            times += (each.open(name).written_at for name in filter(is_counted, each.files))
        file = file_at(path) if folder.is_empty else None
        return file.written_at if file else max(times)
    with contextlib.suppress(OSError):  # A trainer may have deleted it just now.
        local = Path(path)
        files = [each for each in (*local.glob("*"), *local.glob("*/*")) if is_counted(each.name)]
        times += (file.stat().st_mtime for file in (files if local.is_dir() else [local]))
    return max(times)
