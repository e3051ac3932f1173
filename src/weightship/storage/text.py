"""Reads and writes text and JSON files.

Files are accepted as people save them: with a byte-order mark, with CRLF, or in UTF-16. Their size
and nesting are limited, since they come from outside.
"""

import codecs
import contextlib
import hashlib
import json
from typing import Any

from weightship.errors import InputError
from weightship.storage.files import File, MemoryFile, refuse_lfs_pointer

MAX_JSON_BYTES = 256 << 20
MAX_NESTING = 100
_CONTAINERS = (dict, list)


def read_text(file: File, max_bytes: int = MAX_JSON_BYTES) -> str:
    """Reads a whole file as text, in whichever Unicode encoding its first bytes show.

    Raises InputError if the file is larger than `max_bytes`, is a Git LFS pointer, or is not text.
    """
    if file.size > max_bytes:
        raise InputError(f"{file.label} has {file.size:,} bytes; the limit is {max_bytes:,}.")
    refuse_lfs_pointer(file)
    content = file.read()
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise InputError(
            f"{file.label} is not UTF-8 or UTF-16 text (byte {error.start}).\nSave it as UTF-8."
        ) from error


def read_utf8(file: File) -> bytes:
    """Reads a whole text file in any Unicode encoding, and returns it as UTF-8 bytes.

    It raises as `read_text` does. A file that is UTF-8 already is only validated, chunk by chunk,
    which avoids two copies of a large tokenizer.json in memory.
    """
    if file.size <= MAX_JSON_BYTES and json.detect_encoding(file.read(0, 4)) == "utf-8":
        refuse_lfs_pointer(file)
        decoder = codecs.getincrementaldecoder("utf-8")()
        with contextlib.suppress(UnicodeDecodeError):
            for chunk in file.chunks():
                decoder.decode(chunk)
            decoder.decode(b"", final=True)
            return file.read()
    return read_text(file).encode()


def parse_json(text: str | bytes, label: str) -> Any:
    """Parses JSON. Raises InputError, naming `label`, if it is invalid or nested too deeply."""
    too_deep = InputError(f"{label} is nested more than {MAX_NESTING} levels deep.")
    try:
        value = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise InputError(f"{label} is not valid JSON: {error}.") from error
    level = [value] if isinstance(value, _CONTAINERS) else []
    for _ in range(MAX_NESTING + 1):
        level = [
            inner
            for outer in level
            for inner in (outer.values() if isinstance(outer, dict) else outer)
            if isinstance(inner, _CONTAINERS)
        ]
        if not level:
            return value
    raise too_deep


def read_json(file: File) -> Any:
    """Reads a file as JSON of any type. Raises InputError if it holds no valid JSON."""
    return parse_json(read_text(file), file.label)


def read_json_object(file: File) -> dict[str, Any]:
    """Reads a file as JSON, and raises InputError unless that is an object."""
    value = read_json(file)
    if not isinstance(value, dict):
        raise InputError(f"{file.label} must hold a JSON object, not {type(value).__name__}.")
    return value


def json_file(label: str, value: object) -> MemoryFile:
    """Returns `value` as an in-memory JSON file, indented by two, with its keys in their order."""
    text = json.dumps(value, indent=2, ensure_ascii=False) + "\n"
    return MemoryFile(label, text.encode(errors="backslashreplace"))


def as_plain_utf8(file: File) -> File:
    """Returns the file in UTF-8 with no byte-order mark, which is all that servers can read.

    A file whose first bytes show that encoding is returned itself, and any other as a copy in
    memory.
    """
    if json.detect_encoding(file.read(0, 4)) == "utf-8":
        return file
    return MemoryFile(file.label, read_text(file).encode())


def digest_of(value: object) -> str:
    """Returns the SHA-256, in hex, of a value as JSON. The order of keys does not count."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
