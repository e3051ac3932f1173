"""Parses references: the paths, Hub ids and URLs by which a user names a model or a location.

Nothing here opens a file or uses the network; `storage.locate` does that. The client's wheel
includes this module, so its imports are relative.
"""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from .errors import InputError

# The URL schemes of object stores. fsspec reads them all alike.
_STORE_SCHEMES = ("s3", "gs", "gcs", "az", "memory")
HUB_SCHEME = "hf://"

_CREDENTIALS = re.compile(r"://([^/]*[:@]|.*\?)", re.DOTALL)
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@[\w./-]+)?", re.ASCII)
_FILE_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".safetensors", ".json", ".jsonl", ".parquet")


def is_url(text: str) -> bool:
    """Tells whether the text starts with a URL scheme, such as `s3://`."""
    return re.match(r"[A-Za-z][A-Za-z0-9+]+://", text) is not None


def is_hub_id(text: str) -> bool:
    """Tells whether the text has the form of a Hub id, with or without `@revision`.

    One that ends in a suffix such as `.safetensors` or `.json` does not count. A text that does may
    be a relative path as well; `path_or_hub_id` decides between the two.
    """
    return _HUB_ID.fullmatch(text) is not None and not text.endswith(_FILE_SUFFIXES)


def hub_id_in_cache(path: str) -> str | None:
    """Returns `id@commit` if the path is a snapshot's folder in the Hub's cache, and else None."""
    found = re.search(r"/models--([\w.-]+)/snapshots/([0-9a-f]{40})$", path)
    return found and f"{found[1].replace('--', '/')}@{found[2]}"


def absolute(text: str, folder: Path) -> str:
    """Makes a local path absolute, or normalises an object store's URL such as `S3://bucket/key/`.

    A relative path starts at `folder`, `~` is expanded, and a `file:///` URL becomes a path.
    Symbolic links are not resolved. A store's URL gets a lower-case scheme and loses its final
    slash.

    Raises:
        InputError: The text is a URL that may hold credentials, has an unknown scheme, or has an
            empty, `.` or `..` part.
    """
    if _CREDENTIALS.search(text):
        # Every reference passes through here before it is logged, sent or recorded.
        raise InputError(
            "A URL holds a user, a password, a port or a query, so it is neither used nor shown.\n"
            "Write s3://BUCKET/KEY, and set AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and "
            "AWS_ENDPOINT_URL in the environment."
        )
    if text.startswith("file:///"):
        text = unquote(text.removeprefix("file://"))
    if is_url(text):
        return _normalise_store_url(text)
    return os.path.abspath(folder / os.path.expanduser(text))  # noqa: PTH100, PTH111


def path_or_hub_id(text: str, folder: Path) -> str:
    """Returns a Hub id unchanged, and otherwise an absolute path or a normalised URL.

    A relative path starts at `folder`. A text such as `runs/chat` could be either, and counts as a
    path if `runs` exists in `folder`.
    """
    if is_hub_id(text):
        owner = folder / text.split("/")[0]
        if not os.path.lexists(owner):
            return text
    return absolute(text, folder)


def _normalise_store_url(text: str) -> str:
    """Returns an object store's URL with its scheme in lower case and no slash at its end.

    Raises InputError for an unknown scheme, and for a part that is empty, `.` or `..`.
    """
    scheme, _, path = text.partition("://")
    if scheme.lower() not in _STORE_SCHEMES:
        raise InputError(
            f"{text} is not in an object store.\nName a path, a Hub id or an s3:// URL."
        )
    path = path.rstrip("/")
    if {"", ".", ".."} & set(path.split("/")):
        raise InputError(f"{text} has an empty, `.` or `..` part.\nWrite {scheme}://BUCKET/KEY.")
    return f"{scheme.lower()}://{path}"


def parent_of(location: str) -> str:
    """Returns a path or a URL without its last part: "/a/b" gives "/a", and "/a" gives ""."""
    return location.rpartition("/")[0]
