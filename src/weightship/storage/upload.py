"""Writes objects to S3 without replacing any. A large one goes in parts, and resumes."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from weightship.errors import InputError, PassingFault
from weightship.storage.files import File
from weightship.storage.objects import find_object
from weightship.storage.store import (
    Absent,
    Conflict,
    bucket_and_key,
    explained,
    s3_request,
    store_of,
)

PART_BYTES = 16 << 20
_MAX_PARTS = 10_000
_PARTS_IN_FLIGHT = 4


def put(url: str, content: bytes, *, replacing: str | None = None) -> bool:
    """Writes a small object, if there is none or it has the ETag `replacing`. Says if it did."""
    condition = {"IfMatch": replacing} if replacing else {"IfNoneMatch": "*"}
    try:
        s3_request("put_object", url, Body=content, **condition)
    except Conflict:
        return False
    return True


def remove(url: str) -> None:
    s3_request("delete_object", url)


def upload(url: str, file: File, progress: Callable[[int], None]) -> None:
    """Leaves an object that is there already as it is: the caller reads it back."""
    is_there = find_object(url) is not None
    if file.size <= PART_BYTES:
        if not is_there:
            put(url, file.read())
        progress(file.size)
        return
    if is_there:
        progress(file.size)
    else:
        try:
            _upload_in_parts(url, file, progress)
        except (Conflict, Absent):  # A run beside this one finished it, and closed the upload.
            if find_object(url) is None:
                raise PassingFault(f"The upload of {url} was aborted.\nRun again.") from None
    for upload_id in _open_uploads(url):
        with contextlib.suppress(InputError):  # Their parts are billed, but harm nothing.
            s3_request("abort_multipart_upload", url, UploadId=upload_id)


def _upload_in_parts(url: str, file: File, progress: Callable[[int], None]) -> None:
    begun = _open_uploads(url)
    upload_id = begun[0] if begun else s3_request("create_multipart_upload", url)["UploadId"]
    stored = {part["PartNumber"]: part["ETag"] for part in _parts(url, upload_id)}
    size = max(PART_BYTES, -(-file.size // _MAX_PARTS))

    def send(number: int) -> dict[str, Any]:
        content = file.read((number - 1) * size, size)
        etag = stored.get(number)
        if not etag or etag.strip('"') != hashlib.md5(content, usedforsecurity=False).hexdigest():
            part = {"UploadId": upload_id, "PartNumber": number, "Body": content}
            etag = s3_request("upload_part", url, **part)["ETag"]
        progress(len(content))
        return {"PartNumber": number, "ETag": etag}

    pool = ThreadPoolExecutor(_PARTS_IN_FLIGHT)
    try:
        parts = list(pool.map(send, range(1, -(-file.size // size) + 1)))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    whole = {"UploadId": upload_id, "MultipartUpload": {"Parts": parts}}
    s3_request("complete_multipart_upload", url, IfNoneMatch="*", **whole)


def _open_uploads(url: str) -> list[str]:
    bucket, key = bucket_and_key(url)
    found: list[str] = []
    markers: dict[str, str] = {}
    while True:
        with explained(url):
            page = store_of(url).call_s3(
                "list_multipart_uploads", Bucket=bucket, Prefix=key, **markers
            )
        found += [each["UploadId"] for each in page.get("Uploads", ()) if each["Key"] == key]
        if not page.get("IsTruncated"):
            return found
        markers = {name: page.get(f"Next{name}", "") for name in ("KeyMarker", "UploadIdMarker")}


def _parts(url: str, upload_id: str) -> Iterator[dict[str, Any]]:
    marker = 0
    while True:
        page = s3_request("list_parts", url, UploadId=upload_id, PartNumberMarker=marker)
        yield from page.get("Parts", ())
        if not page.get("IsTruncated"):
            return
        marker = page["NextPartNumberMarker"]
