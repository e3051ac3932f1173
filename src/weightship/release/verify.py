"""Checks a release's files against its records: while it is staged, or later and anywhere."""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from weightship.checkpoints.files.ignored import is_named_like_weights
from weightship.checkpoints.files.known_names import ADAPTER_CONFIG, is_for_a_loader
from weightship.checkpoints.formats import hugging_face
from weightship.checkpoints.formats.safetensors_file import read_header
from weightship.checkpoints.formats.weights import Hints, Weights
from weightship.errors import CheckFailed, InputError, listed
from weightship.progress import Progress, counted
from weightship.references import hub_id_in_cache
from weightship.release.agreement import disagreements
from weightship.release.cluster_map import ClusterMap
from weightship.release.manifest import (
    Check,
    Manifest,
    format_checksums,
    not_run,
    passed,
    read_manifest,
)
from weightship.release.scan import Scan, changed_tensors, scan_file
from weightship.storage.files import File
from weightship.storage.folders import Folder, Location
from weightship.storage.locate import locate
from weightship.storage.parallel import map_in_threads
from weightship.storage.release_files import (
    CHECKSUMS,
    MANIFEST,
    SIGNATURE,
    TENSOR_TABLE,
    is_added_by_a_tool,
)
from weightship.storage.text import read_json_object

if TYPE_CHECKING:
    from weightship.release.signature import PublicKey

_FAULTS_SHOWN = 200


class Damaged(CheckFailed):
    """A release that differs from its records. `faults` names every difference."""

    def __init__(self, label: str, faults: list[str]) -> None:
        super().__init__(f"{label} failed verification:{listed(faults, _FAULTS_SHOWN)}")
        self.label = label
        self.faults = faults

    def __reduce__(self) -> tuple[type, tuple[str, list[str]]]:
        return type(self), (self.label, self.faults)


def verify_release(
    reference: str, key: "PublicKey | None" = None
) -> tuple[Manifest, tuple[Check, ...]]:
    """Checks a published release. Raises `Damaged`, or an InputError if it is no release.

    With a key, the release must also have been signed with it.
    """
    location = locate(reference)
    folder = location.folder
    if location.file is not None or not {MANIFEST, CHECKSUMS} & set(folder.files):
        raise InputError(f"{location.label} is not a release: it has no {MANIFEST}.")
    if MANIFEST not in folder.files:
        raise Damaged(folder.label, [f"missing: {MANIFEST}"])
    record = folder.open(MANIFEST)
    sums = folder.open(CHECKSUMS) if CHECKSUMS in folder.files else None
    listing = sums.read(0, 64 << 20) if sums else b""
    is_intact = sums is None or f"{record.sha256()}  {MANIFEST}\n".encode() in listing
    try:
        manifest = read_manifest(record)
    except InputError as error:
        if is_intact:
            raise
        raise Damaged(folder.label, [f"changed: {MANIFEST}", str(error)]) from error

    digests = {name: file.sha256 for name, file in manifest.files.items()}
    digests[MANIFEST] = record.sha256()
    faults = []
    if sums is None:
        faults.append(f"missing: {CHECKSUMS}")
    elif listing != format_checksums(digests):
        faults.append(
            f"changed: {CHECKSUMS}" if is_intact else f"changed: {MANIFEST} or {CHECKSUMS}"
        )
    signature_checks = []
    if SIGNATURE not in folder.files:
        if key or manifest.is_signed:
            faults.append(f"missing: {SIGNATURE}")
    elif key:
        from weightship.release.signature import key_hint, signature_faults

        # The signature vouches for these digests, and the files are held against them below.
        digests[CHECKSUMS] = hashlib.sha256(listing).hexdigest()
        faults += signature_faults(folder.open(SIGNATURE), key, digests)
        signature_checks = [passed("signature", f"made with the key {key_hint(key)[:16]}")]
    else:
        signature_checks = [not_run("signature", "it takes --public-key")]
    found = folder.walk(skip=lambda name: is_added_by_a_tool(name) and not _lists(manifest, name))
    skipped = {MANIFEST, CHECKSUMS, SIGNATURE, *(theirs := _peoples_files(folder, found, manifest))}
    files = {name: at.open() for name, at in found.items() if name not in skipped}
    checks = check_files(folder, files, manifest, scan_files(files, manifest), faults)
    record.check_unchanged()
    return manifest, (
        *checks,
        *_tools_files(folder, manifest),
        *([not_run("added on the Hub", f"no loader reads {', '.join(theirs)}")] if theirs else []),
        *_unproven(manifest),
        *signature_checks,
    )


def is_read_by_a_loader(name: str) -> bool:
    """Whether a file at this path of a model's folder may change what is loaded."""
    is_weights = "/" not in name and is_named_like_weights(name.removesuffix(".index.json"))
    return is_weights or is_for_a_loader(name) or name in (ADAPTER_CONFIG, "modules.json")


