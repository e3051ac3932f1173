"""Checks a release's files against its records: while it is staged, or later and anywhere.

`verify_release` checks a published release. It and the verify-hashes task share two steps:
`scan_files` reads each file once, and `check_files` judges what was read. Nothing here needs torch
or transformers.
"""

import contextlib
import hashlib
import itertools
import re
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING

from weightship.checkpoints.files.ignored import is_named_like_weights
from weightship.checkpoints.files.known_names import (
    ADAPTER_CONFIG,
    CONFIG,
    GENERATION_CONFIG,
    is_read_by_a_loader,
)
from weightship.checkpoints.formats import hugging_face
from weightship.checkpoints.formats.safetensors_file import read_header
from weightship.checkpoints.formats.weights import Hints, Weights
from weightship.checkpoints.tokenizer import read_tokens
from weightship.errors import CheckFailed, InputError, listed
from weightship.model.model import config_sections
from weightship.progress import Progress, counted
from weightship.references import hub_id_in_cache
from weightship.release.cluster_map import ClusterMap
from weightship.release.manifest import (
    Check,
    Manifest,
    ModelRecord,
    format_checksums,
    not_run,
    passed,
    read_manifest,
)
from weightship.resources import usable_cores
from weightship.storage.files import File, LocalFile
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
from weightship.tensors.byte_scans import NAN, find_non_finite
from weightship.tensors.digests import range_digest
from weightship.tensors.lazy import Tensor

if TYPE_CHECKING:
    from weightship.release.signature import PublicKey

_FAULTS_SHOWN = 200

_CHUNK_BYTES = 2 << 20
_BUFFERS = 4


class Damaged(CheckFailed):
    """Raised for a release that differs from its records. `faults` names every difference."""

    def __init__(self, label: str, faults: list[str]) -> None:
        super().__init__(f"{label} failed verification:{listed(faults, _FAULTS_SHOWN)}")
        self.label = label
        self.faults = faults

    def __reduce__(self) -> tuple[type, tuple[str, list[str]]]:
        """Lets pickle rebuild this error from its label and faults."""
        return type(self), (self.label, self.faults)


@dataclass(frozen=True)
class Scan:
    """What one pass over a file found.

    Attributes:
        not_finite: A clause for each tensor that holds a NaN, or an infinity that it may not hold.
    """

    sha256: str
    not_finite: tuple[str, ...] = ()


@dataclass(frozen=True)
class ReadBack:
    """Evidence that the writer read a file back and found every byte as it was sent.

    It saves verify-hashes from reading that file again.

    Attributes:
        version: The version of the file that was read back.
        scan: What the writer saw of those bytes.
    """

    version: str
    scan: Scan

    def is_valid_for(self, file: File) -> bool:
        """Tells whether `file` is on disk, and unchanged since it was read back after writing."""
        return isinstance(file, LocalFile) and file.version == self.version


