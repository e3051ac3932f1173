"""Connects to object stores through fsspec, splits their URLs, and translates their errors.

`objects` reads through this client, and `upload` writes through it.
"""

import contextlib
import functools
import posixpath
from collections.abc import Iterator
from typing import Any

from weightship.errors import Error, InputError, TransientError, require_extra

_TRANSIENT_STATUSES = (408, 429)
_CREDENTIALS_HINT = (
    "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE; "
    "and AWS_ENDPOINT_URL for a store other than AWS."
)


class Absent(InputError):
    """The store has no such object."""


class Conflict(InputError):
    """A conditional request failed, because the object is not in the state that it required."""


class Collision(TransientError):
    """A request had no effect, because another one for the same object was under way."""


class Unimplemented(InputError):
    """The store does not know a request, or one of its headers."""


class Outdated(InputError):
    """The version of an object that was being read has been replaced or removed."""


@functools.cache
def file_system(scheme: str) -> Any:
    """Returns the process's one fsspec file system for a URL scheme, such as "s3".

    Raises InputError if the package for that scheme is not installed.
    """
    if scheme == "s3":
        require_extra("s3", "s3fs", "An s3:// URL")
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


def client_for(url: str) -> Any:
    """Returns the fsspec file system that serves a URL."""
    return file_system(url.partition("://")[0])


def s3_request(method: str, url: str, **arguments: Any) -> dict[str, Any]:
    """Calls a method of the S3 API on the object at `url`, and returns the response.

    It serves requests that fsspec cannot express, such as conditional ones. A failure is raised as
    one of weightship's errors.
    """
    bucket, key = bucket_and_key(url)
    with translating_errors(url):
        return client_for(url).call_s3(method, Bucket=bucket, Key=key, **arguments)


def bucket_and_key(url: str) -> tuple[str, str]:
    """Splits a store's URL into its bucket and its key. The key of a bare bucket is ""."""
    bucket, _, key = url.partition("://")[2].partition("/")
    return bucket, key


def join_url(folder: str, relative: str) -> str:
    """Returns the URL that a relative path leads to from a folder. `..` cannot leave the bucket."""
    bucket, key = bucket_and_key(folder)
    path = posixpath.normpath(f"/{key}/{relative}".replace("//", "/", 1))
    return f"{folder.partition('://')[0]}://{bucket}{path}".rstrip("/")


@contextlib.contextmanager
def translating_errors(url: str) -> Iterator[None]:
    """Re-raises an object store client's exception from the block as a weightship error.

    The error names `url`. An example is `Absent` for HTTP 404.
    """
    try:
        yield
    except Error:
        raise
    # Each store's client, and its HTTP library, has errors of its own.
    except Exception as error:
        # Neither chained nor quoted: their text can hold an access key or a signed URL.
        raise _translate_error(url, error) from None


def _translate_error(url: str, error: Exception) -> Error:
    """Converts the exception of a failed object store request for `url` to one of weightship's.

    Whatever is not known to be permanent becomes a TransientError, so that it is retried.
    """
    response = getattr(error.__cause__, "response", None) or getattr(error, "response", None)
    response = response if isinstance(response, dict) else {}
    status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    kind = response.get("Error", {}).get("Code") or type(error).__name__
    if kind == "NoSuchBucket":
        return InputError(f"{url}: the store has no such bucket.\nCreate it, or mend its name.")
    if status == 412:
        return Conflict(f"{url} was changed by someone else.")
    # Under SSE-KMS, a part that another run sends again gets a new ETag, so ours is invalid.
    if status == 409 or kind == "InvalidPart":
        return Collision(f"Other requests kept {url} from being written ({kind}).\nRun again.")
    if status == 501:
        return Unimplemented(
            f"The store does not implement a request that is needed for {url} ({kind}).\n"
            "Upgrade it, or use another store."
        )
    if status == 404 or isinstance(error, FileNotFoundError):
        return Absent(f"{url} does not exist.")
    is_denied = status in (401, 403) or isinstance(error, PermissionError)
    if is_denied or any(word in kind for word in ("Credential", "Profile", "Token")):
        return InputError(
            f"The store does not let this process use {url} ({kind}).\n{_CREDENTIALS_HINT}"
        )
    is_refused = 300 <= status < 500 and status not in _TRANSIENT_STATUSES
    if (is_refused and kind != "RequestTimeout") or kind in ("ParamValidationError", "ValueError"):
        return InputError(f"Cannot use {url} ({kind}).\nCheck its name, the endpoint and region.")
    return TransientError(
        f"The store did not answer for {url} ({kind}).\n"
        "Check the endpoint and the network, then run again; an upload resumes."
    )