def _peoples_files(folder: Folder, names: Iterable[str], manifest: Manifest) -> list[str]:
    """A repository on the Hub is shared, and a push leaves what others have put there."""
    has_receipts = (
        ".cache" in folder.folders and "huggingface" in folder.subfolder(".cache").folders
    )
    is_downloaded = has_receipts or hub_id_in_cache(folder.label)
    strays = sorted({*names} - manifest.every_file - {SIGNATURE})
    return [n for n in strays if not is_read_by_a_loader(n) and (folder.commit or is_downloaded)]


def _lists(manifest: Manifest, name: str) -> bool:
    return any(name in path.split("/") for path in manifest.files)


def _tools_files(folder: Folder, manifest: Manifest) -> Iterator[Check]:
    names = [
        n
        for n in (*folder.files, *folder.folders)
        if is_added_by_a_tool(n) and not _lists(manifest, n)
    ]
    if names:
        yield not_run("added by tools", f"no loader reads {', '.join(map(repr, names))}")


def _unproven(manifest: Manifest) -> Iterator[Check]:
    """Whole files say nothing of whether the model is right."""
    if manifest.model and "behaviour" not in manifest.assurances:
        yield not_run("behaviour", "it was never checked, as with verify.behaviour: false")


def scan_files(
    files: Mapping[str, File], manifest: Manifest, cluster_map: ClusterMap | None = None
) -> dict[str, Scan]:
    recorded = {name: file for name, file in files.items() if name in manifest.files}
    masks = manifest.model.masks if manifest.model else ()
    if cluster_map:
        shards = {n: (file, masks) for n, file in recorded.items() if n.endswith(".safetensors")}
        others = {name: file for name, file in recorded.items() if name not in shards}
        return cluster_map(scan_file, shards) | scan_files(others, manifest)
    progress = Progress("Reading back", sum(file.size for file in recorded.values()))
    threads = min(os.cpu_count() or 1, 8)
    scans = map_in_threads(
        lambda file: scan_file(file, masks, progress), recorded.values(), threads
    )
    return dict(zip(recorded, scans, strict=True))


def check_files(
    folder: Folder,
    files: Mapping[str, File],
    manifest: Manifest,
    scans: Mapping[str, Scan],
    earlier_faults: list[str],
) -> tuple[Check, ...]:
    changed = [name for name, scan in scans.items() if scan.sha256 != manifest.files[name].sha256]
    faults = [
        *earlier_faults,
        *(f"missing: {name}" for name in manifest.files if name not in files),
        *(f"extra: {name}" for name in files if name not in manifest.files),
        *(f"changed: {name}" for name in changed),
        *_changed_tensors(files, changed),
        *(f"not finite: {fault}" for scan in scans.values() for fault in scan.not_finite),
    ]
    checks = [
        passed("file set", "no file is missing, and none is extra"),
        passed("file digests", "every file read back as it was written"),
    ]
    if manifest.model and not faults:
        try:
            weights = hugging_face.read(Location(folder), Hints())
            if weights is None:
                raise InputError("no model or adapter file")
            faults += _layout_faults(weights, files)
            faults += disagreements(manifest.model, files, weights.tensors)
        except InputError as error:
            raise Damaged(folder.label, [str(error)]) from error
        checks += [
            passed(
                "index",
                f"{counted(len(weights.tensors), 'tensor')}, each where the index or header says",
            ),
            passed("finite weights", "no NaN, and no infinity outside stored masks"),
            passed("config agreement", "config, tokenizer and embedding rows agree"),
        ]
    if faults:
        raise Damaged(folder.label, faults)
    return tuple(checks)


def _changed_tensors(files: Mapping[str, File], changed: list[str]) -> Iterator[str]:
    shards = [name for name in changed if name.endswith(".safetensors") and "/" not in name]
    if shards and TENSOR_TABLE in files and TENSOR_TABLE not in changed:
        from weightship.release.tensor_table import read_digests

        # The shard is already named; a header or table too damaged to read adds nothing.
        with contextlib.suppress(InputError, ValueError, OSError, KeyError):
            digests = read_digests(files[TENSOR_TABLE])
            for shard in shards:
                yield from (f"changed tensor: {n}" for n in changed_tensors(files[shard], digests))


def _layout_faults(weights: Weights, files: Mapping[str, File]) -> Iterator[str]:
    yield from weights.faults
    used = {file.name for file in weights.files}
    for name, file in files.items():
        if re.fullmatch(r"(adapter_)?model([-.][^/]*)?\.safetensors", name):
            if name not in used:
                yield f"{name} is not in the index"
            elif read_header(file)[1] != {"format": "pt"}:
                yield f"{name} lacks the metadata format: pt"
        elif name in used and name.endswith(hugging_face.INDEX_SUFFIX):
            total = sum(tensor.nbytes for tensor in weights.tensors.values())
            if read_json_object(file).get("metadata") != {"total_size": total}:
                yield f"{name} does not give the total_size of its shards, {total}"
