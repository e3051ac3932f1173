"""A look at a path or a URL, alike on a disk and in a store. What is not there is no error."""

import contextlib
import glob
import os
from collections.abc import Callable
from pathlib import Path

from weightship.errors import InputError
from weightship.references import is_url
from weightship.storage.files import File, LocalFile


def is_place(reference: str) -> bool:
    """Whether it is an absolute path or a URL, and so no Hub id."""
    return reference.startswith("/") or is_url(reference)


def local_path(place: str) -> Path | None:
    """Returns the place as a path on this machine, or None if it is a URL."""
    return None if is_url(place) else Path(place)


def real_place(place: Path | str) -> str:
    """Resolves every link in a path. A URL has none."""
    return str(place) if is_url(str(place)) else os.path.realpath(place)


def link_target(place: str) -> str:
    """Returns the real path of a link. Any other place stays as it was written."""
    return real_place(place) if Path(place).is_symlink() else place


def exists(place: str) -> bool:
    if not is_url(place):
        return os.path.lexists(place)
    from weightship.storage.objects import StoreFolder

    return file_at(place) is not None or not StoreFolder(place).is_empty


def file_at(place: str) -> File | None:
    if is_url(place):
        from weightship.storage.objects import find_object

        return find_object(place)
    with contextlib.suppress(InputError):
        return LocalFile(Path(place))
    return None


def matching(pattern: str) -> list[str]:
    if is_url(pattern):
        from weightship.storage.objects import matches

        return matches(pattern)
    return glob.glob(pattern, recursive=True)  # noqa: PTH207 - Path.glob takes no absolute pattern


def inside(folder: str) -> list[str]:
    """Its files and folders, but for hidden ones."""
    with contextlib.suppress(InputError):  # Leave to read a checkpoint need not extend to these.
        return matching(f"{glob.escape(folder)}/*")
    return []


def last_write(place: str, counts: Callable[[str], bool] = lambda name: True) -> float:
    """Of a file; or of the files, two levels deep, whose name counts. Zero if there is none."""
    times = [0.0]
    if is_url(place):
        from weightship.storage.objects import StoreFolder

        folder = StoreFolder(place)
        for each in (folder, *map(folder.subfolder, folder.folders)):
            times += (each.open(name).written_at for name in filter(counts, each.files))
        file = file_at(place) if folder.is_empty else None
        return file.written_at if file else max(times)
    with contextlib.suppress(OSError):  # Rotated away just now.
        path = Path(place)
        files = [each for each in (*path.glob("*"), *path.glob("*/*")) if counts(each.name)]
        times += (file.stat().st_mtime for file in (files if path.is_dir() else [path]))
    return max(times)
