"""Where links in an input lead. One can pull any file of the machine into a release."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from weightship.errors import InputError, listed
from weightship.storage.folders import Folder, LocalFolder

# The Hub's cache, DVC and git-annex keep a file under its digest.
_DIGEST = re.compile(r"(.*--)?[0-9a-f]{30,}(\.\w+)?")


def outside_target(folder: Folder, path: str) -> Path | None:
    """Where links take a path, if that is neither in the folder nor in a store of digests."""
    if not isinstance(folder, LocalFolder):
        return None
    target = Path(os.path.realpath(folder.path / path))
    is_inside = target.is_relative_to(os.path.realpath(folder.path))
    return None if is_inside or _DIGEST.fullmatch(target.name) else target


def refuse_foreign(folder: Folder, paths: Iterable[str], hint: str) -> None:
    """A file outside is taken only under the name that it has there, as in a folder of links."""
    targets = {path: outside_target(folder, path) for path in paths}
    if strays := [f"{p} -> {to}" for p, to in targets.items() if to and to.name != Path(p).name]:
        raise InputError(
            f"{folder.label} has links that would publish a file from outside it:"
            f"{listed(strays)}\n{hint}"
        )


def is_link(folder: Folder, path: str) -> bool:
    return isinstance(folder, LocalFolder) and (folder.path / path).is_symlink()
