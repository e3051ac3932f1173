"""Tells how many cores and how much memory this process may use.

In a container or a Slurm job, the machine's own figures are too high. The limits are then those of
the process's control group, of version 2, and of the groups above it.
"""

import math
import os
from pathlib import Path

import psutil

_MEMBERSHIP = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """Returns the number of cores that this process may run on, or its quota if that is lower."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = (_words(group / "cpu.max") for group in _limited_groups("cpu.max"))
    return min([cores or 1, *(math.ceil(int(quota) / int(period)) for quota, period in limits)])


def available_memory() -> int:
    """Returns how many more bytes this process may hold. Cached files count as free."""
    room = map(_room_in, _limited_groups("memory.max"))
    return min([psutil.virtual_memory().available, *room])


def _room_in(group: Path) -> int:
    """Returns a control group's memory limit, less what the kernel cannot take back."""
    words = _words(group / "memory.stat")
    stats = dict(zip(words[::2], map(int, words[1::2]), strict=True))
    limit, used = (int(_words(group / f"memory.{name}")[0]) for name in ("max", "current"))
    return max(limit - used + stats["active_file"] + stats["inactive_file"], 0)


def _limited_groups(setting: str) -> list[Path]:
    """Returns those of this process's control group and its ancestors that limit `setting`."""
    own = (Path(line[4:]) for line in _words(_MEMBERSHIP) if line.startswith("0::/"))
    groups = (_GROUPS / each for path in own for each in (path, *path.parents))
    return [group for group in groups if _words(group / setting)[:1] not in ([], ["max"])]


def _words(path: Path) -> list[str]:
    """Returns the words in one of the kernel's files, or none if this system lacks the file."""
    return path.read_text().split() if path.exists() else []
