"""Makes writes to a disk atomic (`draft_of`) and durable (`sync` and `write_back`)."""

import contextlib
import ctypes
import errno
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

_WAIT_WRITE_AND_WAIT = 7  # SYNC_FILE_RANGE_WAIT_BEFORE | _WRITE | _WAIT_AFTER
_NOT_SUPPORTED = (errno.ENOSYS, errno.EPERM, errno.EINVAL, errno.EOPNOTSUPP)

_sync_file_range = getattr(ctypes.CDLL(None, use_errno=True), "sync_file_range", None)


@contextlib.contextmanager
def draft_of(
    path: Path, *, folder: Path | None = None, prefix: str = ".weightship-"
) -> Iterator[Path]:
    """Yields an unused path to write to, and renames that draft to `path` when the block ends.

    A reader of `path` thus sees the old file or the new one, and never a part. Missing parents of
    `path` are created. If the block raises, the draft is removed. A process that is killed leaves
    it behind.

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


def sync(path: Path) -> None:
    """Makes a file's content, or a folder's list of entries, durable with fsync."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_back(descriptor: int) -> None:
    """Writes an open file's changed pages to its disk, ahead of the fsync that makes them durable.

    On Linux this avoids fsync's journal commit and device flush, which stall the disk's reads.
    Where `sync_file_range` is missing or forbidden, it falls back to fsync.
    """
    if _sync_file_range:
        whole_file = ctypes.c_int64(0), ctypes.c_int64(0)
        if _sync_file_range(descriptor, *whole_file, _WAIT_WRITE_AND_WAIT) == 0:
            return
        # The kernel reports a failed write once, so a later fsync would not repeat it.
        if (code := ctypes.get_errno()) not in _NOT_SUPPORTED:
            raise OSError(code, os.strerror(code))
    os.fsync(descriptor)
