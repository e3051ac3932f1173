"""Writes one file to a disk durably, and gives its record for the manifest."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from weightship.release.manifest import FileRecord
from weightship.storage.files import File


def write_file(
    path: Path, content: File, progress: Callable[[int], None] = lambda size: None
) -> FileRecord:
    """Copies `content` to `path`, syncs it, and returns the size and SHA-256 of what was written.

    It makes missing parent folders, and raises if the source changed while it was read.
    `progress` is called with the size of each piece.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    digest = hashlib.sha256()
    with path.open("wb") as target:
        for chunk in content.chunks():
            digest.update(chunk)
            target.write(chunk)
            progress(len(chunk))
        target.flush()
        os.fsync(target.fileno())
    content.check_unchanged()
    return FileRecord(size=content.size, sha256=digest.hexdigest())
