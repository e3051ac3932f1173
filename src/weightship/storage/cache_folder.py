"""Locates weightship's cache, which holds only what it can afford to lose."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """Returns the `weightship` folder in $XDG_CACHE_HOME or ~/.cache. It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "weightship"
