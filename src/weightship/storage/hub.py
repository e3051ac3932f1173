"""Reads a Hub repository as a folder. Files are fetched when opened, all from one commit.

A repository can be opened without the network too. The Hub's cache holds only the files that
someone asked for, so it cannot say which ones exist. That takes a listing: one that `hf download`
left beside the files, or one that weightship saved.
"""

import contextlib
import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import huggingface_hub
from huggingface_hub import constants, errors, utils
from huggingface_hub.file_download import repo_folder_name

from weightship.errors import Error, InputError, NotThere, TransientError, first_line
from weightship.progress import Progress
from weightship.redaction import redact_logs_of, redacted
from weightship.storage.cache_folder import cache_folder
from weightship.storage.disk_writes import draft_of
from weightship.storage.files import File, LocalFile
from weightship.storage.folders import Folder

_REFUSALS = (400, 401, 403, 404)
_RETRY_PAUSES_SECONDS = (0.5, 1.0, 2.0)
_TIMEOUT_SECONDS = 30

T = TypeVar("T")

# HF_ENDPOINT may hold a password, and a download is redirected to a signed URL.
redact_logs_of("httpx2", "huggingface_hub.file_download", "huggingface_hub.utils._http")


@dataclass(frozen=True)
class CommitListing:
    """The paths of all files in one commit of a Hub repository."""

    repository: str
    commit: str
    paths: tuple[str, ...]


class HubFolder(Folder):
    """A folder in one commit of a Hub repository.

    It lists every file of the commit, cached or not, so a file that cannot be fetched is an error
    rather than an absence.
    """

    commit: str

    def __init__(self, listing: CommitListing, *, download: bool, prefix: str = "") -> None:
        """Picks the entries of the folder `prefix`, "" or like "onnx/", from a commit's listing.

        `download` says whether opening a file downloads it, or reads it by range requests.
        """
        self.label = f"{listing.repository}/{prefix}".rstrip("/")
        self.commit = listing.commit
        self._listing = listing
        self._download = download
        self._prefix = prefix
        inside = [path.removeprefix(prefix) for path in listing.paths if path.startswith(prefix)]
        self.files = tuple(sorted(path for path in inside if "/" not in path))
        self.folders = tuple(sorted({path.split("/")[0] for path in inside if "/" in path}))

    def open(self, name: str) -> File:
        """Opens the file `name`, from the Hub's cache if it is there.

        An uncached file is downloaded if the folder was opened with `download`, and is otherwise
        read by range requests.
        """
        repository, path = self._listing.repository, self._prefix + name
        label = f"{self.label}/{name}"
        cached = huggingface_hub.try_to_load_from_cache(repository, path, revision=self.commit)
        if isinstance(cached, str):
            return LocalFile(Path(cached))
        url = huggingface_hub.hf_hub_url(repository, path, revision=self.commit)
        # This precedes a download too, which takes half a minute to give up on a Hub that is down.
        size = _request(label, lambda: huggingface_hub.get_hf_file_metadata(url)).size
        if self._download:
            bar = _logging_bar(Progress(f"Downloading {label}", size or 0))
            downloaded = _request(
                label,
                lambda: huggingface_hub.hf_hub_download(
                    repository, path, revision=self.commit, tqdm_class=bar
                ),
            )
            return LocalFile(Path(downloaded))
        if size is None:
            raise _no_ranges_error(label)
        return HubFile(label, url, size, self.commit)

    def subfolder(self, name: str) -> Folder:
        """Returns a subfolder from the same listing, without a request to the Hub."""
        return HubFolder(self._listing, download=self._download, prefix=f"{self._prefix}{name}/")


