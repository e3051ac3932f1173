"""Runs a recipe's exports at the same time, on a machine that has the room for that."""

import contextvars
import logging
import shutil
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

from weightship.cancelling import stop_check, stop_event
from weightship.release.staged import Staged
from weightship.resources import available_memory, usable_cores
from weightship.targets.target import Target, threads_per_export, worker_threads
from weightship.tasks.writing import Export, write_export

_CORES_PER_EXPORT = 4
_MEMORY_PER_EXPORT = 4 << 30
# An export checks the free space only for itself. None needs more, with its temporary files.
_DISK_PER_EXPORT_IN_MODELS = 4

_log = logging.getLogger(__name__)


def write_exports(staged: Staged, targets: Sequence[Target]) -> list[Export]:
    """Calls `write_export` for each target, several at once if they can, and keeps their order.

    A failure or a signal stops the other exports, and is raised once they have ended.
    """
    if staged.shared_by_exports:
        staged.shared_by_exports.has_one_export = len(targets) == 1
    if (count := _room_for(staged, targets)) < 2:
        return [write_export(staged, target) for target in targets]
    context, stop = contextvars.copy_context(), threading.Event()  # It holds Prefect's flow run.
    context.run(threads_per_export.set, max(worker_threads() // count, 1))
    context.run(stop_event.set, stop)
    with ThreadPoolExecutor(count) as pool:
        try:
            runs = [pool.submit(context.copy().run, _start, staged, each) for each in targets]
            for run in as_completed(runs):
                run.result()
        except BaseException:
            stop.set()
            _log.info("Stopping the exports")
            raise
    return [run.result() for run in runs]


def _start(staged: Staged, target: Target) -> Export:
    """Calls `write_export`, unless the run has ended while this export waited for its turn."""
    stop_check()()
    return write_export(staged, target)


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
    cores, memory = usable_cores(), available_memory()
    return min(len(targets), cores // _CORES_PER_EXPORT, memory // _MEMORY_PER_EXPORT)
