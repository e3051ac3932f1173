"""How two models differ beside their weights: in their settings and their vocabulary."""

import json
from collections.abc import Iterator
from typing import Any

from weightship.checkpoints.checkpoint import Checkpoint
from weightship.checkpoints.companions import (
    ADAPTER_CONFIG,
    CONFIG,
    GENERATION_CONFIG,
    is_vocabulary,
)
from weightship.storage.text import read_text
from weightship.vocabulary.ids import read_tokens

_TOKENIZER_CONFIG, _CHAT_TEMPLATE = "tokenizer_config.json", "chat_template.jinja"
_SETTINGS = (CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG, _TOKENIZER_CONFIG)
# These say how a file was saved, or are compared as vocabulary and chat template.
_SKIPPED_KEYS = (
    *("transformers_version", "peft_version", "_name_or_path", "_from_model_config"),
    *("added_tokens_decoder", "chat_template"),
)


def settings_changes(a: Checkpoint, b: Checkpoint) -> list[dict[str, Any]]:
    """The keys that differ, in the files that both have. An absent key counts as null."""
    changes = []
    for file in _SETTINGS:
        if file in a.files and file in b.files:
            old, new = dict(_flatten(a.json(file))), dict(_flatten(b.json(file)))
            changes += [
                {"file": file, "key": key, "a": old.get(key), "b": new.get(key)}
                for key in sorted(old | new)
                if old.get(key) != new.get(key)
            ]
    if _TOKENIZER_CONFIG in a.files and _TOKENIZER_CONFIG in b.files:
        templates = {"a": _chat_template(a), "b": _chat_template(b)}
        if templates["a"] != templates["b"]:
            changes.append({"file": _CHAT_TEMPLATE, "key": "chat_template", **templates})
    return changes


def one_sided_files(a: Checkpoint, b: Checkpoint) -> list[str]:
    """The settings and vocabulary files that only `a` has."""
    return [n for n in a.files if n not in b.files and (n in _SETTINGS or is_vocabulary(n))]


def vocabulary_changes(a: Checkpoint, b: Checkpoint) -> dict[str, Any] | None:
    """None unless both have a vocabulary that can be read."""
    if not all(any(map(is_vocabulary, side.files)) for side in (a, b)):
        return None
    first, second = read_tokens(a.files), read_tokens(b.files)
    if not (first.is_whole and second.is_whole):
        return None
    old, new = first.ids, second.ids
    return {
        "size_a": len(old),
        "size_b": len(new),
        "added": {token: new[token] for token in new if token not in old},
        "removed": {token: old[token] for token in old if token not in new},
        "moved": {t: [old[t], new[t]] for t in old if t in new and old[t] != new[t]},
    }


def _flatten(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, item in value.items():
        if key in _SKIPPED_KEYS:
            continue
        if isinstance(item, dict):
            yield from _flatten(item, f"{prefix}{key}.")
        elif key == "target_modules" and isinstance(item, list):  # PEFT saves it from a set.
            yield prefix + key, sorted(item, key=json.dumps)
        else:
            yield prefix + ("dtype" if key == "torch_dtype" else key), item


def _chat_template(model: Checkpoint) -> Any:
    if _CHAT_TEMPLATE in model.files:
        return read_text(model.files[_CHAT_TEMPLATE])
    return (model.json(_TOKENIZER_CONFIG) or {}).get("chat_template")
