"""Reads the objects in an object store, such as S3, as files and folders."""

import contextlib
import datetime
import fnmatch
import glob
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from weightship.errors import InputError, TransientError
from weightship.references import parent_of
from weightship.storage.files import File
from weightship.storage.folders import Folder, Location
from weightship.storage.fsspec_client import (
    Absent,
    Conflict,
    Outdated,
    bucket_and_key,
    client_for,
    join_url,
    s3_request,
    translating_errors,
)
from weightship.storage.text import parse_json

POINTER_START = b'{\n  "points_to":'
MAX_POINTER_BYTES = 1 << 20

_FIRST_READ_BYTES = 64 << 10
_MAX_READ_AHEAD_BYTES = 16 << 20
_CACHED_BYTES = 64 << 20
_CACHED_BLOCKS = 256
_BODY_ATTEMPTS = 3
_LISTING_ATTEMPTS = 10

Content = TypeVar("Content")


class ObjectFile(File):
    """One version of an object, read by range requests.

    Sequential reads fetch further and further ahead. On S3, a read raises Outdated if the object
    has been replaced since it was opened.

    Attributes:
        etag: The store's tag of this version, on which a request can be made conditional.
    """

    def __init__(self, url: str, info: dict[str, Any] | None = None) -> None:
        """Opens the object. `info` is its entry in a listing, which saves a request."""
        info = info or _fetch_info(url)
        if info["type"] != "file":
            raise InputError(f"{url} is a folder, where a file is needed.")
        self.label = url
        self.size = info["size"]
        written = info.get("LastModified") or info.get("mtime") or info.get("last_modified")
        self.written_at = written.timestamp() if isinstance(written, datetime.datetime) else 0.0
        self.etag = _etag(info)
        self.fingerprint = f"{self.size}:{self.etag}"

    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fills the buffer from `offset` on, from cached byte ranges or else from the store.

        Sequential reads fetch ahead, twice as much each time, up to a limit.
        """
        if offset + buffer.nbytes > self.size:
            raise InputError(f"{self.label} is truncated: it ends at byte {self.size}.")
        buffer = buffer.cast("B")
        while buffer.nbytes:
            start, block = _block_cache.find(self, offset)
            if offset >= start + len(block):
                wanted = max(buffer.nbytes, 2 * len(block), _FIRST_READ_BYTES)
                stop = min(offset + min(wanted, _MAX_READ_AHEAD_BYTES), self.size)
                previous, start, block = start, offset, self._fetch(offset, stop)
                _block_cache.add(self, start, block, instead_of=previous)
            piece = memoryview(block)[offset - start :][: buffer.nbytes]
            buffer[: piece.nbytes] = piece
            offset, buffer = offset + piece.nbytes, buffer[piece.nbytes :]

    def check_unchanged(self) -> None:
        """Raises Outdated if the store now holds another version. A deleted object passes."""
        with contextlib.suppress(Absent):
            if ObjectFile(self.label).fingerprint != self.fingerprint:
                raise self._rewritten_error()

    def _fetch(self, start: int, stop: int) -> bytes:
        """Downloads the object's bytes from `start` up to `stop`.

        Raises:
            Outdated: The object has been replaced or removed.
            TransientError: The store sent only part of the range.
        """
        try:
            if self.label.startswith("s3://"):
                content = self._fetch_this_version(start, stop)
            else:
                with translating_errors(self.label):
                    content = client_for(self.label).cat_file(self.label, start, stop)
        except (Conflict, Absent):
            if find_object(self.label):
                raise self._rewritten_error() from None
            raise Outdated(f"{self.label} was removed during the run.") from None
        if len(content) != stop - start:
            self.check_unchanged()
            raise TransientError(f"The store sent only part of {self.label}.\nRun again.")
        return content

    def _fetch_this_version(self, start: int, stop: int) -> bytes:
        """Downloads a byte range from S3, on condition that the object's ETag is still `self.etag`.

        A response that breaks off is requested again. Returns b"" if all three attempts break off.
        """
        from fsspec.asyn import sync

        span = f"bytes={start}-{stop - 1}"
        for _ in range(_BODY_ATTEMPTS):
            body = s3_request("get_object", self.label, Range=span, IfMatch=self.etag)["Body"]
            # The client retries a request, but not a body that breaks off.
            with contextlib.suppress(TransientError), translating_errors(self.label):
                return sync(client_for(self.label).loop, _read_to_end, body)
        return b""

    def _rewritten_error(self) -> Outdated:
        """Returns the error for an object that was replaced while it was being read."""
        return Outdated(
            f"{self.label} was rewritten during the run.\nRun again once its writer has finished."
        )


class ObjectFolder(Folder):
    """The objects and prefixes directly under a prefix. A prefix with none is an empty folder."""

    def __init__(self, url: str) -> None:
        """Lists the objects and prefixes directly under `url`, by asking the store."""
        self.label = url
        entries = []
        with contextlib.suppress(Absent), translating_errors(url):
            entries = client_for(url).ls(f"{url}/", detail=True)
        prefix = url.partition("://")[2].strip("/") + "/"
        self._objects: dict[str, dict[str, Any]] = {}
        folders = set()
        for entry in entries:
            path = entry["name"].lstrip("/")
            name = path.removeprefix(prefix).rstrip("/")
            # A key may be any text, such as a folder's marker, but these names become file names.
            if not path.startswith(prefix) or name in ("", ".", "..") or "/" in name:
                continue
            if entry["type"] == "file":
                self._objects[name] = entry
            else:
                folders.add(name)
        self.files, self.folders = tuple(sorted(self._objects)), tuple(sorted(folders))

    @property
    def is_empty(self) -> bool:
        """Whether the prefix has no objects and no further prefixes under it."""
        return not (self.files or self.folders)

    def open(self, name: str) -> File:
        """Opens the object `name`. On S3, reads are pinned to the version that the listing saw."""
        # Only S3 is known to list the same version that it gives when asked for one object.
        listed = self._objects.get(name) if self.label.startswith("s3://") else None
        return ObjectFile(f"{self.label}/{name}", listed)

    def subfolder(self, name: str) -> Folder:
        """Lists a prefix one level down, with a new request to the store."""
        return ObjectFolder(f"{self.label}/{name}")


def locate_in_store(url: str) -> Location:
    """Returns the location of a bucket, prefix or object. Raises Absent if nothing is at `url`.

    A `latest` pointer, the JSON object that stands in for a symbolic link in a store, gives the
    folder of the release that it names.
    """
    folder = ObjectFolder(url)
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
        return Location(ObjectFolder(join_url(parent_of(url), pointer["points_to"])))
    return Location(ObjectFolder(parent_of(url)), file.name)


def glob_objects(pattern: str) -> list[str]:
    """Returns the sorted URLs of the objects and prefixes that match a glob pattern.

    As on a disk, `*` stays within one level, and does not match a dot at the start of a name.
    """
    scheme, _, path = pattern.partition("://")
    bucket, *levels = path.split("/")
    found = [f"{scheme}://{bucket}"]
    for number, level in enumerate(levels, 1):
        if number < len(levels) and not glob.has_magic(level):
            found = [f"{url}/{level}" for url in found]
            continue
        found = [
            f"{folder.label}/{name}"
            for folder in map(ObjectFolder, found)
            for name in (*folder.folders, *(folder.files if number == len(levels) else ()))
            if fnmatch.fnmatchcase(name, level) and (name[0] != "." or level[0] == ".")
        ]
    return sorted(found)


def find_marked(pattern: str, suffix: str) -> Iterator[str]:
    """Yields FOLDER/NAME for each hidden S3 object whose URL is FOLDER/.NAME plus `suffix`.

    The folders that match the glob `pattern` are searched. With the suffix ".upload.json",
    `s3://b/chat/.6c1a.upload.json` gives `s3://b/chat/6c1a`, which need not exist itself.
    """
    for folder in glob_objects(pattern) if glob.has_magic(pattern) else [pattern]:
        bucket, prefix = bucket_and_key(f"{folder}/.")
        # Listing only the names that start with a dot takes one request, however full the folder.
        arguments, is_truncated = {"Bucket": bucket, "Prefix": prefix, "Delimiter": "/"}, True
        while is_truncated:
            with translating_errors(folder):
                page = client_for(folder).call_s3("list_objects_v2", **arguments)
            for name in (each["Key"].removeprefix(prefix) for each in page.get("Contents", ())):
                if name.endswith(suffix):
                    yield f"{folder}/{name.removesuffix(suffix)}"
            if is_truncated := page.get("IsTruncated"):
                arguments["ContinuationToken"] = page["NextContinuationToken"]


def read_objects(url: str, read: Callable[[File], Content]) -> dict[str, Content]:
    """Calls `read` on each object directly under the prefix `url`, and returns the results by URL.

    Objects named `.*.json`, such as those that mark an upload or a deletion, are left out. If an
    object is rewritten or removed before it is read, the prefix is listed and read again. After ten
    attempts, Outdated is raised.
    """

    def attempt() -> dict[str, Content]:
        """Lists the prefix once, and returns `read` of each object but `.*.json`, by URL."""
        folder = ObjectFolder(url)
        names = (name for name in folder.files if not fnmatch.fnmatchcase(name, ".*.json"))
        return {f"{url}/{name}": read(folder.open(name)) for name in names}

    for _ in range(_LISTING_ATTEMPTS - 1):
        with contextlib.suppress(Outdated):
            return attempt()
    return attempt()


def find_object(url: str) -> ObjectFile | None:
    """Opens the object at a URL. Returns None if there is none, or only a prefix."""
    with contextlib.suppress(Absent):
        if (info := _fetch_info(url))["type"] == "file":
            return ObjectFile(url, info)
    return None


def read_pointer(file: File) -> dict[str, Any] | None:
    """Returns the parsed content of a `latest` pointer, or None if the file is anything else.

    A store has no symbolic links, so there `latest` is a small JSON object whose first key,
    `points_to`, holds the relative path of the release.
    """
    if file.size > MAX_POINTER_BYTES or file.read(0, len(POINTER_START)) != POINTER_START:
        return None
    pointer = parse_json(file.read(), file.label)
    return pointer if isinstance(pointer["points_to"], str) else None


def _fetch_info(url: str) -> dict[str, Any]:
    """Asks the store for fsspec's description of an object or prefix. Raises Absent for neither."""
    with translating_errors(url):
        return client_for(url).info(url)


