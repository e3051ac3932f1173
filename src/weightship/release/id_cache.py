"""Remembers which id a set of input files gave, so that an up-to-date run reads no weights.

Each key is a digest of file fingerprints, and names one small file in the user's cache folder.
Losing this cache, or being unable to write it, only costs a reread.
"""

import contextlib
from pathlib import Path

from weightship.storage.cache_folder import cache_folder
from weightship.storage.disk_writes import draft_of


def recall(key: str) -> str | None:
    """Returns the release id or file digest that is cached on disk under `key`, or None.

    `key` is a digest that identifies a set of files, such as a run's inputs.
    """
    try:
        return (_folder() / key).read_text(encoding="ascii") or None
    except (OSError, ValueError):
        return None


def remember(key: str, release_id: str) -> None:
    """Caches a release id or a file's digest on disk under `key`, ignoring write errors.

    `key` is a digest that identifies a set of files, such as a run's inputs.
    """
    with contextlib.suppress(OSError), draft_of(_folder() / key) as draft:
        draft.write_text(release_id, encoding="ascii")


def _folder() -> Path:
    """Returns the folder `ids` in weightship's cache, which has one file for each cached id."""
    return cache_folder() / "ids"
