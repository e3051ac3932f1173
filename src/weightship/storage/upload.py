"""Writes objects to S3 conditionally, so that no run overwrites another's by accident.

`put` writes a small object. `upload` sends a file of any size: a large one goes in parts, and
resumes where an earlier run stopped.
"""

import contextlib
import hashlib
import random
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from weightship.errors import InputError, TransientError
from weightship.storage.files import File
from weightship.storage.fsspec_client import (
    Absent,
    Collision,
    Conflict,
    Unimplemented,
    bucket_and_key,
    client_for,
    s3_request,
    translating_errors,
)
from weightship.storage.objects import find_object
from weightship.storage.parallel import map_in_threads

PART_BYTES = 16 << 20
_MAX_PARTS = 10_000
_PARTS_IN_FLIGHT = 4
_UPLOAD_ATTEMPTS = 3
_COLLISION_DELAYS = (0.1, 0.4, 1.6, 6.4)
_WRITER_KEY = "weightship-writer"


@dataclass(frozen=True)
class OpenUpload:
    """A multipart upload that is neither complete nor aborted. Its parts are billed.

    Attributes:
        url: The object that the upload would create.
        id: S3's UploadId.
        begun_at: When it was started, in seconds since the epoch. Zero if the store does not say.
    """

    url: str
    id: str
    begun_at: float

    def parts(self) -> Iterator[dict[str, Any]]:
        """Yields S3's description of each part that the store has received so far."""
        marker = 0
        while True:
            page = s3_request("list_parts", self.url, UploadId=self.id, PartNumberMarker=marker)
            yield from page.get("Parts", ())
            if not page.get("IsTruncated"):
                return
            marker = page["NextPartNumberMarker"]

    def abort(self) -> None:
        """Aborts the upload, so that the store discards its parts. A refusal is ignored."""
        with contextlib.suppress(InputError):  # It is closed already, or stays and harms nothing.
            s3_request("abort_multipart_upload", self.url, UploadId=self.id)


def put(url: str, content: bytes, *, replacing: str | None = None) -> bool:
    """Writes a small object conditionally, and returns whether it was written.

    Args:
        replacing: The ETag that the present object must have. With None, there must be no object.
    """
    return put_as(new_writer_id(), url, content, replacing=replacing)


def new_writer_id() -> str:
    """Returns a random UUID in hex, by which a run can tell its S3 writes from other runs'."""
    return uuid.uuid4().hex


def put_as(writer: str, url: str, content: bytes, *, replacing: str | None = None) -> bool:
    """Writes a small S3 object conditionally, with `writer`, the caller's own id, in its metadata.

    `replacing` is the ETag that the present object must have, or None if there must be no object.
    Returns whether the object now carries that id, even if an earlier call wrote it. The id is
    needed because a write whose reply is lost is sent again, and then fails its condition. The
    content alone cannot tell that from another run's write of the same bytes.
    """
    try:
        _put_if(url, replacing, Body=content, Metadata={_WRITER_KEY: writer})
    except Conflict:
        return writer_of(url) == writer
    except TransientError:
        if writer_of(url) != writer:
            raise
    return True


def writer_of(url: str) -> str | None:
    """Returns the writer's id from an S3 object's metadata, or None if the id or object is missing.

    A run stores that id with what it writes, to tell its own writes from other runs'.
    """
    with contextlib.suppress(Absent):
        metadata = s3_request("head_object", url).get("Metadata", {})
        # These are HTTP headers, whose case a store or a proxy may change.
        return {name.lower(): value for name, value in metadata.items()}.get(_WRITER_KEY)
    return None


def remove(url: str) -> None:
    """Deletes an object. One that does not exist is no error."""
    with contextlib.suppress(Absent):
        s3_request("delete_object", url)


def check_conditional_writes(url: str) -> None:
    """Raises InputError unless the store honours both If-None-Match and If-Match on writes.

    A store may silently ignore either, so both are tried on a scratch object at `url`, which is
    deleted afterwards.
    """
    versions: list[str | None] = []

    def is_written(replacing: str | None) -> bool:
        """Tries a conditional write of the scratch object, and tells whether the store took it.

        `replacing` is the ETag to require, or None to require no object. The version that is
        written is added to `versions`, to be deleted later.
        """
        with contextlib.suppress(Conflict):
            versions.append(_put_if(url, replacing, Body=b"{}").get("VersionId"))
            return True
        return False

    try:
        is_written(None)
        for header, replacing in (("If-None-Match", None), ("If-Match", f'"{"0" * 32}"')):
            if is_written(replacing):
                raise _no_conditions_error(url, f"it ignores {header}")
    finally:
        with contextlib.suppress(TransientError):
            _erase_versions(url, [version for version in versions if version])


def upload(url: str, file: File, progress: Callable[[int], None]) -> None:
    """Uploads a file to `url`: in one request if it is small, and otherwise in parts.

    An object that is there already is left as it is, whatever it holds, so the caller must read the
    object back to check it.

    Args:
        progress: Called with each number of bytes that has been sent or did not need sending.
    """
    if find_object(url):
        progress(file.size)
    elif file.size <= PART_BYTES:
        put(url, file.read())
        progress(file.size)
    else:
        _upload_in_parts(url, file, progress)


