"""A locked, hidden folder beside the output, in which a release is built.

The lock is a kernel file lock, so it dies with its process, and whoever can take the lock of one
of this host's workspaces may clear it. Between hosts the lock may not hold. So each host works in
a folder of its own, PURPOSE@HOST, and goes by the heartbeat of another host's (see `hosts`).
"""

import contextlib
import errno
import fcntl
import hashlib
import itertools
import logging
import os
import random
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from weightship.errors import InputError
from weightship.storage import hosts

PREFIX = ".weightship-work-"
_LOCK = "lock"
_REPLACED = "replaced"
_REPLACED_FROM = "replaced-from"

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def workspace(root: Path, purpose: str) -> Iterator[Path]:
    """Yields an empty folder in `root`, waiting for any other run with the same purpose.

    Afterwards nothing of it is left, not even the parent folders that had to be made.
    """
    shared = root / (PREFIX + hashlib.sha256(os.fsencode(purpose)).hexdigest()[:16])
    made = [parent for parent in shared.parents if not os.path.lexists(parent)]
    try:
        # Where locks hold between hosts, the first lock decides, even if its run is suspended.
        with _holding(shared), _own_folder(shared) as folder:
            _sweep(root, besides=(shared, folder))
            yield folder
    except OSError as error:
        raise _explain(root, error) from error
    finally:
        for parent in made:
            with contextlib.suppress(OSError):
                parent.rmdir()


def restore_replaced(root: Path) -> None:
    if any(root.glob(f"{PREFIX}*/{_REPLACED}")):
        _sweep(root, besides=())


def move_into_place(built: Path, target: Path, *, replacing: bool) -> None:
    """Renames a folder in a workspace to `target`, durably.

    A release that is being replaced first moves into the workspace, with a note of where it
    stood. After a crash between the two renames, the next run puts it back.
    """
    for folder, _, _ in os.walk(built):
        sync(Path(folder))
    target.parent.mkdir(parents=True, exist_ok=True)
    if replacing:
        note = built.parent / _REPLACED_FROM
        note.write_bytes(os.fsencode(os.path.relpath(target, built.parent.parent)))
        sync(note)
        sync(built.parent)
        target.rename(built.parent / _REPLACED)
    built.rename(target)
    for parent in target.parents:
        sync(parent)
        if parent == built.parent.parent:
            break


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _holding(folder: Path) -> Iterator[int]:
    """Locks and empties the folder, and removes it afterwards. Yields the open lock file."""
    lock = _lock(folder, wait=False)
    if lock is None:
        _log.info("Waiting for another run that writes to %s", folder.parent)
        lock = _lock(folder, wait=True)
    assert lock is not None
    try:
        with contextlib.suppress(FileNotFoundError):  # As in `_give_up`.
            _clear(folder)
        yield lock
    finally:
        _give_up(folder, lock)


@contextlib.contextmanager
def _own_folder(shared: Path) -> Iterator[Path]:
    """Holds this host's folder for the purpose, once no other host's run has one.

    Each run shows its folder first and looks for others then, so two cannot miss each other.
    """
    folder = shared.with_name(f"{shared.name}@{hosts.this_host()}")
    for attempt in itertools.count():
        with _holding(folder) as lock, hosts.heartbeat(lock):
            others = (each for each in shared.parent.glob(f"{shared.name}@*") if each != folder)
            if not any(map(_is_in_use, others)):
                yield folder
                return
        if attempt == 0:
            _log.info("Waiting for a run on another host that writes to %s", shared.parent)
        # Two runs that saw each other return at different times. Both may have the same seed.
        time.sleep(random.SystemRandom().uniform(0.2, 2))


def _is_in_use(folder: Path) -> bool:
    try:
        return hosts.is_alive(folder / _LOCK)
    except FileNotFoundError:
        return False


def _lock(folder: Path, *, wait: bool) -> int | None:
    while True:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(folder / _LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        except (FileNotFoundError, FileExistsError):
            no_folders = [path for path in (folder, *folder.parents) if not path.is_dir()]
            if any(path.is_symlink() or path.is_file() for path in no_folders):
                raise
            continue  # Its last holder removed the folder just now.
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            # A holder unlinks the file as it leaves, and a lock on that old file is no lock.
            if os.path.samestat(os.fstat(descriptor), (folder / _LOCK).stat()):
                return descriptor
        except BlockingIOError:
            os.close(descriptor)
            return None
        except FileNotFoundError:
            pass
        os.close(descriptor)


def _sweep(root: Path, besides: tuple[Path, ...]) -> None:
    for folder in set(root.glob(PREFIX + "*")).difference(besides):
        # Another user's leftovers may not be ours to remove, and are not in our way.
        with contextlib.suppress(OSError):
            is_foreign = folder.name.partition("@")[2] not in ("", hosts.this_host())
            if is_foreign and not hosts.is_abandoned(folder / _LOCK):
                if not _is_in_use(folder):
                    _put_back(folder)
            elif (lock := _lock(folder, wait=False)) is not None:
                _give_up(folder, lock)


def _put_back(folder: Path) -> None:
    if (folder / _REPLACED).exists() and (folder / _REPLACED_FROM).exists():
        target = folder.parent / os.fsdecode((folder / _REPLACED_FROM).read_bytes())
        if not os.path.lexists(target):
            (folder / _REPLACED).rename(target)


def _clear(folder: Path) -> None:
    _put_back(folder)
    # The note goes first, so that a half-deleted release is never put back.
    (folder / _REPLACED_FROM).unlink(missing_ok=True)
    for entry in folder.iterdir():
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        elif entry.name != _LOCK:
            entry.unlink()


def _give_up(folder: Path, lock: int) -> None:
    try:
        # Where locks are local, another host may have removed the shared folder, which is empty.
        with contextlib.suppress(FileNotFoundError):
            _clear(folder)
            (folder / _LOCK).unlink()
    finally:
        os.close(lock)
    with contextlib.suppress(OSError):  # The next run may have moved in already.
        folder.rmdir()


def _explain(root: Path, error: OSError) -> InputError:
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return InputError(f"The disk that holds {root} is full. Free some space and run again.")
    return InputError(f"Cannot write to {root}: {error}.")
