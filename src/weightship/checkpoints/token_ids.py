"""A tokenizer's ids and roles, read from its files with neither transformers nor torch."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from weightship.checkpoints.tokenizer_json import TOKENIZER_JSON, without_merges
from weightship.errors import InputError
from weightship.storage.files import File
from weightship.storage.text import read_json_object, read_text

_SENTENCEPIECE_FILES = ("tokenizer.model", "spiece.model")
_FILES = (
    TOKENIZER_JSON,
    "tokenizer_config.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "vocab.json",
    "vocab.txt",
    *_SENTENCEPIECE_FILES,
)


@dataclass(frozen=True)
class Tokens:
    """What the files say.

    Attributes:
        roles: Maps names such as `eos_token` to their token.
        is_whole: False where only the added tokens can be read, as beside a tiktoken file.
    """

    ids: dict[str, int]
    special: frozenset[str]
    roles: dict[str, str]
    is_whole: bool

    def past(self, rows: int) -> list[str]:
        return [token for token, index in self.ids.items() if index >= rows]


@dataclass(frozen=True)
class _SameContent:
    """Equal to another if their files hold the same bytes."""

    digests: tuple[tuple[str, str], ...]
    files: dict[str, File] = field(compare=False)


def read_tokens(files: Mapping[str, File]) -> Tokens:
    """Planning, saving and verifying each ask, and a large vocabulary is slow to parse."""
    used = {name: files[name] for name in _FILES if name in files}
    return _parse(_SameContent(tuple((name, f.sha256()) for name, f in used.items()), used))


@functools.lru_cache(maxsize=1)
def _parse(source: _SameContent) -> Tokens:
    files = dict(source.files)
    source.files.clear()  # The cache would otherwise hold them open.
    if TOKENIZER_JSON in files:
        files[TOKENIZER_JSON] = without_merges(files[TOKENIZER_JSON])

    def content(name: str) -> dict[str, Any]:
        return read_json_object(files[name]) if name in files else {}

    fast, settings = content(TOKENIZER_JSON), content("tokenizer_config.json")
    ordinary = _numbered(_ordinary_tokens(files, fast))
    ids = ordinary | _numbered(content("added_tokens.json"))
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


def _ordinary_tokens(files: Mapping[str, File], fast: Mapping[str, Any]) -> Any:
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


def _numbered(vocabulary: Any) -> dict[str, int]:
    """From a mapping of token to id, or a list whose entries start with their token."""
    if isinstance(vocabulary, dict):
        return {token: index for token, index in vocabulary.items() if isinstance(index, int)}
    entries = enumerate(vocabulary) if isinstance(vocabulary, list) else ()
    return {str(entry[0]): index for index, entry in entries if isinstance(entry, list) and entry}