class HubFile(File):
    """A file that stays on the Hub. Each read is one request, for just those bytes."""

    def __init__(self, label: str, url: str, size: int, commit: str) -> None:
        self.label = label
        self.size = size
        self.fingerprint = f"{size}:{commit}"
        self.written_at = 0.0
        self._url = url

    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fills the buffer from `offset` on with one range request, retrying transient failures."""
        stop = offset + buffer.nbytes
        if stop > self.size:
            raise InputError(f"{self.label} is truncated: it ends at byte {self.size}.")
        if buffer.nbytes:
            buffer.cast("B")[:] = _request(self.label, lambda: self._fetch(offset, stop))

    def check_unchanged(self) -> None:
        """Does nothing, since a commit's files never change."""

    def _fetch(self, start: int, stop: int) -> bytes:
        """Downloads the file's bytes from `start` up to `stop`, with one request to the Hub.

        Raises:
            TransientError: The server would send the whole file instead of the range.
            OSError: The answer has the wrong length.
        """
        span = f"{start}-{stop - 1}"
        headers = utils.build_hf_headers(
            headers={"Range": f"bytes={span}", "Accept-Encoding": "identity"}
        )
        session = huggingface_hub.get_session()
        with session.stream("GET", self._url, headers=headers, timeout=_TIMEOUT_SECONDS) as answer:
            utils.hf_raise_for_status(answer)
            is_the_range = answer.headers.get("Content-Range", "").startswith(f"bytes {span}/")
            if not is_the_range and stop - start < self.size:
                raise _no_ranges_error(self.label)
            content = answer.read()
        if len(content) != stop - start:
            raise OSError(f"it sent {len(content)} of {stop - start} bytes")
        return content


def _logging_bar(progress: Progress) -> type[utils.tqdm]:
    """Returns a class of bar for `hf_hub_download` that draws nothing, and feeds `progress`.

    The library's own bar shows only in a terminal, so a flow's page would stay silent.
    """

    class LoggingBar(utils.tqdm):
        """Counts the bytes that have reached the file."""

        def __init__(self, **options: Any) -> None:
            """Counts what an earlier, broken download has left."""
            super().__init__(**options | {"disable": True})
            progress(options.get("initial", 0))

        def update(self, size: int = 1) -> None:
            """Counts `size` more bytes."""
            progress(size)

        def update_transfer(self, *_: Any, **__: Any) -> None:
            """Ignores Xet's network traffic. Without this, Xet would report it to `update` too."""

        set_transfer_postfix_str = update_transfer

    return LoggingBar


def open_repository(reference: str, *, download: bool = True) -> HubFolder:
    """Lists the Hub repository `id` or `id@revision`, and returns its top folder.

    The list of files is saved in weightship's cache. If the Hub does not answer, the last saved
    list is used, and if there is none, this raises TransientError.

    Args:
        download: Whether opening a file downloads it into the Hub's cache. If not, a file that is
            not cached is read where it is, by range requests.
    """
    repository, _, revision = reference.partition("@")
    revision = revision or "main"
    try:
        info = _request(
            reference,
            lambda: huggingface_hub.model_info(
                repository, revision=revision, timeout=_TIMEOUT_SECONDS
            ),
        )
    except TransientError as fault:
        if listing := _load_listing(repository, revision):
            return HubFolder(listing, download=download)
        if snapshot := _cached_snapshot(repository, revision):
            raise TransientError(
                f"The Hub cannot be reached, and nothing says whether its cache holds all of "
                f"{reference}.\nWith the network, run `hf download {repository} --revision "
                f"{revision}`. Or, if you know the copy to be whole, name it as a path: {snapshot}"
            ) from fault
        raise
    paths = tuple(file.rfilename for file in info.siblings or [])
    listing = CommitListing(repository, str(info.sha), paths)
    _save_listing(listing, revision)
    return HubFolder(listing, download=download)


def former_commit(repository: str, when: float) -> str | None:
    """Returns the commit that a Hub repository's main branch was at, at the Unix time `when`.

    Returns None if the repository has not changed since `when`, or had no commit yet.
    """
    info = _request(
        repository, lambda: huggingface_hub.model_info(repository, timeout=_TIMEOUT_SECONDS)
    )
    if info.last_modified is None or info.last_modified.timestamp() <= when:
        return None
    commits = _request(repository, lambda: huggingface_hub.list_repo_commits(repository))
    return next((each.commit_id for each in commits if each.created_at.timestamp() <= when), None)


def _no_ranges_error(label: str) -> TransientError:
    """Returns the error for a Hub endpoint that does not serve range requests for a file."""
    return TransientError(
        f"The Hub does not send parts of {label}, only the whole.\n"
        "Download it with `hf download`, or name a local copy."
    )


