"""Provides the workspace: a locked, hidden folder beside the output, in which a release is built.

The lock is a kernel file lock, so it dies with its process, and whoever can take the lock of one of
this host's workspaces may clear it.

Between hosts the lock may not hold. `flock` binds one host alone under NFS's `nolock`, under
Lustre's `localflock` and on GPFS, and nothing on one host shows that. So each host works in a
folder of its own, PURPOSE@HOST, and a run touches its lock file every few seconds. That heartbeat
tells other hosts whether the run is alive.
"""

import contextlib
import errno
import fcntl
import functools
import hashlib
import itertools
import logging
import os
import random
import shutil
import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from weightship.errors import InputError
from weightship.storage.disk_writes import sync

PREFIX = ".weightship-work-"
_LOCK = "lock"
_REPLACED = "replaced"
_REPLACED_FROM = "replaced-from"

HEARTBEAT_SECONDS = 10
# After this silence a run is taken for dead. NFS may cache a file's times for a minute.
SILENT_SECONDS = 120
# A silent run's files stay for longer, since a scheduler may only have suspended the run.
ABANDONED_SECONDS = 24 * 3600

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def workspace(root: Path, purpose: str) -> Iterator[Path]:
    """Yields a fresh, locked folder in `root`, after waiting for any run with the same `purpose`.

    What dead runs left in `root` is cleaned up first. Afterwards nothing of the workspace is left,
    not even the parent folders that had to be made.

    Args:
        purpose: Any text that names the work. Runs that give the same text take turns.

    Raises:
        InputError: In place of any OSError, also one from inside the block.
    """
    shared = root / (PREFIX + hashlib.sha256(os.fsencode(purpose)).hexdigest()[:16])
    made = [parent for parent in shared.parents if not os.path.lexists(parent)]
    try:
        # Where locks hold between hosts, the first lock decides, even if its run is suspended.
        with _locked_folder(shared), _host_folder(shared) as folder:
            _sweep_dead_runs(root, besides=(shared, folder))
            yield folder
    except OSError as error:
        raise _write_error(root, error) from error
    finally:
        for parent in made:
            with contextlib.suppress(OSError):
                parent.rmdir()


def restore_replaced(root: Path) -> None:
    """Restores any release in `root` that a run had moved aside to overwrite it, before crashing.

    It is put back only if its path is still free. If such a release is found, the work folders of
    dead runs in `root` are cleaned up too.
    """
    if any(root.glob(f"{PREFIX}*/{_REPLACED}")):
        _sweep_dead_runs(root, besides=())


def move_into_place(built: Path, target: Path, *, replacing: bool) -> None:
    """Renames the folder `built` to `target`, and syncs the folders so that the move is durable.

    `built` must lie directly in a folder that `workspace` gave. With `replacing`, the release at
    `target` first moves into that folder, with a file that says where it stood. After a crash
    between the two renames, the next run puts it back.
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


@contextlib.contextmanager
def _locked_folder(folder: Path) -> Iterator[int]:
    """Creates, locks and empties a folder, waiting if need be, and removes it afterwards.

    Yields the descriptor of the open lock file. A release that was set aside in the folder to be
    overwritten is moved back before either deletion, if its path is free.
    """
    lock = _lock(folder, wait=False)
    if lock is None:
        _log.info("Waiting for another run that writes to %s", folder.parent)
        lock = _lock(folder, wait=True)
    assert lock is not None
    try:
        with contextlib.suppress(FileNotFoundError):  # See `_unlock_and_remove`.
            _clear(folder)
        yield lock
    finally:
        _unlock_and_remove(folder, lock)


@contextlib.contextmanager
def _host_folder(shared: Path) -> Iterator[Path]:
    """Locks and yields this host's work folder, whose path is `shared` plus `@` and the host's id.

    File locks may not hold between hosts, so this waits while another host's folder for the same
    `shared` has a live run. Each run creates its own folder first and only then looks for others,
    so two runs cannot miss each other. During the block a thread touches the lock file, to show
    that the run is alive. Afterwards the folder is deleted.
    """
    folder = shared.with_name(f"{shared.name}@{_host_id()}")
    for attempt in itertools.count():
        with _locked_folder(folder) as lock, _heartbeat(lock):
            others = (each for each in shared.parent.glob(f"{shared.name}@*") if each != folder)
            if not any(map(_is_in_use, others)):
                yield folder
                return
        if attempt == 0:
            _log.info("Waiting for a run on another host that writes to %s", shared.parent)
        # Two runs that saw each other must retry at different times, even with the same seed.
        time.sleep(random.SystemRandom().uniform(0.2, 2))


def _is_in_use(folder: Path) -> bool:
    """Tells whether a work folder's run is alive: it touched its lock in the last two minutes."""
    try:
        return _is_alive(folder / _LOCK)
    except FileNotFoundError:
        return False


