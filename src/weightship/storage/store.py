"""Objects in a store, through fsspec, as files and folders."""

import contextlib
import fnmatch
import functools
import glob
import posixpath
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from weightship.errors import Error, InputError, PassingFault
from weightship.extras import require_extra
from weightship.storage.files import File
from weightship.storage.folders import Folder, Location
from weightship.storage.text import parse_json

POINTER_START = b'{\n  "points_to":'
MAX_POINTER_BYTES = 1 << 20

_FIRST_READ_BYTES = 64 << 10
_MAX_READ_AHEAD_BYTES = 16 << 20
_CACHED_BYTES = 64 << 20
_CACHED_BLOCKS = 256
_PASSING_STATUSES = (408, 409, 429)
_CREDENTIALS = (
    "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE; "
    "and AWS_ENDPOINT_URL for a store other than AWS."
)


class Absent(InputError):
    """The store has no such object."""


class Conflict(InputError):
    """The object is not in the state on which a request was conditional."""


class Outdated(InputError):
    """The version of an object that was being read has been replaced or removed."""


@functools.cache
def file_system(scheme: str) -> Any:
    if scheme == "s3":
        require_extra("s3", "An s3:// URL")
    import fsspec

    # Other machines write to the store too, so no listing is reused.
    options: dict[str, Any] = {"use_listings_cache": False, "skip_instance_cache": True}
    if scheme == "s3":
        # Standard mode backs off, with jitter, on throttling, 5xx and lost connections.
        options["config_kwargs"] = {"retries": {"mode": "standard"}, "read_timeout": 120}
    try:
        return fsspec.filesystem(scheme, **options)
    except ImportError as error:
        raise InputError(f"{scheme}:// needs a package that is not installed: {error}.") from None


def store_of(url: str) -> Any:
    return file_system(url.partition("://")[0])


def s3_request(method: str, url: str, **arguments: Any) -> dict[str, Any]:
    """One call of the S3 API on an object, for the conditions that fsspec cannot express."""
    bucket, key = bucket_and_key(url)
    with explained(url):
        return store_of(url).call_s3(method, Bucket=bucket, Key=key, **arguments)


def bucket_and_key(url: str) -> tuple[str, str]:
    bucket, _, key = url.partition("://")[2].partition("/")
    return bucket, key


def joined(folder: str, relative: str) -> str:
    """The URL that a relative path leads to. It cannot leave the bucket."""
    bucket, key = bucket_and_key(folder)
    path = posixpath.normpath(f"/{key}/{relative}".replace("//", "/", 1))
    return f"{folder.partition('://')[0]}://{bucket}{path}".rstrip("/")


def parent_of(url: str) -> str:
    return url.rpartition("/")[0]


class StoreFile(File):
    """One version of an object. Reads that follow each other fetch further and further ahead."""

    def __init__(self, url: str, info: dict[str, Any] | None = None) -> None:
        info = info or _info(url)
        if info["type"] != "file":
            raise InputError(f"{url} is a folder, where a file is needed.")
        self.label = url
        self.size = info["size"]
        written = info.get("LastModified") or info.get("mtime") or info.get("last_modified")
        self.written_at = written.timestamp() if hasattr(written, "timestamp") else 0.0
        self.etag = _etag(info)
        self.fingerprint = f"{self.size}:{self.etag}"

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if offset + buffer.nbytes > self.size:
            raise InputError(f"{self.label} is truncated: it ends at byte {self.size}.")
        buffer = buffer.cast("B")
        while buffer.nbytes:
            start, block = _blocks.at(self, offset)
            if offset >= start + len(block):
                wanted = max(buffer.nbytes, 2 * len(block), _FIRST_READ_BYTES)
                stop = min(offset + min(wanted, _MAX_READ_AHEAD_BYTES), self.size)
                spent, start, block = start, offset, self._fetch(offset, stop)
                _blocks.keep(self, start, block, instead_of=spent)
            piece = memoryview(block)[offset - start :][: buffer.nbytes]
            buffer[: piece.nbytes] = piece
            offset, buffer = offset + piece.nbytes, buffer[piece.nbytes :]

    def check_unchanged(self) -> None:
        with contextlib.suppress(Absent):
            if StoreFile(self.label).fingerprint != self.fingerprint:
                raise self._rewritten()

    def _fetch(self, start: int, stop: int) -> bytes:
        try:
            with explained(self.label):
                if self.label.startswith("s3://"):
                    content = self._fetch_this_version(start, stop)
                else:
                    content = store_of(self.label).cat_file(self.label, start, stop)
        except Conflict:
            raise self._rewritten() from None
        except Absent:
            raise Outdated(f"{self.label} was removed during the run.") from None
        if len(content) != stop - start:
            self.check_unchanged()
            raise PassingFault(f"The store sent only part of {self.label}.\nRun again.")
        return content

    def _fetch_this_version(self, start: int, stop: int) -> bytes:
        from fsspec.asyn import sync

        def fetch() -> bytes:
            span = f"bytes={start}-{stop - 1}"
            body = s3_request("get_object", self.label, Range=span, IfMatch=self.etag)["Body"]
            with explained(self.label):
                return sync(store_of(self.label).loop, _read_to_end, body)

        try:
            return fetch()
        except PassingFault:  # The client retries a request, but not a body that breaks off.
            return fetch()

    def _rewritten(self) -> Outdated:
        return Outdated(
            f"{self.label} was rewritten during the run.\nRun again once its writer has finished."
        )


