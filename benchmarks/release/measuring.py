"""Times one command, and samples its memory and the disk that it fills."""

import contextlib
import os
import re
import resource
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import psutil

from benchmarks.whole_command import run

SAMPLE_SECONDS = 0.1

Figures = dict[str, Any]


def measure(command: Iterable[object], writes_to: Iterable[Path]) -> tuple[Figures, str]:
    """Runs a command, and returns its figures and what it printed. Exits if the command fails.

    Args:
        writes_to: The folders whose growth counts as its use of the disk.
    """
    read_before = _megabytes_read()
    with _sampled_peaks(tuple(writes_to)) as peaks:
        timed = run(*command)
    figures = {
        "seconds": timed.seconds,
        "cpu_seconds": timed.cpu_seconds,
        "anonymous_megabytes": peaks["anonymous"] / 1e6,
        "resident_megabytes": max(timed.megabytes, peaks["resident"] / 1e6),
        "disk_megabytes": peaks["disk"] / 1e6,
        "read_megabytes": _megabytes_read() - read_before,
    }
    return figures, timed.output


def evict(folder: Path) -> None:
    """Drops the inputs from the page cache, where the run before may have left any part of them."""
    os.sync()
    for path in filter(Path.is_file, folder.glob("*/*")) if hasattr(os, "posix_fadvise") else ():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def warm(folder: Path) -> None:
    """Reads a folder into the page cache, as it would be had the command before just written it."""
    os.sync()
    buffer = bytearray(2**20)
    for path in filter(Path.is_file, folder.iterdir()):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def _megabytes_read() -> float:
    """Returns what this process and its finished children have read from the disk so far."""
    whose = (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    return sum(resource.getrusage(who).ru_inblock for who in whose) * 512 / 1e6


@contextlib.contextmanager
def _sampled_peaks(folders: tuple[Path, ...]) -> Iterator[dict[str, int]]:
    """Yields the peaks, in bytes, of new child processes' memory and of the folders' growth."""
    peaks = {"resident": 0, "anonymous": 0, "disk": 0}
    harness, done = psutil.Process(), threading.Event()
    earlier, disk_before = set(harness.children(recursive=True)), _bytes_on_disk(folders)

    def sample() -> None:
        """Raises each peak to the present use."""
        uses = [_memory_of(child) for child in set(harness.children(recursive=True)) - earlier]
        now = {
            "resident": sum(resident for resident, _ in uses),
            "anonymous": sum(anonymous for _, anonymous in uses),
            "disk": _bytes_on_disk(folders) - disk_before,
        }
        peaks.update({name: max(peaks[name], now[name]) for name in peaks})

    def sample_until_done() -> None:
        """Samples ten times a second."""
        while not done.wait(SAMPLE_SECONDS):
            sample()

    sampler = threading.Thread(target=sample_until_done)
    sampler.start()
    try:
        yield peaks
    finally:
        done.set()
        sampler.join()
    sample()


def _memory_of(process: psutil.Process) -> tuple[int, int]:
    """Returns a process's resident and anonymous bytes, or zeros if it has just ended.

    Anonymous memory is all that no file backs, so it includes shared memory. Only Linux tells it
    apart; elsewhere it is the resident memory.
    """
    try:
        resident = process.memory_info().rss
        if not psutil.LINUX:
            return resident, resident
        status = Path(f"/proc/{process.pid}/status").read_text()
    except (psutil.Error, OSError):
        return 0, 0
    return resident, 1024 * sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status)))


def _bytes_on_disk(folders: Iterable[Path]) -> int:
    """Adds up the blocks of the files under `folders`. A file with several links counts once."""
    blocks = {}
    for parent, _, names in (entry for folder in folders for entry in os.walk(folder)):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                status = os.lstat(Path(parent, name))
                blocks[status.st_ino] = status.st_blocks
    return 512 * sum(blocks.values())
