"""Remembers which id a set of input files gave, so that an idle run reads no weights.

Losing this cache, or being unable to write it, only costs a reread.
"""

import contextlib
from pathlib import Path

from weightship.storage.cache_folder import cache_folder
from weightship.storage.drafts import draft_of


def recall(key: str) -> str | None:
    try:
        return (_folder() / key).read_text(encoding="ascii") or None
    except (OSError, ValueError):
        return None


def remember(key: str, release_id: str) -> None:
    with contextlib.suppress(OSError), draft_of(_folder() / key) as draft:
        draft.write_text(release_id, encoding="ascii")


def _folder() -> Path:
    return cache_folder() / "ids"
