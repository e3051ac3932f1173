"""From what a user typed (a path or a Hub id) to a location that can be read."""

import os
import re
from pathlib import Path

from weightship.errors import InputError
from weightship.storage.folders import LocalFolder, Location

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@[\w./-]+)?", re.ASCII)
_FILE_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".safetensors", ".json", ".jsonl", ".parquet")


def is_url(text: str) -> bool:
    return re.match(r"[a-z][a-z0-9+]+://", text) is not None


def absolute(text: str, folder: Path) -> str:
    """Anchors a path at `folder`, expanding `~`. Links are kept, and so are URLs."""
    if is_url(text):
        return text
    return os.path.abspath(folder / os.path.expanduser(text))  # noqa: PTH100, PTH111


def path_or_hub_id(text: str, folder: Path) -> str:
    """An absolute path, unless `text` reads as a Hub id and nothing on disk claims it."""
    if _HUB_ID.fullmatch(text) and not text.endswith(_FILE_SUFFIXES):
        owner = folder / text.split("/")[0]
        if not os.path.lexists(owner):
            return text
    return absolute(text, folder)


def locate(text: str) -> Location:
    """Finds a file, a folder or a Hub repository. Relative paths start at the working folder."""
    reference = path_or_hub_id(text, Path.cwd())
    if not reference.startswith("/"):
        from weightship.storage.hub import open_repository

        return Location(open_repository(reference))
    path = Path(reference)
    if os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises on a name that is too long
        return Location(LocalFolder(path))
    if not os.path.lexists(path):
        raise InputError(f"{path} does not exist.")
    return Location(LocalFolder(path.parent), path.name)
