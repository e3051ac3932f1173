"""Starts to write the likely shards in a second process, while this one loads its libraries.

Importing torch and transformers takes as long as writing 2.5 GB, and holds the interpreter lock.
"""

import contextlib
import logging
import os
import shutil
import uuid
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from weightship.serving.sharding import Shards
from weightship.serving.shards import WrittenShard, write_shards
from weightship.storage.files import LocalFile
from weightship.tensors.lazy import Stored, stored_parts
from weightship.worker import WorkerEnded, started

# Planning goes first. Any more, and a trainer on the same cores would starve the save.
_NICENESS = 3
_DTYPES_WITHOUT_TORCH = {"bfloat16", "float32"}
_ROOM_FOR_OTHER_FILES = 256 << 20

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class HeadStart:
    """Shards that a process is writing into a folder of their own."""

    shards: Shards
    folder: Path
    wait: Callable[[], dict[str, WrittenShard]]
    discard: Callable[[], None]

    def finish(
        self, shards: Shards, masks: Collection[str], target: Path
    ) -> dict[str, WrittenShard] | None:
        """Moves its shards into `target` if they are exactly these. Otherwise, removes them."""
        try:
            if masks or _in_order(shards) != _in_order(self.shards):
                _log.debug("The head start is discarded: the plan has other tensors")
                return None
            written = self.wait()
            for name in written:
                (self.folder / name).rename(target / name)
            return written
        except WorkerEnded as ending:
            _log.debug("The head start is discarded: its process %s", ending)
            return None
        finally:
            self.discard()


@contextlib.contextmanager
def head_start(shards: Shards, workspace: Path, is_read_again: bool) -> Iterator[HeadStart | None]:
    tensors = [tensor for shard in shards.values() for tensor in shard.values()]
    # A wrong guess must not cost a download, and a full disk is for save-serving to explain.
    is_local = all(isinstance(part.file, LocalFile) for part in stored_parts(*tensors))
    needed = sum(tensor.nbytes for tensor in tensors) + _ROOM_FOR_OTHER_FILES
    computed = [tensor for tensor in tensors if not isinstance(tensor, Stored)]
    needs_torch = {t.dtype for t in (*computed, *stored_parts(*computed))} - _DTYPES_WITHOUT_TORCH
    if not is_local or needs_torch or shutil.disk_usage(workspace).free < needed:
        yield None
        return
    # A name of its own: if this process is killed, the other outlives it for a moment.
    folder = workspace / uuid.uuid4().hex
    folder.mkdir()
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, folder)
        # A second torch would take 200 MB. Shards that need it after all are redone.
        process = started(_write, folder, shards, is_read_again, without=["torch"])
        yield HeadStart(shards, folder, stack.enter_context(process), stack.close)


def _write(folder: Path, shards: Shards, is_read_again: bool) -> dict[str, WrittenShard]:
    os.nice(_NICENESS)
    return write_shards(folder, shards, (), is_read_again)


def _in_order(shards: Shards) -> list[object]:
    return [(name, list(tensors.items())) for name, tensors in shards.items()]
