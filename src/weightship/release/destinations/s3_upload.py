"""Uploads a release to S3, and sweeps up what overtaken and dead uploads leave.

The release is built and checked on a disk. A run then claims the prefix with an object beside it
that holds the release's records, uploads the files, reads them back, and writes release.json last.
A run that finds a claim for the same files goes on with that claim's records. So a run that resumes
and a run that races write the very bytes of the first, and none replaces an object.

No object of a release is swept, even of an unfinished one: with no lock, a run could finish it at
that moment. Its claim stays with it, so that the next run of that release resumes.
"""

import contextlib
import glob
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from weightship.checkpoints.files.known_names import CARD
from weightship.errors import CheckFailed, Error, InputError, listed
from weightship.interrupts import pass_commit_point
from weightship.progress import Progress
from weightship.references import parent_of
from weightship.release.destinations.object_store import ObjectDestination
from weightship.release.manifest import Manifest, read_manifest
from weightship.release.output import ID_PLACEHOLDER
from weightship.storage.files import File, LocalFile, MemoryFile
from weightship.storage.fsspec_client import Outdated
from weightship.storage.objects import ObjectFile, ObjectFolder, find_marked, find_object
from weightship.storage.parallel import map_in_threads
from weightship.storage.release_files import CHECKSUMS, MANIFEST, SIGNATURE
from weightship.storage.text import json_file, read_json_object
from weightship.storage.upload import (
    OpenUpload,
    new_writer_id,
    open_uploads,
    put,
    put_as,
    remove,
    upload,
    writer_of,
)

_FILES_READ_AT_ONCE = 3

DEAD_AFTER_SECONDS = 24 * 60 * 60

_CLAIM_SUFFIX = ".upload.json"


@dataclass(frozen=True)
class S3Destination(ObjectDestination):
    """A `Destination` in S3, where a claim beside the output keeps runs apart.

    Attributes:
        writer: Marks the release.json that this run writes. A publish that is tried again,
            after the store's replies were lost, knows by it that the release is its own.
    """

    writer: str = field(default_factory=new_writer_id)

    def existing(self, release_id: str) -> Manifest | None:
        """Returns the manifest at the URL where `release_id` would be published, or None.

        It is None for an empty prefix, for an unfinished upload by weightship, and for a release
        that this very run wrote. Raises InputError if anything else that is not a release is there.
        """
        url = self.path(release_id)
        if ObjectFolder(url).is_empty and not find_object(url):
            return None
        # In this order, because a run that finishes writes release.json and then removes its claim.
        is_claimed = find_object(claim_url(url)) is not None
        if record := find_object(f"{url}/{MANIFEST}"):
            if writer_of(record.label) == self.writer:
                return None
            with contextlib.suppress(InputError):
                return read_manifest(record)
        elif is_claimed:
            return None
        raise InputError(
            f"The output {url} exists and is not a release, so it is never replaced.\n"
            "Choose another output, or remove it yourself."
        )

    def commit(self, manifest: Manifest) -> Manifest | None:
        """Publishes the staged files: uploads them, reads them back, and writes release.json last.

        It first claims the prefix with a `.NAME.upload.json` object. Returns the manifest that was
        written, which is that of the first run to claim the prefix, or None if another run finished
        first. Raises InputError if the prefix is claimed for a different release.
        """
        url = self.path(manifest.id)
        records = self._claim(url)
        if records is None:
            is_ours = writer_of(f"{url}/{MANIFEST}") == self.writer
            return read_manifest(ObjectFile(f"{url}/{MANIFEST}")) if is_ours else None
        claimed = read_manifest(records[MANIFEST])
        is_same = claimed.id == manifest.id and all(
            claimed.files.get(name) == manifest.files.get(name)
            for name in {*claimed.files, *manifest.files} - set(records)
        )
        if not is_same or not set(manifest.assurances) <= set(claimed.assurances):
            raise InputError(
                f"The output {url} holds the unfinished upload of a release ({claimed.id}) with "
                "other files, fewer checks or another signature.\nLet that run finish, choose "
                f"another output, or remove that prefix and {claim_url(url)}."
            )
        record = records.pop(MANIFEST)
        files = {name: LocalFile(self.staging / name) for name in manifest.files} | records
        progress = Progress("Uploading", sum(file.size for file in files.values()))
        for name, file in files.items():
            upload(f"{url}/{name}", file, progress)
        digests = {name: file.sha256 for name, file in manifest.files.items()}
        _verify_upload(url, digests | {name: file.sha256() for name, file in records.items()})
        pass_commit_point()
        return claimed if put_as(self.writer, f"{url}/{MANIFEST}", record.read()) else None

    def _claim(self, url: str) -> dict[str, File] | None:
        """Reserves the prefix `url` for an upload, by writing `.NAME.upload.json` beside it.

        That object holds release.json, SHA256SUMS, and any model card and signature. Returns those
        files by name: this run's, or those of another run that reserved the prefix first. Returns
        None if the release is there already, or if the other run's object was just removed or
        rewritten.
        """
        ours: dict[str, File] = {
            name: LocalFile(self.staging / name)
            # The card too, which tells of the checks and the checkpoint's name.
            for name in (CARD, CHECKSUMS, SIGNATURE, MANIFEST)
            if (self.staging / name).exists()
        }
        records = ours if put(claim_url(url), _encode_claim(ours)) else _adopt_claim(url)
        return None if find_object(f"{url}/{MANIFEST}") else records