class StoreFolder(Folder):
    """The objects under a prefix. One that has none is an empty folder."""

    def __init__(self, url: str) -> None:
        self.label = url
        entries = []
        with contextlib.suppress(Absent), explained(url):
            entries = store_of(url).ls(f"{url}/", detail=True)
        prefix = url.partition("://")[2].strip("/") + "/"
        self._objects: dict[str, dict[str, Any]] = {}
        folders = set()
        for entry in entries:
            path = entry["name"].lstrip("/")
            name = path.removeprefix(prefix).rstrip("/")
            # A key may be anything, such as a folder's marker; a name here becomes a file's.
            if not path.startswith(prefix) or name in ("", ".", "..") or "/" in name:
                continue
            if entry["type"] == "file":
                self._objects[name] = entry
            else:
                folders.add(name)
        self.files, self.folders = tuple(sorted(self._objects)), tuple(sorted(folders))

    @property
    def is_empty(self) -> bool:
        return not (self.files or self.folders)

    def open(self, name: str) -> File:
        return StoreFile(f"{self.label}/{name}", self._objects.get(name))

    def subfolder(self, name: str) -> Folder:
        return StoreFolder(f"{self.label}/{name}")


def locate_in_store(url: str) -> Location:
    """A prefix or an object. A `latest` pointer stands for its release, as a link would."""
    folder = StoreFolder(url)
    if not folder.is_empty or not bucket_and_key(url)[1]:
        return Location(folder)
    while True:
        with contextlib.suppress(Outdated):  # The pointer moved just now.
            file = find_object(url)
            pointer = file and read_pointer(file)
            break
    if file is None:
        raise Absent(f"{url} does not exist.")
    if pointer:
        return Location(StoreFolder(joined(parent_of(url), pointer["points_to"])))
    return Location(StoreFolder(parent_of(url)), file.name)


def matches(pattern: str) -> list[str]:
    """The objects and prefixes that fit a pattern, in which `*` stays within one level."""
    scheme, _, path = pattern.partition("://")
    bucket, *levels = path.split("/")
    found = [f"{scheme}://{bucket}"]
    for number, level in enumerate(levels, 1):
        if number < len(levels) and not glob.has_magic(level):
            found = [f"{url}/{level}" for url in found]
            continue
        found = [
            f"{folder.label}/{name}"
            for folder in map(StoreFolder, found)
            for name in (*folder.folders, *(folder.files if number == len(levels) else ()))
            if fnmatch.fnmatchcase(name, level) and (name[0] != "." or level[0] == ".")
        ]
    return sorted(found)


def find_object(url: str) -> StoreFile | None:
    with contextlib.suppress(Absent):
        if (info := _info(url))["type"] == "file":
            return StoreFile(url, info)
    return None


def read_pointer(file: File) -> dict[str, Any] | None:
    """The content of a `latest` pointer; None for any other object."""
    if file.size > MAX_POINTER_BYTES or file.read(0, len(POINTER_START)) != POINTER_START:
        return None
    pointer = parse_json(file.read(), file.label)
    return pointer if isinstance(pointer["points_to"], str) else None


@contextlib.contextmanager
def explained(url: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    # Each store's client, and its HTTP library, has errors of its own.
    except Exception as error:
        # Neither chained nor quoted: their text can hold an access key or a signed URL.
        raise _explain(url, error) from None


def _explain(url: str, error: Exception) -> Error:
    response = getattr(error.__cause__, "response", None) or getattr(error, "response", None)
    response = response if isinstance(response, dict) else {}
    status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    kind = response.get("Error", {}).get("Code") or type(error).__name__
    if kind == "NoSuchBucket":
        return InputError(f"{url}: the store has no such bucket.\nCreate it, or mend its name.")
    if status == 412:
        return Conflict(f"{url} was changed by someone else.")
    if status == 404 or isinstance(error, FileNotFoundError):
        return Absent(f"{url} does not exist.")
    is_denied = status in (401, 403) or isinstance(error, PermissionError)
    if is_denied or any(word in kind for word in ("Credential", "Profile", "Token")):
        return InputError(
            f"The store does not let this process use {url} ({kind}).\n{_CREDENTIALS}"
        )
    is_refused = 300 <= status < 500 and status not in _PASSING_STATUSES
    if (is_refused and kind != "RequestTimeout") or kind in ("ParamValidationError", "ValueError"):
        return InputError(f"Cannot use {url} ({kind}).\nCheck its name, the endpoint and region.")
    return PassingFault(
        f"The store did not answer for {url} ({kind}).\n"
        "Check the endpoint and the network, then run again; an upload resumes."
    )


def _info(url: str) -> dict[str, Any]:
    with explained(url):
        return store_of(url).info(url)


def _etag(info: dict[str, Any]) -> str:
    return str(info.get("ETag") or info.get("etag") or info.get("created"))


async def _read_to_end(body: Any) -> bytes:
    try:
        return await body.read()
    finally:
        body.close()


class _Blocks:
    """What was last fetched, under one limit for all files: a checkpoint may have thousands."""

    def __init__(self) -> None:
        self._blocks: OrderedDict[tuple[weakref.ref[File], int], bytes] = OrderedDict()
        self._lock = threading.Lock()

    def at(self, file: File, offset: int) -> tuple[int, bytes]:
        """The start and bytes of a block that holds `offset`, or else of one that ends there."""
        found = offset, b""
        with self._lock:
            for (owner, start), block in self._blocks.items():
                if owner() is file and start <= offset <= start + len(block):
                    found = start, block
                    if offset < start + len(block):
                        self._blocks.move_to_end((owner, start))
                        break
        return found

    def keep(self, file: File, start: int, block: bytes, *, instead_of: int) -> None:
        with self._lock:
            self._blocks.pop((weakref.ref(file), instead_of), None)
            self._blocks[weakref.ref(file), start] = block
            while (
                len(self._blocks) > _CACHED_BLOCKS
                or sum(map(len, self._blocks.values())) > _CACHED_BYTES
            ):
                self._blocks.popitem(last=False)


_blocks = _Blocks()
