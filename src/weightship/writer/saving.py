"""Streams a plan into the staging folder, as a Hugging Face model."""

import shutil
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from weightship.changes import Change
from weightship.checkpoints.files.account import taken_and_left
from weightship.checkpoints.files.integrity import check_read_whole
from weightship.checkpoints.inputs import Inputs
from weightship.errors import InputError
from weightship.model.plan import Plan
from weightship.progress import counted, in_units
from weightship.release.cluster_map import ClusterMap
from weightship.release.lineage import adapter_digest, release_id_of
from weightship.release.manifest import FileRecord, InputRecord
from weightship.release.staged import Staged
from weightship.release.tensor_table import encode_table
from weightship.release.writing import write_file
from weightship.storage.release_files import TENSOR_TABLE
from weightship.storage.text import digest_of
from weightship.tensors.digests import Place, recipe_digests
from weightship.tensors.lazy import Tensor, stored_parts
from weightship.writer.contents import Contents, contents_of
from weightship.writer.growing import GrowingShards
from weightship.writer.shards import WrittenShard, write_shard, write_shards

_SPARE_BYTES = 16 << 20

# Reads the shards while its block writes them.
Following = Callable[[GrowingShards], AbstractContextManager[None]]


def describe_serving(plan: Plan, max_shard_size: int) -> tuple[Change, ...]:
    """All that the release will differ in from its source. Makes the plan's last checks."""
    return _changes(plan, contents_of(plan, max_shard_size))


def save(
    plan: Plan,
    staged: Staged,
    max_shard_size: int,
    cluster_map: ClusterMap | None,
    following: Following | None = None,
) -> Staged:
    contents = contents_of(plan, max_shard_size)
    check_free_space(staged.folder, contents.nbytes)
    carried = {name: write_file(staged.folder / name, f) for name, f in contents.files.items()}
    shards = _write_shards(staged.folder, contents, cluster_map, following)
    evidence = {place: seen for shard in shards.values() for place, seen in shard.evidence.items()}
    check_read_whole(plan.inputs.by_role().values(), plan.inputs.settings.files, evidence)
    table = encode_table(list(_table_rows(plan.inputs, contents, shards)))
    sources = {place: d for shard in shards.values() for place, d in shard.source_digests.items()}
    identity = {
        "tensors": recipe_digests(contents.tensors, sources),
        "shards": {name: list(tensors) for name, tensors in contents.shards.items()},
        "files": {name: record.sha256 for name, record in carried.items()},
    }
    # On a cluster, the read-back that counts is a job of its own, on any worker.
    read_backs = {} if cluster_map else {n: s.read_back for n, s in shards.items() if s.read_back}
    return (
        staged.replace(plan=plan, read_backs=read_backs)
        .recording(model=contents.record)
        .adding(
            files=carried
            | {name: FileRecord(size=s.size, sha256=s.sha256) for name, s in shards.items()}
            | {TENSOR_TABLE: write_file(staged.folder / TENSOR_TABLE, table)},
            inputs=_input_records(plan.inputs, sources),
            changes=_changes(plan, contents),
            identity=[digest_of(identity)],
        )
    )


def write_whole_shard(
    path: Path, tensors: Mapping[str, Tensor], masks: Collection[str]
) -> WrittenShard:
    """Writes under a name of its own first: a worker that is taken for dead may still write."""

    if not path.parent.is_dir():
        raise InputError(
            f"A worker cannot see {path.parent}.\nPut the output, or for a store `staging`, on a "
            "disk that every worker has at the same path."
        )
    draft = path.parent.parent / uuid.uuid4().hex
    written = write_shard(draft, tensors, masks)
    draft.replace(path)
    return written


def _write_shards(
    folder: Path, contents: Contents, cluster_map: ClusterMap | None, following: Following | None
) -> dict[str, WrittenShard]:
    shards, masks = contents.shards, contents.record.masks
    if cluster_map:
        return cluster_map(write_whole_shard, {n: (folder / n, shards[n], masks) for n in shards})
    if following is None:
        return write_shards(folder, shards, masks)
    growing = GrowingShards(folder, shards)
    with following(growing):
        return write_shards(folder, shards, masks, growing)


def _changes(plan: Plan, contents: Contents) -> tuple[Change, ...]:
    return (*plan.changes, *taken_and_left(plan.inputs, contents.files), _describe(contents))


def _describe(contents: Contents) -> Change:
    shards = f"{len(contents.shards)} shards" if len(contents.shards) > 1 else "one file"
    tensors = counted(len(contents.tensors), "tensor")
    held = f"{tensors} in {shards}: {in_units(contents.nbytes)} with its settings."
    return Change("remark", f"The release has {held}", f"The release would have {held}")


def check_free_space(folder: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if free < needed + _SPARE_BYTES:
        raise InputError(
            f"The release needs {in_units(needed + _SPARE_BYTES)}, but the disk that holds "
            f"{folder.parent.parent} has {in_units(free)} free.\n"
            "Free some space, or choose another output (for a store, another `staging`)."
        )


def _table_rows(
    inputs: Inputs, contents: Contents, shards: Mapping[str, WrittenShard]
) -> Iterator[dict[str, Any]]:
    roles = {f.label: role for role, found in inputs.by_role().items() for f in found.weight_files}
    for shard, tensors in contents.shards.items():
        for name, tensor in tensors.items():
            source = stored_parts(tensor)[0].file
            yield {
                "name": name,
                "shape": tensor.shape,
                "dtype": tensor.dtype,
                "shard": shard,
                "digest": shards[shard].tensor_digests[name],
                "changed_by": contents.causes[name],
                "source": roles.get(source.label),
                "source_file": source.name,
            }


def _input_records(inputs: Inputs, sources: Mapping[Place, str]) -> Iterator[InputRecord]:
    for role, found in inputs.by_role().items():
        labels = {file.label for file in found.weight_files}
        used = sorted(digest for (label, _, _), digest in sources.items() if label in labels)
        files = {name: file.sha256() for name, file in found.files.items()}
        digest = digest_of({"tensors": used, "files": files})
        yield InputRecord(
            role=role,
            location=found.label,
            digest=digest,
            commit=found.commit,
            release=release_id_of(found),
            weights=adapter_digest(found) or digest_of(used),
        )
