"""Reads and edits a tokenizer's files, with neither transformers nor torch.

`read_tokens` gives the ids and the special tokens, whichever files hold them. The other functions
find parts of a tokenizer.json by regular expression. That spares parsing its many megabytes, and
leaves all other bytes as they are.
"""

import functools
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from weightship.errors import InputError
from weightship.storage.files import File, MemoryFile
from weightship.storage.text import json_file, parse_json, read_json_object, read_text, read_utf8

TOKENIZER_JSON = "tokenizer.json"

_SENTENCEPIECE_FILES = ("tokenizer.model", "spiece.model")
_TOKEN_FILES = (
    TOKENIZER_JSON,
    "tokenizer_config.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "vocab.json",
    "vocab.txt",
    *_SENTENCEPIECE_FILES,
)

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


@dataclass(frozen=True)
class Tokens:
    """A tokenizer's vocabulary and special tokens, as its files state them.

    Attributes:
        ids: The id of each token, added tokens included.
        special: The tokens that are marked as special or that have a role.
        roles: Maps names such as `eos_token` to their token.
        is_whole: False where only the added tokens can be read, as beside a tiktoken file.
    """

    ids: dict[str, int]
    special: frozenset[str]
    roles: dict[str, str]
    is_whole: bool

    def beyond_rows(self, rows: int) -> list[str]:
        """Returns the tokens whose ids lie beyond an embedding with this many rows."""
        return [token for token, index in self.ids.items() if index >= rows]


@dataclass(frozen=True)
class _CacheKey:
    """A tokenizer's files as a cache key: equal to another if the files hold the same bytes."""

    digests: tuple[tuple[str, str], ...]
    files: dict[str, File] = field(compare=False)


def read_tokens(files: Mapping[str, File]) -> Tokens:
    """Reads the token ids and special tokens from a model's auxiliary files, given by name.

    The last result is cached by content, because planning, saving and verifying each ask for it,
    and a large vocabulary is slow to parse.
    """
    used = {name: files[name] for name in _TOKEN_FILES if name in files}
    return _parse_tokens(_CacheKey(tuple((name, f.sha256()) for name, f in used.items()), used))


def without_merges(file: File) -> File:
    """Returns a tokenizer.json with its list of BPE merges emptied.

    The result has the same tokens and ids, and is far quicker to load. It cannot tokenize text.
    """
    content = read_utf8(file)
    if found := _MERGES.search(content):
        # The line breaks are kept, so that a syntax error further on is reported at its line.
        lines = b"\n" * content.count(b"\n", *found.span(1))
        return _replace_match(file, content, found, lines)
    return file


def have_same_merges(first: File, second: File) -> bool:
    """Tells whether two tokenizer.json files have the same BPE merges, in the same order.

    Older files spell a merge as one string and newer ones as a pair, which counts as no difference.
    """

    def text_of(file: File) -> bytes:
        """Returns a tokenizer.json's list of merges as unparsed JSON, or `[]` if it has none."""
        found = _MERGES.search(read_utf8(file))
        return b"[%s]" % (found[1] if found else b"")

    def as_strings(text: bytes) -> str:
        """Joins a JSON list of merges into one string, spelling each pair as "left right"."""
        merges = parse_json(text, first.label)
        return "\0".join(each if isinstance(each, str) else " ".join(each) for each in merges)

    one, other = text_of(first), text_of(second)
    return one == other or as_strings(one) == as_strings(other)


def without_limits(file: File) -> tuple[File, dict[str, dict[str, Any]]]:
    """Returns a tokenizer.json with `truncation` and `padding` set to null, and what they held.

    The second result maps each of those two keys that was set to its old value. The file on disk is
    not changed.
    """
    content, limits = read_utf8(file), {}
    for name, pattern in _LIMITS.items():
        if found := pattern.search(content):
            limits[name] = parse_json(found[1], file.label)
            file = _replace_match(file, content, found, b"null")
            content = file.read()
    return file, limits