def verify_release(
    reference: str, key: "PublicKey | None" = None
) -> tuple[Manifest, tuple[Check, ...]]:
    """Checks every file of a published release against its manifest, checksums and signature.

    Args:
        reference: The release's folder, link, URL or Hub id.
        key: If given, the release must also have been signed with this key.

    Returns:
        The manifest, and the checks that were made just now. Those that are "not run" say what this
            verification does not cover.

    Raises:
        Damaged: If anything differs from the records.
        InputError: If the reference is no release.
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
    found = folder.walk(
        skip=lambda name: is_added_by_a_tool(name) and not _is_listed(manifest, name)
    )
    skipped = {
        MANIFEST,
        CHECKSUMS,
        SIGNATURE,
        *(theirs := _files_added_on_the_hub(folder, found, manifest)),
    }
    files = {name: at.open() for name, at in found.items() if name not in skipped}
    checks = check_files(folder, files, manifest, scan_files(files, manifest), faults)
    record.check_unchanged()
    return manifest, (
        *checks,
        *_notice_of_tool_files(folder, manifest),
        *([not_run("added on the Hub", f"no loader reads {', '.join(theirs)}")] if theirs else []),
        *_notice_of_unchecked_behaviour(manifest),
        *signature_checks,
    )


def scan_files(
    files: Mapping[str, File], manifest: Manifest, cluster_map: ClusterMap | None = None
) -> dict[str, Scan]:
    """Hashes those of `files` that the manifest lists, and searches shards for NaN and infinity.

    Returns each hashed file's SHA-256 and non-finite tensors, by name. The files are read in
    parallel, and with a `cluster_map` the safetensors files are read on the cluster.
    """
    recorded = {name: file for name, file in files.items() if name in manifest.files}
    masks = manifest.model.masks if manifest.model else ()
    if cluster_map:
        shards = {n: (file, masks) for n, file in recorded.items() if n.endswith(".safetensors")}
        others = {name: file for name, file in recorded.items() if name not in shards}
        return cluster_map(scan_file, shards) | scan_files(others, manifest)
    progress = Progress("Reading back", sum(file.size for file in recorded.values()))
    threads = min(usable_cores(), 8)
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
    """Compares a folder with its manifest, and returns the checks that it passed.

    If the files are as recorded and hold a model, its index, config and tokenizer are checked too.
    Raises `Damaged` with all the faults that were found.

    Args:
        files: The folder's files that should be just those of `manifest.files`, by name.
        scans: What `scan_files` found in those files.
        earlier_faults: Faults that the caller has found, to be reported with the rest.
    """
    changed = [name for name, scan in scans.items() if scan.sha256 != manifest.files[name].sha256]
    faults = [
        *earlier_faults,
        *(f"missing: {name}" for name in manifest.files if name not in files),
        *(f"extra: {name}" for name in files if name not in manifest.files),
        *(f"changed: {name}" for name in changed),
        *_changed_tensor_faults(files, changed),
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
            faults += _config_faults(manifest.model, files, weights.tensors)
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


def scan_file(
    file: File, masks: Collection[str], progress: Callable[[int], None] = lambda size: None
) -> Scan:
    """Hashes the file and, if it is a shard, looks for NaN and infinity in the same pass.

    Args:
        masks: The tensors that may hold an infinity.
        progress: Is called with the size of each part that was read.
    """
    try:
        tensors = read_header(file)[0] if file.name.endswith(".safetensors") else {}
    except InputError:
        tensors = {}  # Its digest will differ too, and that is reported.
    if not tensors:
        progress(file.size)
        return Scan(file.sha256())
    digest = hashlib.sha256(file.read(0, min(tensor.offset for tensor in tensors.values())))
    faults = {}
    buffers = itertools.cycle([memoryview(bytearray(_CHUNK_BYTES)) for _ in range(_BUFFERS)])
    hashing: deque[Future[None]] = deque()
    # SHA-256 cannot be split, so it gets a thread to itself while this one reads ahead.
    with ThreadPoolExecutor(1) as hasher:
        for name, tensor in tensors.items():
            for start in range(0, tensor.nbytes, _CHUNK_BYTES):
                if len(hashing) == _BUFFERS:
                    hashing.popleft().result()
                chunk = next(buffers)[: tensor.nbytes - start]
                file.read_into(tensor.offset + start, chunk)
                hashing.append(hasher.submit(digest.update, chunk))
                fault = find_non_finite(chunk, tensor.dtype)
                if fault and (fault == NAN or name not in masks):
                    faults[name] = f"{name} holds {fault}"
                progress(len(chunk))
    return Scan(digest.hexdigest(), tuple(faults.values()))


def can_change_the_model(name: str) -> bool:
    """Tells whether a file at this path in a model's folder may change what is loaded."""
    is_weights = "/" not in name and is_named_like_weights(name.removesuffix(".index.json"))
    return is_weights or is_read_by_a_loader(name) or name in (ADAPTER_CONFIG, "modules.json")


def _files_added_on_the_hub(folder: Folder, names: Iterable[str], manifest: Manifest) -> list[str]:
    """Returns those of `names` that are not the release's, but are allowed in a Hub repository.

    A repository is shared, and a push leaves what others have put there. Only files that no model
    loader reads are allowed. The list is empty unless `folder` is on the Hub or was downloaded from
    it.
    """
    has_receipts = (
        ".cache" in folder.folders and "huggingface" in folder.subfolder(".cache").folders
    )
    is_downloaded = has_receipts or hub_id_in_cache(folder.label)
    strays = sorted({*names} - manifest.every_file - {SIGNATURE})
    return [n for n in strays if not can_change_the_model(n) and (folder.commit or is_downloaded)]


def _is_listed(manifest: Manifest, name: str) -> bool:
    """Tells whether `name` is a component, file or folder, of any path that the manifest lists."""
    return any(name in path.split("/") for path in manifest.files)


