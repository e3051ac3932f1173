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
        """Returns the release that lies where this one would go. Raises if anything else does.

        Returns None for an empty prefix and for a claimed, unfinished upload. It does so as well
        for the release that this run wrote, which `commit` then returns.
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
        """Claims the prefix, uploads and verifies the files, and then writes release.json.

        Returns the manifest that was written, which is that of the first run to claim the prefix.
        Returns None if another run finished first. Raises InputError if the prefix is claimed for a
        different release.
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
        """Claims the prefix, and returns the records to upload, by file name.

        They are this run's, or those of the run that claimed the prefix first. Returns None if the
        release is there already, or the other run's claim has just gone.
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
    """Removes stale claims and multipart uploads, of this output and of those beside it.

    It ignores errors: what cannot be swept now is left to the next run.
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
    """Returns the URL of the hidden object that claims a release's prefix."""
    return f"{parent_of(url)}/.{url.rpartition('/')[2]}{_CLAIM_SUFFIX}"


def prefix_above_id(template: str) -> str:
    """Returns the innermost prefix above the output that does not depend on the id."""
    return parent_of(template.partition(ID_PLACEHOLDER)[0])


def is_abandoned(written_at: float) -> bool:
    """Tells whether an object was written so long ago that the run behind it counts as dead."""
    # The store's clock is close to ours, or it would refuse our signatures.
    return time.time() - written_at > DEAD_AFTER_SECONDS


def _encode_claim(records: Mapping[str, File]) -> bytes:
    """Returns the content of a claim: a JSON object with the text of each record, by file name."""
    texts = {name: file.read().decode(errors="surrogateescape") for name, file in records.items()}
    return json_file("claim", texts).read()


def _decode_claim(claim: File) -> dict[str, File]:
    """Returns the records that a claim holds, by file name."""
    return {
        name: MemoryFile(claim.label, str(text).encode(errors="surrogateescape"))
        for name, text in read_json_object(claim).items()
    }


def _adopt_claim(url: str) -> dict[str, File] | None:
    """Returns the records in another run's claim, or None if it has just gone or been rewritten.

    Raises InputError if the claim is damaged.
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
    """Rewrites an old claim, so that no sweep takes the resumed upload for a dead one.

    Until its first new part arrives, nothing else shows that the upload has been taken up again.
    """
    if time.time() - claim.written_at > DEAD_AFTER_SECONDS / 2:
        put(claim.label, claim.read(), replacing=claim.etag)


def _verify_upload(url: str, digests: Mapping[str, str]) -> None:
    """Reads the uploaded objects back. Raises CheckFailed if one is missing, extra or changed."""
    found = {name: at.open() for name, at in ObjectFolder(url).walk().items() if name != MANIFEST}
    progress = Progress("Reading the upload back", sum(file.size for file in found.values()))

    def is_right(name: str) -> bool:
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
    """Returns the open multipart uploads by release prefix, or None if they cannot be listed."""
    found: dict[str, list[OpenUpload]] = defaultdict(list)
    levels = template.count("/") + 1
    try:
        for multipart in open_uploads(f"{prefix_above_id(template)}/"):
            found["/".join(multipart.url.split("/")[:levels])].append(multipart)
    except InputError:  # Only large files need the right to list uploads.
        return None
    return found


def _sweep_output(url: str, uploads: list[OpenUpload] | None) -> None:
    """Aborts the multipart uploads of one release that is finished, or was abandoned.

    The claim is removed too, unless it has objects of an unfinished release to resume from.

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
    """Aborts the multipart uploads of the files that the manifest in `record` lists.

    Anything else under the prefix is another program's.
    """
    files = {f"{url}/{name}" for name in read_manifest(record).files}
    for multipart in uploads:
        if multipart.url in files:
            multipart.abort()