def open_uploads(prefix: str) -> Iterator[OpenUpload]:
    """Yields the unfinished multipart uploads of all objects whose URL starts with `prefix`."""
    bucket, key = bucket_and_key(prefix)
    markers: dict[str, str] = {}
    while True:
        with translating_errors(prefix):
            page = client_for(prefix).call_s3(
                "list_multipart_uploads", Bucket=bucket, Prefix=key, **markers
            )
        for each in page.get("Uploads", ()):
            begun_at = each["Initiated"].timestamp() if "Initiated" in each else 0.0
            yield OpenUpload(f"s3://{bucket}/{each['Key']}", each["UploadId"], begun_at)
        if not page.get("IsTruncated"):
            return
        markers = {name: page.get(f"Next{name}", "") for name in ("KeyMarker", "UploadIdMarker")}


def _put_if(url: str, replacing: str | None, **arguments: Any) -> dict[str, Any]:
    """Sends a conditional PutObject, and returns S3's response.

    `replacing` is the ETag that the present object must have, or None if there must be no object.
    If that condition fails, this raises Conflict. A request that collides with another for the same
    object is retried after a random delay.
    """
    for delay in _COLLISION_DELAYS:
        with contextlib.suppress(Collision):
            return _write_if("put_object", url, replacing, **arguments)
        time.sleep(delay * random.SystemRandom().random())
    return _write_if("put_object", url, replacing, **arguments)


def _write_if(method: str, url: str, replacing: str | None, **arguments: Any) -> dict[str, Any]:
    """Calls a writing method of the S3 API on a condition, and returns S3's response.

    Args:
        replacing: The ETag that the present object must have. With None, there must be no object.

    Raises:
        Conflict: The condition does not hold.
        InputError: The store does not implement conditional writes.
    """
    condition = {"IfMatch": replacing} if replacing else {"IfNoneMatch": "*"}
    try:
        return s3_request(method, url, **condition, **arguments)
    except Unimplemented:
        raise _no_conditions_error(url, "it answers 501, Not Implemented") from None
    except Absent:
        if replacing:  # S3 answers 404, not 412, where the object has been removed.
            raise Conflict(f"{url} was removed by someone else.") from None
        raise


def _no_conditions_error(url: str, evidence: str) -> InputError:
    """Returns the error for an S3 server that lacks conditional writes.

    `evidence` says how that was found out, such as "it ignores If-Match".
    """
    return InputError(
        f"The store of s3://{bucket_and_key(url)[0]} lacks conditional writes ({evidence}), so "
        "runs could replace each other's releases.\nUpgrade it, use a store that honours "
        "If-None-Match and If-Match on writes, or release to a folder and copy that."
    )


def _erase_versions(url: str, versions: list[str]) -> None:
    """Deletes the given versions of an S3 object, and then the object if it is still there.

    In a bucket with versioning, a plain deletion would keep the versions and add a marker. If the
    store refuses to delete versions, which takes a permission of its own, they stay.
    """
    with contextlib.suppress(InputError):  # Removing a version takes a permission of its own.
        for version in versions:
            s3_request("delete_object", url, VersionId=version)
    if find_object(url):
        remove(url)


def _upload_in_parts(url: str, file: File, progress: Callable[[int], None]) -> None:
    """Uploads a file as a multipart upload, resuming an open one for the same URL if there is one.

    An upload that cannot be completed is aborted. A new one is then started, unless the object has
    appeared meanwhile. Raises TransientError after three attempts.
    """
    open_upload = next((each for each in open_uploads(url) if each.url == url), None)
    for _ in range(_UPLOAD_ATTEMPTS):
        if open_upload is None:
            upload_id = s3_request("create_multipart_upload", url)["UploadId"]
            open_upload = OpenUpload(url, upload_id, time.time())
        with contextlib.suppress(Conflict, Absent, Collision):
            return _finish_upload(open_upload, file, progress)
        # The object is there, from a run beside this one or a request whose reply was lost. Or
        # the upload was aborted, or collided, after which S3 never completes it.
        open_upload.abort()
        if find_object(url):
            return None
        open_upload, progress = None, lambda _: None
    raise TransientError(f"The upload of {url} was aborted {_UPLOAD_ATTEMPTS} times.\nRun again.")


def _finish_upload(open_upload: OpenUpload, file: File, progress: Callable[[int], None]) -> None:
    """Sends the parts of `file` that a multipart upload still lacks, and completes the upload.

    A part that the store holds already is not sent again if its ETag is the MD5 of that part of
    `file`. Raises Conflict if the object exists by then.
    """
    stored = {part["PartNumber"]: part["ETag"] for part in open_upload.parts()}
    size = max(PART_BYTES, -(-file.size // _MAX_PARTS))

    def send(number: int) -> dict[str, Any]:
        """Uploads the part `number`, from 1, unless S3 has it, and returns its number and ETag.

        Either way, its size is reported to `progress`.
        """
        content = file.read((number - 1) * size, size)
        etag = stored.get(number)
        if not etag or etag.strip('"') != hashlib.md5(content, usedforsecurity=False).hexdigest():
            part = {"UploadId": open_upload.id, "PartNumber": number, "Body": content}
            etag = s3_request("upload_part", open_upload.url, **part)["ETag"]
        progress(len(content))
        return {"PartNumber": number, "ETag": etag}

    parts = map_in_threads(send, range(1, -(-file.size // size) + 1), _PARTS_IN_FLIGHT)
    whole = {"UploadId": open_upload.id, "MultipartUpload": {"Parts": parts}}
    _write_if("complete_multipart_upload", open_upload.url, None, **whole)