def sweep_uploads(template: str) -> None:
    """Cleans up after finished and dead uploads at the output URL `template` and beside it.

    It aborts their multipart uploads, and deletes the `.NAME.upload.json` objects that no run needs
    in order to resume. It ignores errors: what cannot be cleaned up now is left to the next run.
    """
    with contextlib.suppress(Error):
        claimed = find_marked(
            glob.escape(parent_of(template)).replace(ID_PLACEHOLDER, "*"), _CLAIM_SUFFIX
        )
        uploads = _uploads_by_output(template)
        for url in sorted({*claimed, *(uploads or ())}):
            with contextlib.suppress(InputError):
                _sweep_output(url, None if uploads is None else uploads[url])


def claim_url(url: str) -> str:
    """Returns the URL of `.NAME.upload.json`, which reserves the prefix `url` for an upload."""
    return f"{parent_of(url)}/.{url.rpartition('/')[2]}{_CLAIM_SUFFIX}"


def prefix_above_id(template: str) -> str:
    """Returns the innermost prefix above the output URL `template` that has no `{id}` in it.

    `s3://bucket/chat/{id}` gives `s3://bucket/chat`.
    """
    return parent_of(template.partition(ID_PLACEHOLDER)[0])


def is_abandoned(written_at: float) -> bool:
    """Tells whether an object was written over a day ago, so that its run counts as dead."""
    # The store's clock is close to ours, or it would refuse our signatures.
    return time.time() - written_at > DEAD_AFTER_SECONDS


def _encode_claim(records: Mapping[str, File]) -> bytes:
    """Packs small files, such as release.json, into one JSON object of their texts by name.

    This is the content of `.NAME.upload.json`, with which a run reserves a prefix.
    """
    texts = {name: file.read().decode(errors="surrogateescape") for name, file in records.items()}
    return json_file("claim", texts).read()


def _decode_claim(claim: File) -> dict[str, File]:
    """Unpacks the files, such as release.json, that a `.NAME.upload.json` holds, by name."""
    return {
        name: MemoryFile(claim.label, str(text).encode(errors="surrogateescape"))
        for name, text in read_json_object(claim).items()
    }


def _adopt_claim(url: str) -> dict[str, File] | None:
    """Joins another run's upload to `url`, by reading its claim, `.NAME.upload.json`.

    Returns the files in the claim, such as release.json, by name, or None if it has just gone or
    been rewritten. An old claim is rewritten, so that it does not look abandoned. Raises InputError
    if the claim is damaged.
    """
    with contextlib.suppress(Outdated):
        if claim := find_object(claim_url(url)):
            records = _decode_claim(claim)
            if set(records) - {CARD, SIGNATURE} != {MANIFEST, CHECKSUMS}:
                raise InputError(f"{claim.label} is damaged.\nRemove it, and {url}.")
            _renew_claim(claim)
            return records
    return None


