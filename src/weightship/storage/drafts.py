"""Replaces a file on a disk in one step, so that a reader sees the old one or the new one."""

import contextlib
import uuid
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def draft_of(
    path: Path, *, folder: Path | None = None, prefix: str = ".weightship-"
) -> Iterator[Path]:
    """Yields an unused name to write to, and renames that to `path` when the block ends.

    If the block raises, the draft is removed. A process that is killed leaves it behind.

    Args:
        folder: Where the draft lies, on the same disk as `path`. By default it lies beside `path`.
        prefix: How the draft's name starts.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = (folder or path.parent) / f"{prefix}{uuid.uuid4().hex}"
    try:
        yield draft
        draft.replace(path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise
