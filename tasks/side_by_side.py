"""Runs a recipe's exports at the same time, on a machine that has the room for that."""

import contextvars
import os
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import psutil

from weightship.release.staged import Staged
from weightship.targets.target import Target, exports_at_once
from weightship.tasks.writing import Export, write_export

_CORES_PER_EXPORT = 4
_MEMORY_PER_EXPORT = 4 << 30
# An export checks the free space only for itself. None needs more, with its temporary files.
_DISK_PER_EXPORT_IN_MODELS = 4


def write_exports(staged: Staged, targets: Sequence[Target]) -> list[Export]:
    """Calls `write_export` for each target, several at once if they can, and keeps their order.

    After a failure no further export starts. The error is raised once the running ones have ended.
    """
    if staged.shared_by_exports:
        staged.shared_by_exports.has_one_export = len(targets) == 1
    if (count := _room_for(staged, targets)) < 2:
        return [write_export(staged, target) for target in targets]
    context = contextvars.copy_context()  # It holds Prefect's flow run.
    context.run(exports_at_once.set, count)
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda each: context.copy().run(write_export, staged, each), targets))


def _room_for(staged: Staged, targets: Sequence[Target]) -> int:
    """Returns how many of the exports this machine's cores, memory and disk can take at once."""
    if not all(target.is_streamed for target in targets):
        return 1
    model_bytes = sum(record.size for record in staged.manifest.files.values())
    if (
        shutil.disk_usage(staged.folder).free
        < len(targets) * _DISK_PER_EXPORT_IN_MODELS * model_bytes
    ):
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    memory = psutil.virtual_memory().available
    return min(len(targets), (cores or 1) // _CORES_PER_EXPORT, memory // _MEMORY_PER_EXPORT)