def _renew_claim(claim: ObjectFile) -> None:
    """Rewrites a `.NAME.upload.json` that is over 12 hours old, to refresh its time.

    Other runs would otherwise soon abort the resumed upload as a dead one. Until its first new part
    arrives, nothing else shows that it has been taken up again.
    """
    if time.time() - claim.written_at > DEAD_AFTER_SECONDS / 2:
        put(claim.label, claim.read(), replacing=claim.etag)


def _verify_upload(url: str, digests: Mapping[str, str]) -> None:
    """Reads back the objects under `url`, and compares their SHA-256 with `digests`, by name.

    Raises CheckFailed if one is missing, extra or changed. release.json is not compared.
    """
    found = {name: at.open() for name, at in ObjectFolder(url).walk().items() if name != MANIFEST}
    progress = Progress("Reading the upload back", sum(file.size for file in found.values()))

    def is_right(name: str) -> bool:
        """Tells whether the object `name` is expected, exists and has the expected SHA-256."""
        if name not in found or name not in digests:
            return False
        digest = found[name].sha256()
        progress(found[name].size)
        return digest == digests[name]

    names = sorted({*found, *digests})
    verdicts = map_in_threads(is_right, names, _FILES_READ_AT_ONCE)
    if wrong := [name for name, verdict in zip(names, verdicts, strict=True) if not verdict]:
        raise CheckFailed(
            f"{url} was not marked as a release, because these objects are not what was "
            f"uploaded:{listed(wrong)}\nRemove them, and run again."
        )


def _uploads_by_output(template: str) -> dict[str, list[OpenUpload]] | None:
    """Returns the unfinished multipart uploads at and beside the output URL `template`.

    They are grouped by the URL of the release that they belong to. Returns None if the store
    refuses to list them.
    """
    found: dict[str, list[OpenUpload]] = defaultdict(list)
    levels = template.count("/") + 1
    try:
        for multipart in open_uploads(f"{prefix_above_id(template)}/"):
            found["/".join(multipart.url.split("/")[:levels])].append(multipart)
    except InputError:  # Only large files need the right to list uploads.
        return None
    return found


def _sweep_output(url: str, uploads: list[OpenUpload] | None) -> None:
    """Aborts the multipart `uploads` of the release at `url`, if it is finished or abandoned.

    Abandoned means that nothing was written for a day. Only uploads of the release's own files are
    aborted. The `.NAME.upload.json` that reserves the prefix is deleted too, unless an unfinished
    release has objects from which a later run can resume.

    Args:
        uploads: None if they cannot be listed. An unfinished release may then still be under way,
            and is left alone.
    """
    claim = find_object(claim_url(url))
    if record := find_object(f"{url}/{MANIFEST}"):
        # A run that is still sending one of these files finds it there, and goes on.
        _abort_uploads(uploads or [], url, record)
        if claim:
            remove(claim.label)
    elif claim and uploads is not None and is_abandoned(claim.written_at):
        objects = [at.open() for at in ObjectFolder(url).walk().values()]
        times = [file.written_at for file in objects]
        for multipart in uploads:
            times += [
                multipart.begun_at,
                *(p["LastModified"].timestamp() for p in multipart.parts()),
            ]
        if all(map(is_abandoned, times)):
            if claimed := _decode_claim(claim).get(MANIFEST):
                _abort_uploads(uploads, url, claimed)
            if not objects:
                remove(claim.label)


def _abort_uploads(uploads: list[OpenUpload], url: str, record: File) -> None:
    """Aborts those multipart `uploads` under `url` whose files the release.json `record` lists.

    Any other upload under that prefix is another program's.
    """
    files = {f"{url}/{name}" for name in read_manifest(record).files}
    for multipart in uploads:
        if multipart.url in files:
            multipart.abort()
