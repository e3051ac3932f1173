"""Sends a file's changed pages to its disk, ahead of the fsync that makes them durable."""

import ctypes
import errno
import os

_WAIT_WRITE_AND_WAIT = 7  # SYNC_FILE_RANGE_WAIT_BEFORE | _WRITE | _WAIT_AFTER
_NOT_SUPPORTED = (errno.ENOSYS, errno.EPERM, errno.EINVAL, errno.EOPNOTSUPP)

_sync_file_range = getattr(ctypes.CDLL(None, use_errno=True), "sync_file_range", None)


def write_back(descriptor: int) -> None:
    """On Linux, without fsync's journal commit and device flush, which stall the disk's reads."""
    if _sync_file_range:
        whole_file = ctypes.c_int64(0), ctypes.c_int64(0)
        if _sync_file_range(descriptor, *whole_file, _WAIT_WRITE_AND_WAIT) == 0:
            return
        # The kernel reports a failed write once, so a later fsync would not repeat it.
        if (code := ctypes.get_errno()) not in _NOT_SUPPORTED:
            raise OSError(code, os.strerror(code))
    os.fsync(descriptor)
