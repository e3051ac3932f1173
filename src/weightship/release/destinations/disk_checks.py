"""Finds out, before any work, whether a disk can hold an output or a `latest`."""

import contextlib
import errno
import fcntl
import os
import tempfile
import uuid
from pathlib import Path

import psutil

from weightship.errors import InputError

_PROBE = ".weightship-probe-"
_UNSUPPORTED = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM, errno.EINVAL, errno.EIO)


def is_mount_point(path: str) -> bool:
    """Tells whether a disk is mounted at the path. `os.path.ismount` misses Docker's binds."""
    mounts = (partition.mountpoint for partition in psutil.disk_partitions(all=True))
    return os.path.ismount(path) or os.path.realpath(path) in mounts


def check_disk(folder: Path, key: str, *, needs_links: bool) -> None:
    """Refuses a folder that is read-only or lacks the locks or links that a recipe's `key` needs.

    It tries them out in the nearest folder that exists, and leaves nothing there.
    """
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    lacking = ""
    try:
        with tempfile.TemporaryFile(prefix=_PROBE, dir=nearest) as file:
            lacking = "file locks"
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if needs_links:
            lacking = "links"
            (nearest / f"{_PROBE}{uuid.uuid4().hex}").symlink_to("nothing")
    except FileNotFoundError:
        if os.path.lexists(nearest) and not nearest.exists():
            raise InputError(f"Cannot write to {folder}: {nearest} is a broken link.") from None
        # Otherwise a run that failed has just removed the folders that it made.
    except OSError as error:
        if lacking and error.errno in _UNSUPPORTED:
            raise InputError(
                f"The disk that holds {nearest} has no {lacking}, which {key} needs.\n"
                "Choose another disk. For a mounted bucket, name its s3:// URL."
            ) from error
        raise InputError(f"Cannot write to {folder}: {error.strerror}.") from error
    finally:
        _remove_probes(nearest)


def _remove_probes(folder: Path) -> None:
    """Removes every probe, even a killed run's. A run beside this one only has to make its own."""
    with contextlib.suppress(OSError):
        for probe in folder.glob(f"{_PROBE}*"):
            with contextlib.suppress(OSError):  # Another user's, perhaps.
                probe.unlink()
