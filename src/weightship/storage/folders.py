"""Defines `Folder`, a listing of input files, and `Location`, a folder or one file in it.

The folder on a disk is here. Those in object stores and on the Hub are in `objects` and `hub`.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from itertools import filterfalse
from pathlib import Path

from weightship.errors import InputError
from weightship.storage.files import File, LocalFile


class Folder(ABC):
    """One level of a folder on a disk, in a Hub repository or in an object store.

    The folder is listed once, when the object is made.

    Attributes:
        label: The path, id or URL, for messages.
        files: The names of its files, sorted.
        folders: The names of its subfolders, sorted.
        commit: The Hub commit, or None if the folder is not on the Hub.
    """

    label: str
    files: tuple[str, ...]
    folders: tuple[str, ...]
    commit: str | None = None

    @abstractmethod
    def open(self, name: str) -> File:
        """Opens the file of this name, which lies directly in the folder."""

    @abstractmethod
    def subfolder(self, name: str) -> "Folder":
        """Returns the `Folder` for the subfolder `name`, which lies directly in this one."""

    def find(self, path: str) -> "Location | None":
        """Returns the location of the file at a relative path, or None if there is no such file."""
        name, _, rest = path.partition("/")
        if rest:
            return self.subfolder(name).find(rest) if name in self.folders else None
        return Location(self, name) if name in self.files else None

    def walk(
        self, depth: int = 8, skip: Callable[[str], bool] = lambda name: False
    ) -> dict[str, "Location"]:
        """Returns the location of every file below this folder, by relative path.

        Args:
            depth: How many levels of subfolders are allowed. More raise InputError, which ends a
                loop of symbolic links.
            skip: Tells from the name of a file or subfolder whether to leave it out.
        """
        if depth < 0:
            raise InputError(f"{self.label} is nested too deeply; is a link pointing at a parent?")
        found = {name: Location(self, name) for name in filterfalse(skip, self.files)}
        for name in filterfalse(skip, self.folders):
            inner = self.subfolder(name).walk(depth - 1, skip)
            found |= {f"{name}/{path}": location for path, location in inner.items()}
        return found


@dataclass(frozen=True)
class Location:
    """What a user pointed at: a folder, or one file in it.

    Attributes:
        file: The file's name in `folder`, or None if the folder itself is meant.
    """

    folder: Folder
    file: str | None = None

    @property
    def label(self) -> str:
        """The path, id or URL of the file or folder, for messages."""
        return self.folder.label if self.file is None else f"{self.folder.label}/{self.file}"

    def open(self) -> File:
        """Opens the file. Raises InputError if the location is a folder."""
        if self.file is None:
            raise InputError(f"{self.label} is a folder, where a file is needed.")
        return self.folder.open(self.file)


class LocalFolder(Folder):
    """A folder on a disk. A symbolic link in it counts as the file or folder that it points to."""

    def __init__(self, path: Path) -> None:
        """Lists the folder at `path`. Raises InputError if it cannot be listed."""
        self.label = str(path)
        self.path = path
        try:
            with os.scandir(path) as scan:
                is_folder = {entry.name: entry.is_dir() for entry in scan}
        except OSError as error:
            raise InputError(f"Cannot list {path}: {error.strerror}.") from error
        self.files = tuple(sorted(name for name in is_folder if not is_folder[name]))
        self.folders = tuple(sorted(name for name in is_folder if is_folder[name]))

    def open(self, name: str) -> File:
        """Opens a file in the folder, which stays readable even if it is deleted later."""
        return LocalFile(self.path / name)

    def subfolder(self, name: str) -> Folder:
        """Returns the subfolder `name`. Raises InputError if it is missing or may not be listed."""
        return LocalFolder(self.path / name)
