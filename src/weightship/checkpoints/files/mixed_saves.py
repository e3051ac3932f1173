"""Finds files of two saves in one folder, as a save that was killed over an older one leaves.

Their names, shapes and sizes agree, so only the times of the files tell. A save ends with its
index, so no shard of a finished one is newer than that. But a copy may write the files in any
order, and has to be told apart.
"""

import itertools
import re
from collections.abc import Sequence

from weightship.checkpoints.checkpoint import Checkpoint
from weightship.checkpoints.files.known_names import CONFIG, GENERATION_CONFIG
from weightship.checkpoints.formats.hugging_face import INDEX_SUFFIX
from weightship.storage.files import File

_SHARD = re.compile(r".*-\d+-of-\d+\.\w+")
_SNAPSHOT = re.compile(r"/snapshots/[0-9a-f]{40}(/|$)")


def files_of_a_later_save(checkpoint: Checkpoint) -> list[File]:
    """The shards that a second, unfinished save replaced."""
    files = checkpoint.weights.files
    index = next((f for f in files if f.name.endswith(INDEX_SUFFIX)), None)
    if index is None or _is_from_the_hub(checkpoint):
        return []
    shards = [file for file in files if _SHARD.fullmatch(file.name)]
    configs = [checkpoint.files[n] for n in (CONFIG, GENERATION_CONFIG) if n in checkpoint.files]
    return _after_new_config(index, shards, configs)


def _is_from_the_hub(checkpoint: Checkpoint) -> bool:
    """A snapshot in the Hub's cache is one commit, whenever each of its files was fetched."""
    return bool(checkpoint.commit or _SNAPSHOT.search(checkpoint.label))


def _after_new_config(index: File, shards: list[File], configs: list[File]) -> list[File]:
    """`save_pretrained` rewrites the configs in place, then each shard in order, then the index."""
    if not configs or _is_copied_after(index, configs):
        return []
    begun = configs[0].written_at
    if begun == index.written_at and configs[0].created_at is None:
        return []  # A store counts in seconds, so an upload gives many files one time.
    new = [s for s in shards if s.written_at >= begun and s.written_at > index.written_at]
    in_order = new == shards[: len(new)] and _is_in_order([index, *configs, *new])
    return new if in_order and len(new) < len(shards) else []


def _is_copied_after(index: File, files: Sequence[File]) -> bool:
    """Whether these came into being after the index, and so were not written over older ones."""
    return index.created_at is not None and all(
        file.created_at is not None and file.created_at >= index.written_at for file in files
    )


def _is_in_order(files: Sequence[File]) -> bool:
    return all(a.written_at <= b.written_at for a, b in itertools.pairwise(files))