def _lock(folder: Path, *, wait: bool) -> int | None:
    """Creates the folder and its lock file if need be, locks the file, and returns its descriptor.

    Returns None if another run holds the lock and `wait` is false.
    """
    while True:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(folder / _LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        except (FileNotFoundError, FileExistsError):
            not_folders = [path for path in (folder, *folder.parents) if not path.is_dir()]
            if any(path.is_symlink() or path.is_file() for path in not_folders):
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


def _sweep_dead_runs(root: Path, besides: tuple[Path, ...]) -> None:
    """Deletes the work folders that dead runs left in `root`, except for those in `besides`.

    A folder of this host is deleted if its lock is free. Another host's is deleted only once its
    run is gone for good, as when its lock file has not been touched for a day. A release that a run
    had moved aside to overwrite is first put back, if its path is free; for another host, two
    minutes without a touch are enough for that.
    """
    for folder in set(root.glob(PREFIX + "*")).difference(besides):
        # Another user's leftovers may not be ours to remove, and are not in our way.
        with contextlib.suppress(OSError):
            is_foreign = folder.name.partition("@")[2] not in ("", _host_id())
            if is_foreign and not _is_abandoned(folder / _LOCK):
                if not _is_in_use(folder):
                    _put_back(folder)
            elif (lock := _lock(folder, wait=False)) is not None:
                _unlock_and_remove(folder, lock)


def _put_back(folder: Path) -> None:
    """Moves a release that was set aside in the work `folder` back to its path, if that is free.

    A run sets a release aside just before overwriting it, so one is left there after a crash.
    """
    if (folder / _REPLACED).exists() and (folder / _REPLACED_FROM).exists():
        target = folder.parent / os.fsdecode((folder / _REPLACED_FROM).read_bytes())
        if not os.path.lexists(target):
            (folder / _REPLACED).rename(target)


def _clear(folder: Path) -> None:
    """Deletes everything in a work folder except for its lock file.

    A release that was set aside there to be overwritten is first moved back, if its path is free.
    """
    _put_back(folder)
    # The note goes first, so that a half-deleted release is never put back.
    (folder / _REPLACED_FROM).unlink(missing_ok=True)
    for entry in folder.iterdir():
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        elif entry.name != _LOCK:
            entry.unlink()


def _unlock_and_remove(folder: Path, lock: int) -> None:
    """Empties a locked work folder, releases its lock, and removes the folder.

    A release that was set aside there to be overwritten is first moved back, if its path is free.
    """
    try:
        # Where locks are local, another host may have removed the shared folder, which is empty.
        with contextlib.suppress(FileNotFoundError):
            _clear(folder)
            (folder / _LOCK).unlink()
    finally:
        os.close(lock)
    with contextlib.suppress(OSError):  # The next run may have moved in already.
        folder.rmdir()


def _write_error(root: Path, error: OSError) -> InputError:
    """Returns the InputError to show for a failed write below `root`, such as on a full disk."""
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return InputError(f"The disk that holds {root} is full. Free some space and run again.")
    return InputError(f"Cannot write to {root}: {error}.")


@functools.cache
def _host_id() -> str:
    """Returns a short digest of the kernel's boot id, to identify this host.

    All containers on one kernel share its file locks, and get the same id. A host name would not
    do: a container has a new one at each run, and two hosts may have the same. The name is used
    only where there is no boot id, which is outside Linux.
    """
    try:
        identity = _BOOT_ID.read_text()
    except OSError:  # Not Linux.
        identity = socket.gethostname()
    return hashlib.sha256(identity.encode()).hexdigest()[:12]


@contextlib.contextmanager
def _heartbeat(lock: int) -> Iterator[None]:
    """Touches the open lock file `lock` every few seconds during the block, from a thread.

    That shows other hosts that this run is alive. The host's name is first written into the file.
    """
    os.ftruncate(lock, 0)
    os.pwrite(lock, socket.gethostname().encode(), 0)
    done = threading.Event()

    def beat() -> None:
        """Touches the lock file every `HEARTBEAT_SECONDS`, until `done` is set."""
        while not done.wait(HEARTBEAT_SECONDS):
            with contextlib.suppress(OSError):  # The next beat may get through.
                os.utime(lock)

    thread = threading.Thread(target=beat, name="weightship-heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _is_alive(lock: Path) -> bool:
    """Tells whether the run that owns a lock file has touched it in the last two minutes."""
    return _last_heartbeat(lock)[1] < SILENT_SECONDS


def _is_abandoned(lock: Path) -> bool:
    """Tells whether a lock file's run is gone for good, so that its files may be deleted.

    That is so if the run has not touched the file for a day. Two minutes are enough if it ran on
    this host, and last touched the file before the host restarted.
    """
    name, silence = _last_heartbeat(lock)
    if name == socket.gethostname() and silence > max(SILENT_SECONDS, _uptime()):
        return True
    return silence > ABANDONED_SECONDS


def _last_heartbeat(lock: Path) -> tuple[str, float]:
    """Returns the host name in a lock file, and the seconds since the file was last touched.

    The present time is read from a fresh file on the same disk, since the hosts' clocks may differ.
    If there is no lock file, the name is empty and the time is its folder's.
    """
    try:
        with lock.open("rb") as file:  # NFS fetches a file's times anew when it is opened.
            name, touched = file.read(255).decode(errors="replace"), os.fstat(file.fileno())
    except FileNotFoundError:  # The run is just starting or ending, or was killed at that.
        name, touched = "", lock.parent.stat()
    with tempfile.TemporaryFile(prefix=".weightship-probe-", dir=lock.parent.parent) as fresh:
        return name, os.fstat(fresh.fileno()).st_mtime - touched.st_mtime


def _uptime() -> float:
    """Returns the seconds since this host booted."""
    return time.time() - psutil.boot_time()