def _request(what: str, request: Callable[[], T]) -> T:
    """Calls `request`, which talks to the Hub, and returns its result.

    A transient failure is retried up to three times, unless the Hub's offline mode is on. A
    library's exception is raised as one of weightship's errors, whose message names `what`, the
    repository or file.
    """
    pauses = [] if huggingface_hub.is_offline_mode() else list(_RETRY_PAUSES_SECONDS)
    while True:
        try:
            return request()
        except Error:
            raise
        # The Hub client lets the errors of its HTTP library through, and that library varies.
        except Exception as error:
            translated = _translate_error(what, error)
            if not pauses or not isinstance(translated, TransientError):
                raise translated from None  # A traceback would show the URL.
        time.sleep(pauses.pop(0))


def _translate_error(what: str, error: Exception) -> Error:
    """Converts the exception of a failed Hub request for `what` to the error that the user sees.

    A malformed id or a refusal, such as for a gated, private or missing repository, gives an
    InputError. Other failures give a TransientError.
    """
    if isinstance(error, errors.GatedRepoError):
        return InputError(
            f"{what} is gated on the Hub.\n"
            "Accept its terms there, then set HF_TOKEN or run `hf auth login`."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return InputError(f"{what}: the Hub has no such revision.")
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in _REFUSALS or isinstance(error, errors.HFValidationError):
        return NotThere(
            f"{what} is not on disk, and the Hub does not serve it.\n"
            "Check the spelling; for a private model, set HF_TOKEN."
        )
    return TransientError(
        f"{what} is not on disk, and the Hub cannot be reached: {redacted(first_line(error))}\n"
        "Check the network, or name a local copy."
    )


def _save_listing(listing: CommitListing, revision: str) -> None:
    """Caches a Hub commit's list of files for offline use, under `revision` and the commit hash.

    A cache that cannot be written to is no error.
    """
    record = json.dumps({"commit": listing.commit, "paths": listing.paths})
    for name in {revision, listing.commit}:
        path = _listing_path(listing.repository, name)
        with contextlib.suppress(OSError), draft_of(path) as draft:
            draft.write_text(record, encoding="ascii")


def _load_listing(repository: str, revision: str) -> CommitListing | None:
    """Returns the cached list of files of a Hub repository's `revision`, without the network.

    If weightship's cache and huggingface_hub's disagree on the revision's commit, the more recently
    written one decides. Returns None if neither has a list of that commit's files.
    """
    commit = _cached_commit(repository, revision)
    resolved_at = _written_at(_hub_folder(repository) / "refs" / revision)
    if resolved_at > _written_at(_listing_path(repository, revision)):
        revision = commit
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        record = json.loads(_listing_path(repository, revision).read_bytes())
        return CommitListing(repository, record["commit"], tuple(record["paths"]))
    with contextlib.suppress(errors.CachedRepoTreeNotFoundError):
        tree = huggingface_hub.get_cached_repo_tree(repository, revision=commit)
        return CommitListing(repository, commit, tuple(file.path for file in tree))
    return None


def _cached_snapshot(repository: str, revision: str) -> Path | None:
    """Returns the folder in which the Hub's cache has some of the revision's files, or None."""
    snapshot = _hub_folder(repository) / "snapshots" / _cached_commit(repository, revision)
    return snapshot if snapshot.is_dir() else None


def _cached_commit(repository: str, revision: str) -> str:
    """Returns the commit that the Hub's cache has for `revision`, or else `revision` itself."""
    with contextlib.suppress(errors.RevisionResolutionError):
        return huggingface_hub.resolve_revision(
            repository, revision=revision, local_files_only=True
        ).resolved
    return revision


def _hub_folder(repository: str) -> Path:
    """Returns the repository's folder in huggingface_hub's cache."""
    return Path(constants.HF_HUB_CACHE) / repo_folder_name(repo_id=repository, repo_type="model")


def _listing_path(repository: str, revision: str) -> Path:
    """Returns the path in weightship's cache for the list of files of a repository's `revision`."""
    return cache_folder() / "hub" / f"{quote(f'{repository}@{revision}', safe='')}.json"


def _written_at(path: Path) -> int:
    """Returns a file's modification time in nanoseconds, or zero if that cannot be read."""
    with contextlib.suppress(OSError):
        return path.stat().st_mtime_ns
    return 0
