"""Which cores a process runs on. Only Linux lets us choose; elsewhere these change nothing."""

import contextlib
import os
from pathlib import Path


def has_one_core() -> bool:
    return len(_own_cores()) == 1


def spare_one_core(pid: int) -> None:
    """Keeps a new child process off one of our cores. Unlike niceness, this can be undone."""
    cores = _own_cores()
    if len(cores) > 1:
        del cores[pid % len(cores)]  # So that runs side by side do not all spare the same one.
        _confine(pid, cores)


def allow_all_cores(pid: int) -> None:
    if cores := _own_cores():
        _confine(pid, cores)  # First, so that a thread that starts meanwhile inherits it.
        with contextlib.suppress(OSError):
            for thread in Path(f"/proc/{pid}/task").iterdir():
                _confine(int(thread.name), cores)


def _own_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


def _confine(thread: int, cores: list[int]) -> None:
    with contextlib.suppress(OSError):  # It has ended, or a sandbox forbids this.
        os.sched_setaffinity(thread, cores)
