"""Streams a plan into the staging folder, as a Hugging Face model."""

import shutil
import uuid
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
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
from weightship.writer.shards import WrittenShard, write_shard, write_shards

_SPARE_BYTES = 16 << 20


def describe_serving(plan: Plan, max_shard_size: int) -> tuple[Change, ...]:
    """All that the release will differ in from its source. Makes the plan's last checks."""
    return _changes(plan, contents_of(plan, max_shard_size))


def save(plan: Plan, staged: Staged, max_shard_size: int, cluster_map: ClusterMap | None) -> Staged:
    """Writes the plan into the staging folder: its shards on the cluster, if there is one."""
    folder, contents = staged.folder, contents_of(plan, max_shard_size)
    auxiliary, masks = write_auxiliary_files(folder, contents), contents.record.masks
    if cluster_map:
        jobs = {name: (folder / name, tensors, masks) for name, tensors in contents.shards.items()}
        shards = cluster_map(write_whole_shard, jobs)
    else:
        shards = write_shards(folder, contents.shards, masks)
    return record_saved(plan, staged, contents, auxiliary, shards)


def write_auxiliary_files(folder: Path, contents: Contents) -> dict[str, FileRecord]:
    """Makes sure that the whole model will fit on the disk, and writes all but its shards."""
    check_free_space(folder, contents.nbytes)
    return {name: write_file(folder / name, file) for name, file in contents.files.items()}


def record_saved(
    plan: Plan,
    staged: Staged,
    contents: Contents,
    auxiliary: Mapping[str, FileRecord],
    shards: Mapping[str, WrittenShard],
) -> Staged:
    """Ends a save: writes the tensor table, and enters the files and inputs in the manifest.

    Refuses the release if what the writer read shows an input file to be damaged.
    """
    evidence = {place: seen for shard in shards.values() for place, seen in shard.evidence.items()}
    check_read_whole(plan.inputs.by_role().values(), plan.inputs.settings.files, evidence)
    table = encode_table(list(_table_rows(plan.inputs, contents, shards)))
    sources = {place: d for shard in shards.values() for place, d in shard.source_digests.items()}
    identity = {
        "tensors": recipe_digests(contents.tensors, sources),
        "shards": {name: list(tensors) for name, tensors in contents.shards.items()},
        "files": {name: record.sha256 for name, record in auxiliary.items()},
    }
    read_backs = {name: shard.read_back for name, shard in shards.items() if shard.read_back}
    return (
        staged.replace(plan=plan, read_backs=read_backs)
        .recording(model=contents.record)
        .adding(
            files=dict(auxiliary)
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
    # On a cluster, the read-back that counts is a job of its own, on any worker.
    return replace(written, read_back=None)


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
