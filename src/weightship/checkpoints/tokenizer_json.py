"""Finds parts of a tokenizer.json by their text, which spares parsing its many megabytes."""

import json
import re
from collections.abc import Mapping
from typing import Any

from weightship.storage.files import File, MemoryFile
from weightship.storage.text import json_file, parse_json, read_json_object, read_utf8

TOKENIZER_JSON = "tokenizer.json"

# A token may be spelled like a key, but what follows a token is never a colon and a bracket.
_STRING = rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"'
_FLAT_LIST = rb'\[(?:[^"\[\]]++|%s)*+\]' % _STRING
_ADDED_TOKENS = re.compile(rb'"added_tokens"\s*:\s*(%s)' % _FLAT_LIST)
_MERGE = rb"\s*+(?:%s|\[\s*+%s\s*+,\s*+%s\s*+\])\s*+" % (_STRING, _STRING, _STRING)
_MERGES = re.compile(rb'"merges"\s*:\s*\[(%s(?:,%s)*+)\]' % (_MERGE, _MERGE))
_LIMIT = rb'"%s"\s*:\s*(\{(?:[^"{}]++|%s|\{[^{}]*+\})*+\})'
_LIMITS = {
    name: re.compile(_LIMIT % (name.encode(), _STRING)) for name in ("truncation", "padding")
}


def without_merges(file: File) -> File:
    """The same tokens with the same ids, and far quicker to load. It cannot tokenize text."""
    content = read_utf8(file)
    if found := _MERGES.search(content):
        # The lines are kept, so that a syntax error further on is reported where it is.
        lines = b"\n" * content.count(b"\n", *found.span(1))
        return _spliced(file, content, found, lines)
    return file


def have_same_merges(first: File, second: File) -> bool:
    """Older files spell a merge as one string, and newer ones as a pair."""

    def text_of(file: File) -> bytes:
        found = _MERGES.search(read_utf8(file))
        return b"[%s]" % (found[1] if found else b"")

    def as_strings(text: bytes) -> str:
        merges = parse_json(text, first.label)
        return "\0".join(each if isinstance(each, str) else " ".join(each) for each in merges)

    one, other = text_of(first), text_of(second)
    return one == other or as_strings(one) == as_strings(other)


def without_limits(file: File) -> tuple[File, dict[str, dict[str, Any]]]:
    """The file with no `truncation` and no `padding`, and what it had of these."""
    content, limits = read_utf8(file), {}
    for name, pattern in _LIMITS.items():
        if found := pattern.search(content):
            limits[name] = parse_json(found[1], file.label)
            file = _spliced(file, content, found, b"null")
            content = file.read()
    return file, limits


def with_added_tokens(file: File, records: Mapping[int, dict[str, Any]]) -> File:
    """Lists the records whose ids are not listed yet. All other text stays as it is."""

    def extended(listed: list[dict[str, Any]]) -> list[dict[str, Any]]:
        known = {token["id"] for token in listed}
        return listed + [{"id": i} | record for i, record in records.items() if i not in known]

    content = read_utf8(file)
    found = _ADDED_TOKENS.search(content)
    if found is None:
        whole = read_json_object(file)
        added = extended(whole.get("added_tokens") or [])
        return json_file(file.label, whole | {"added_tokens": added})
    text = json.dumps(extended(parse_json(found[1], file.label)), indent=2, ensure_ascii=False)
    indented = text.replace("\n", "\n  ").encode(errors="backslashreplace")
    return _spliced(file, content, found, indented)


def _spliced(file: File, content: bytes, found: re.Match[bytes], new: bytes) -> File:
    view = memoryview(content)
    return MemoryFile(file.label, b"".join([view[: found.start(1)], new, view[found.end(1) :]]))