def with_added_tokens(file: File, records: Mapping[int, dict[str, Any]]) -> File:
    """Returns a tokenizer.json with `records`, keyed by token id, appended to its `added_tokens`.

    A record whose id is listed already is skipped. All other text stays as it is, unless the list
    cannot be found in the text, in which case the whole file is parsed and written anew.
    """

    def extended(listed: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Returns the added tokens `listed`, followed by each new record whose id they lack."""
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
    return _replace_match(file, content, found, indented)


@functools.lru_cache(maxsize=1)
def _parse_tokens(source: _CacheKey) -> Tokens:
    """Parses the tokenizer files in `source` into token ids and special tokens.

    Added tokens override the ordinary vocabulary. The last result is cached, and `source.files` is
    emptied so that the cache holds no file open.
    """
    files = dict(source.files)
    source.files.clear()  # The cache would otherwise hold them open.
    if TOKENIZER_JSON in files:
        files[TOKENIZER_JSON] = without_merges(files[TOKENIZER_JSON])

    def content(name: str) -> dict[str, Any]:
        """Parses the tokenizer's JSON file of this name, or returns {} if there is none."""
        return read_json_object(files[name]) if name in files else {}

    fast, settings = content(TOKENIZER_JSON), content("tokenizer_config.json")
    ordinary = _ids_by_token(_read_vocabulary(files, fast))
    ids = ordinary | _ids_by_token(content("added_tokens.json"))
    roles = {}
    for role, value in (content("special_tokens_map.json") | settings).items():
        match value:
            case str(token) | {"content": str(token)} if role.endswith("_token"):
                roles[role] = token

    added, decoder = fast.get("added_tokens"), settings.get("added_tokens_decoder")
    records = list(added) if isinstance(added, list) else []
    for index, record in decoder.items() if isinstance(decoder, dict) else ():
        if index.isdecimal() and len(index) < 12 and isinstance(record, dict):
            records.append(record | {"id": int(index)})
    special = set(roles.values())
    for entry in records:
        match entry:
            case {"id": int(number), "content": str(token)}:
                ids[token] = number
                special |= {token} if entry.get("special") else set()
    return Tokens(ids, frozenset(special), roles, bool(ordinary))


def _read_vocabulary(files: Mapping[str, File], fast: Mapping[str, Any]) -> Any:
    """Reads a tokenizer's vocabulary, without added tokens, from the first file that has one.

    `fast` is the parsed tokenizer.json, which is tried before vocab.json, vocab.txt and a
    SentencePiece model. The result maps each token to its id, or lists `[token, ...]` entries in
    the order of their ids. It is None if no file has a vocabulary. Raises InputError if the `model`
    in tokenizer.json has no `vocab`.
    """
    match fast:
        case {"model": {"vocab": dict(vocabulary) | list(vocabulary)}}:
            return vocabulary
        case {"model": _}:
            raise InputError(f"{files[TOKENIZER_JSON].label} is damaged: its model has no vocab.")
    if "vocab.json" in files:
        return read_json_object(files["vocab.json"])
    if "vocab.txt" in files:
        lines = read_text(files["vocab.txt"]).rstrip("\r\n").split("\n")
        return [[line.removesuffix("\r")] for line in lines]
    for name in _SENTENCEPIECE_FILES:
        if name in files:
            from sentencepiece import SentencePieceProcessor

            try:
                pieces = SentencePieceProcessor(model_proto=files[name].read())
            except RuntimeError:
                return None  # Llama 3 keeps a tiktoken file under this name.
            return [[pieces.id_to_piece(index)] for index in range(len(pieces))]
    return None


def _ids_by_token(vocabulary: Any) -> dict[str, int]:
    """Returns each token's id, from a mapping of token to id or from a list in the order of ids.

    Each entry of such a list starts with its token. Malformed entries are skipped.
    """
    if isinstance(vocabulary, dict):
        return {token: index for token, index in vocabulary.items() if isinstance(index, int)}
    entries = enumerate(vocabulary) if isinstance(vocabulary, list) else ()
    return {str(entry[0]): index for index, entry in entries if isinstance(entry, list) and entry}


def _replace_match(file: File, content: bytes, found: re.Match[bytes], new: bytes) -> File:
    """Returns an in-memory copy of `file`, in which `new` replaces the first group of `found`.

    `content` is the file's bytes, in which `found` was matched.
    """
    view = memoryview(content)
    return MemoryFile(file.label, b"".join([view[: found.start(1)], new, view[found.end(1) :]]))