def _etag(info: dict[str, Any]) -> str:
    """Returns an object's ETag from fsspec's `info`, or its creation time if it has no ETag."""
    return str(info.get("ETag") or info.get("etag") or info.get("created"))


async def _read_to_end(body: Any) -> bytes:
    """Reads the whole body of an S3 response, and closes it even if the read fails."""
    try:
        return await body.read()
    finally:
        body.close()


class _BlockCache:
    """A cache of the byte ranges that were last fetched from stores.

    All files share one limit, because a checkpoint may have thousands of them.
    """

    def __init__(self) -> None:
        self._block_cache: OrderedDict[tuple[weakref.ref[File], int], bytes] = OrderedDict()
        self._lock = threading.Lock()

    def find(self, file: File, offset: int) -> tuple[int, bytes]:
        """Returns the start and the bytes of the file's cached block that holds `offset`.

        Failing that, it returns a block that ends at `offset`, whose size tells how far to read
        ahead, or else an empty block that starts there.
        """
        found = offset, b""
        with self._lock:
            for (owner, start), block in self._block_cache.items():
                if owner() is file and start <= offset <= start + len(block):
                    found = start, block
                    if offset < start + len(block):
                        self._block_cache.move_to_end((owner, start))
                        break
        return found

    def add(self, file: File, start: int, block: bytes, *, instead_of: int) -> None:
        """Caches `block`, the bytes of `file` from `start` on, evicting the least recently used.

        Args:
            instead_of: The start of an earlier block of `file` to drop, since it has been read to
                its end.
        """
        with self._lock:
            self._block_cache.pop((weakref.ref(file), instead_of), None)
            self._block_cache[weakref.ref(file), start] = block
            while (
                len(self._block_cache) > _CACHED_BLOCKS
                or sum(map(len, self._block_cache.values())) > _CACHED_BYTES
            ):
                self._block_cache.popitem(last=False)


_block_cache = _BlockCache()
