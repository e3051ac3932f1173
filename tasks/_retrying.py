"""Lets a task that writes into the staging folder run again after a failure."""

import shutil

from weightship.release.staged import Staged


def discard_earlier_attempt(staged: Staged, prefix: str = "") -> None:
    """Removes what a failed attempt left in the folder `prefix`, such as `gguf/`, or at the root.

    The caller has shown that the manifest lists no file there.
    """
    for entry in staged.folder.iterdir():
        if not f"{entry.name}/".startswith(prefix):
            continue
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        else:
            entry.unlink()
