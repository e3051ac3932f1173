"""Streams a plan into the staging folder as a Hugging Face model, and records what it wrote."""

import shutil
import uuid
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from weightship.changes import Change
from weightship.checkpoints.files.integrity import check_read_evidence
from weightship.checkpoints.files.usage import describe_file_usage
from weightship.checkpoints.inputs import Inputs
from weightship.errors import InputError
from weightship.model.plan import Plan
from weightship.progress import counted, format_size
from weightship.release.cluster_map import ClusterMap
from weightship.release.lineage import adapter_digest, release_id_of
from weightship.release.manifest import FileRecord, InputRecord
from weightship.release.staged import Staged
from weightship.release.tensor_table import encode_table
from weightship.release.writing import write_file
from weightship.storage.release_files import TENSOR_TABLE
from weightship.storage.text import digest_of
from weightship.tensors.digests import Extent, derivation_digests
from weightship.tensors.lazy import Tensor, stored_parts
from weightship.writer.contents import Contents, contents_of
from weightship.writer.shards import WrittenShard, write_shard, write_shards

_SPARE_BYTES = 16 << 20


def describe_serving(plan: Plan, max_shard_size: int) -> tuple[Change, ...]:
    """Lists how the release will differ from its source, which files it takes, and its size.

    It writes nothing, but raises for faults that show without reading the weights, such as tensors
    that do not fit the architecture.
    """
    return _all_changes(plan, contents_of(plan, max_shard_size))


def save(plan: Plan, staged: Staged, max_shard_size: int, cluster_map: ClusterMap | None) -> Staged:
    """Writes the plan into the staging folder, and returns `staged` with the files recorded.

    With a `cluster_map`, the cluster's workers write the shards.
    """
    folder, contents = staged.folder, contents_of(plan, max_shard_size)
    auxiliary, masks = write_auxiliary_files(folder, contents), contents.record.masks
    if cluster_map:
        jobs = {name: (folder / name, tensors, masks) for name, tensors in contents.shards.items()}
        shards = cluster_map(write_whole_shard, jobs)
    else:
        shards = write_shards(folder, contents.shards, masks)
    return record_saved(plan, staged, contents, auxiliary, shards)


def write_auxiliary_files(folder: Path, contents: Contents) -> dict[str, FileRecord]:
    """Writes the release's config, tokenizer and other files that are not shards into `folder`.

    Returns each file's size and hash, by name. It first raises InputError if the whole release,
    with its shards, would not fit on the disk.
    """
    check_free_space(folder, contents.nbytes)
    return {name: write_file(folder / name, file) for name, file in contents.files.items()}


def check_free_space(folder: Path, needed: int) -> None:
    """Raises InputError unless the folder's disk has `needed` bytes free, and 16 MiB to spare."""
    free = shutil.disk_usage(folder).free
    if free < needed + _SPARE_BYTES:
        raise InputError(
            f"The release needs {format_size(needed + _SPARE_BYTES)}, but the disk that holds "
            f"{folder.parent.parent} has {format_size(free)} free.\n"
            "Free some space, or choose another output (for a store, another `staging`)."
        )


def record_saved(
    plan: Plan,
    staged: Staged,
    contents: Contents,
    auxiliary: Mapping[str, FileRecord],
    shards: Mapping[str, WrittenShard],
) -> Staged:
    """Writes tensors.parquet, and returns `staged` with the saved files entered in its manifest.

    `auxiliary` and `shards` describe the files that were just written. The manifest also gets the
    inputs, the list of changes, and the digest from which the release's id is made. Raises
    HalfWritten if an input tensor that was read failed a checksum, or had a hole of zeros.
    """
    evidence = {
        extent: seen for shard in shards.values() for extent, seen in shard.evidence.items()
    }
    check_read_evidence(plan.inputs.by_role().values(), plan.inputs.settings.files, evidence)
    table = encode_table(list(_table_rows(plan.inputs, contents, shards)))
    sources = {extent: d for shard in shards.values() for extent, d in shard.source_digests.items()}
    identity = {
        "tensors": derivation_digests(contents.tensors, sources),
        "shards": {name: list(tensors) for name, tensors in contents.shards.items()},
        "files": {name: record.sha256 for name, record in auxiliary.items()},
    }
    read_backs = {name: shard.read_back for name, shard in shards.items() if shard.read_back}
    return (
        staged.replace(plan=plan, read_backs=read_backs)
        .with_manifest_fields(model=contents.record)
        .with_added(
            files=dict(auxiliary)
            | {name: FileRecord(size=s.size, sha256=s.sha256) for name, s in shards.items()}
            | {TENSOR_TABLE: write_file(staged.folder / TENSOR_TABLE, table)},
            inputs=_input_records(plan.inputs, sources),
            changes=_all_changes(plan, contents),
            identity=[digest_of(identity)],
        )
    )


def write_whole_shard(
    path: Path, tensors: Mapping[str, Tensor], masks: Collection[str]
) -> WrittenShard:
    """Writes one shard on a cluster's worker, under a temporary name, and then renames it.

    The temporary name is unique, because a worker that is taken for dead may still be writing the
    same shard. `masks` names the tensors that may hold infinities. Raises InputError if the worker
    cannot see the staging folder.
    """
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


def _all_changes(plan: Plan, contents: Contents) -> tuple[Change, ...]:
    """Returns the plan's changes, then notes on the input files copied or left out, and on size."""
    return (
        *plan.changes,
        *contents.remarks,
        *describe_file_usage(plan.inputs, contents.files),
        _size_remark(contents),
    )


def _size_remark(contents: Contents) -> Change:
    """Returns the remark on how many tensors, shards and bytes the release has."""
    shards = f"{len(contents.shards)} shards" if len(contents.shards) > 1 else "one file"
    tensors = counted(len(contents.tensors), "tensor")
    held = f"{tensors} in {shards}: {format_size(contents.nbytes)} with its settings."
    return Change("remark", f"The release has {held}", f"The release would have {held}")


def _table_rows(
    inputs: Inputs, contents: Contents, shards: Mapping[str, WrittenShard]
) -> Iterator[dict[str, Any]]:
    """Yields a row of tensors.parquet for each written tensor.

    A row has the tensor's name, shape, dtype, shard and digest, what changed it, and the input and
    file that it came from: the first, if it is made from several.
    """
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


def _input_records(inputs: Inputs, sources: Mapping[Extent, str]) -> Iterator[InputRecord]:
    """Yields the manifest's record of each input, such as the checkpoint or the base, with digests.

    `sources` has the digest of each input tensor that was read, keyed by its file and byte range.
    """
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
