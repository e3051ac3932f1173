"""Tells from a lock file whether a run on another host is alive.

`flock` may bind one host alone, as under NFS's `nolock`, Lustre's `localflock` and on GPFS, and
nothing on one host shows that. So a run also touches its lock file every few seconds.
"""

import contextlib
import functools
import hashlib
import os
import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

HEARTBEAT_SECONDS = 10
# After this silence a run is taken for dead. NFS may cache a file's times for a minute.
SILENT_SECONDS = 120
# Its files stay for longer, since a scheduler may only have suspended it.
ABANDONED_SECONDS = 24 * 3600

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


@functools.cache
def this_host() -> str:
    """Identifies the running kernel, whose file locks all its containers share.

    A host name would not do: a container has a new one at each run, and two may have the same.
    """
    try:
        identity = _BOOT_ID.read_text()
    except OSError:  # Not Linux.
        identity = socket.gethostname()
    return hashlib.sha256(identity.encode()).hexdigest()[:12]


@contextlib.contextmanager
def heartbeat(lock: int) -> Iterator[None]:
    """Writes the host's name into the open lock file, and keeps the file's time fresh."""
    os.ftruncate(lock, 0)
    os.pwrite(lock, socket.gethostname().encode(), 0)
    done = threading.Event()

    def beat() -> None:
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


def is_alive(lock: Path) -> bool:
    return _last_sign(lock)[1] < SILENT_SECONDS


def is_abandoned(lock: Path) -> bool:
    """Tells whether the run has been silent for a day, or ran here before this host restarted."""
    name, silence = _last_sign(lock)
    if name == socket.gethostname() and silence > max(SILENT_SECONDS, _uptime()):
        return True
    return silence > ABANDONED_SECONDS


def _last_sign(lock: Path) -> tuple[str, float]:
    """Returns the host's name and its seconds of silence, by the disk's own clock."""
    try:
        with lock.open("rb") as file:  # NFS fetches a file's times anew when it is opened.
            name, touched = file.read(255).decode(errors="replace"), os.fstat(file.fileno())
    except FileNotFoundError:  # The run is just starting or ending, or was killed at that.
        name, touched = "", lock.parent.stat()
    with tempfile.TemporaryFile(prefix=".weightship-probe-", dir=lock.parent.parent) as fresh:
        return name, os.fstat(fresh.fileno()).st_mtime - touched.st_mtime


def _uptime() -> float:
    return time.time() - psutil.boot_time()