def _notice_of_tool_files(folder: Folder, manifest: Manifest) -> Iterator[Check]:
    """Yields a "not run" check naming any top-level files or folders that tools like git added."""
    names = [
        n
        for n in (*folder.files, *folder.folders)
        if is_added_by_a_tool(n) and not _is_listed(manifest, n)
    ]
    if names:
        yield not_run("added by tools", f"no loader reads {', '.join(map(repr, names))}")


def _notice_of_unchecked_behaviour(manifest: Manifest) -> Iterator[Check]:
    """Yields a "not run" check if the model's behaviour was never checked.

    Intact files say nothing of whether the model is right, so the reader is told.
    """
    if manifest.model and "behaviour" not in manifest.assurances:
        yield not_run("behaviour", "it was never checked, as with verify.behaviour: false")


def _changed_tensor_faults(files: Mapping[str, File], changed: list[str]) -> Iterator[str]:
    """Yields "changed tensor: NAME" for each altered tensor in a release's damaged shards.

    `changed` names those of `files` whose SHA-256 is wrong. The tensors are compared with their
    digests in tensors.parquet, so nothing is yielded if that file is missing or has changed too.
    """
    shards = [name for name in changed if name.endswith(".safetensors") and "/" not in name]
    if shards and TENSOR_TABLE in files and TENSOR_TABLE not in changed:
        from weightship.release.tensor_table import read_digests

        # The shard is already named; a header or table too damaged to read adds nothing.
        with contextlib.suppress(InputError, ValueError, OSError, KeyError):
            digests = read_digests(files[TENSOR_TABLE])
            for shard in shards:
                yield from (
                    f"changed tensor: {n}" for n in _changed_tensors_in(files[shard], digests)
                )


def _changed_tensors_in(file: File, digests: Mapping[str, str]) -> list[str]:
    """Names the tensors in a shard whose BLAKE3 digest is not the one that `digests` records."""
    return [
        name
        for name, tensor in read_header(file)[0].items()
        if digests.get(name) != f"blake3:{range_digest(file, tensor.offset, tensor.nbytes).hex()}"
    ]


def _layout_faults(weights: Weights, files: Mapping[str, File]) -> Iterator[str]:
    """Yields a message for each way in which shards and index differ from what transformers writes.

    Examples are a shard that the index omits, missing `format: pt` metadata, and a wrong
    `total_size`.
    """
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


def _config_faults(
    record: ModelRecord, files: Mapping[str, File], tensors: Mapping[str, Tensor]
) -> Iterator[str]:
    """Yields a message for each disagreement between a model's config, tokenizer and tensors.

    Examples are a wrong dtype or `vocab_size`, and a token whose id has no embedding row.
    """
    config = read_json_object(files[CONFIG]) if CONFIG in files else {}
    if record.kind == "model" and not config:
        yield f"{CONFIG} is missing"
    dtype = config.get("dtype") or config.get("torch_dtype")
    if dtype and not any(tensor.dtype == dtype for tensor in tensors.values()):
        yield f"{CONFIG} says {dtype}, but no tensor has that dtype"
    keys = ("vocab_size", "text_vocab_size")
    sizes = [section[key] for section in config_sections(config) for key in keys if key in section]
    rows = None
    for name in record.vocabulary_tensors:
        if name not in tensors or not tensors[name].shape:
            yield f"{name} is missing"
            continue
        rows = tensors[name].shape[0]
        if sizes and rows not in sizes:
            yield f"{name} has {rows} rows, but {CONFIG} says vocab_size {sizes[-1]}"
    if rows is None:
        return
    for token in read_tokens(files).beyond_rows(rows):
        if token not in record.tokens_without_rows:
            yield f"the tokenizer's {token!r} lies past the model's {rows} rows"
    if GENERATION_CONFIG in files:
        # A decoder that writes audio codes has a vocabulary of its own.
        match config.get("decoder_config", config.get("decoder")):
            case {"vocab_size": int(codes)}:
                rows = codes
        stops = read_json_object(files[GENERATION_CONFIG]).get("eos_token_id")
        stops = stops if isinstance(stops, list) else [stops]
        if all(isinstance(stop, int) and stop >= rows for stop in stops) and stops:
            yield f"{GENERATION_CONFIG} stops only at {stops}, past the model's {rows} rows"
