"""Compares the auxiliary files of two checkpoints: their settings, vocabulary and other files."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from weightship.checkpoints.checkpoint import Checkpoint
from weightship.checkpoints.files.ignored import is_named_like_weights, reason_to_ignore_file
from weightship.checkpoints.files.known_names import (
    ADAPTER_CONFIG,
    CARD,
    CONFIG,
    GENERATION_CONFIG,
    is_licence,
    is_vocabulary,
)
from weightship.checkpoints.tokenizer import read_tokens
from weightship.errors import InputError
from weightship.inspection.release_records import recorded_files
from weightship.storage.files import File
from weightship.storage.text import read_json, read_text

_TOKENIZER_CONFIG, _CHAT_TEMPLATE = "tokenizer_config.json", "chat_template.jinja"
_SETTINGS = (
    *(CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG, _TOKENIZER_CONFIG),
    *("preprocessor_config.json", "processor_config.json"),
)
# These keys say how a file was saved, and nothing about the model.
_SKIPPED_KEYS = ("transformers_version", "peft_version", "_name_or_path", "_from_model_config")
_ADDED_TOKENS, _TEMPLATE_KEY = "added_tokens_decoder", "chat_template"


def diff_settings(a: Checkpoint, b: Checkpoint) -> list[dict[str, Any]]:
    """Returns a row for each setting that differs in the config files that both checkpoints have.

    A row has the `file`, the dotted `key`, and the values `a` and `b`. An absent key counts as
    null. The chat template is compared as one key, whichever file holds it. Added tokens, and keys
    such as `transformers_version`, are skipped.
    """
    changes = []
    for file in _SETTINGS:
        if file in a.files and file in b.files:
            old, new = _read_settings(a, file), _read_settings(b, file)
            changes += [
                {"file": file, "key": key, "a": old.get(key), "b": new.get(key)}
                for key in sorted(old | new)
                if old.get(key) != new.get(key)
            ]
    if all(_TOKENIZER_CONFIG in side.files or _CHAT_TEMPLATE in side.files for side in (a, b)):
        templates = {"a": _chat_template(a), "b": _chat_template(b)}
        if templates["a"] != templates["b"]:
            changes.append({"file": _CHAT_TEMPLATE, "key": _TEMPLATE_KEY, **templates})
    return changes


def diff_files(a: Checkpoint, b: Checkpoint) -> dict[str, Any]:
    """Compares two checkpoints' files other than the main weights, and lists those that differ.

    The lists are `files_changed`, `files_only_in_a` and `files_only_in_b`. A changed config key or
    chat template is left out, since `diff_settings` shows it, and so are model cards.
    `files_compared` is False if one checkpoint is weights alone and the other is not; the lists
    then count as no difference.
    """
    in_a, in_b = (_auxiliary_files(side) | _extra_weight_files(side) for side in (a, b))
    if (of_a := recorded_files(a)) is not None and (of_b := recorded_files(b)) is not None:
        in_a, in_b = of_a | in_a, of_b | in_b
    skipped = {CARD}  # A release's model card holds its id, so two always differ.
    if _chat_template(a) == _chat_template(b):  # It may be in a file on one side only.
        skipped.add(_CHAT_TEMPLATE)
    in_both = sorted(in_a.keys() & in_b.keys() - {CARD, _CHAT_TEMPLATE})
    return {
        "files_compared": bool(in_a) == bool(in_b),
        "files_changed": [name for name in in_both if _has_changed(name, in_a[name], in_b[name])],
        "files_only_in_a": sorted(in_a.keys() - in_b.keys() - skipped),
        "files_only_in_b": sorted(in_b.keys() - in_a.keys() - skipped),
    }


def diff_vocabularies(a: Checkpoint, b: Checkpoint) -> dict[str, Any] | None:
    """Returns both vocabularies' sizes, and the tokens that `b` added, removed or gave another id.

    The result is None unless both checkpoints have a vocabulary that can be read whole.
    """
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


def _auxiliary_files(model: Checkpoint) -> dict[str, File]:
    """Returns a checkpoint's config, tokenizer and other such files by name, without licences."""
    return {name: file for name, file in model.files.items() if not is_licence(name)}


def _extra_weight_files(model: Checkpoint) -> dict[str, File]:
    """Returns the weight files in a checkpoint's folder that are not its main weights, by name.

    A multimodal projector is one example. There are none for a checkpoint that is a single file.
    Nor are there for a Hub model, where such files are second copies and not worth a download.
    """
    folder, read = model.location.folder, {file.name for file in model.weights.files}
    if model.location.file is not None or folder.commit:
        return {}
    others = [name for name in folder.files if name not in read and not reason_to_ignore_file(name)]
    return {name: folder.open(name) for name in others if is_named_like_weights(name)}


def _has_changed(name: str, a: File, b: File) -> bool:
    """Tells whether `a` and `b`, two checkpoints' copies of the file `name`, differ in content.

    Config files give False, since `diff_settings` compares them key by key; of
    tokenizer_config.json, only the added tokens count here. Other JSON is compared after parsing,
    so another layout is no change.
    """
    if name == _TOKENIZER_CONFIG:
        return read_json(a).get(_ADDED_TOKENS) != read_json(b).get(_ADDED_TOKENS)
    if name in _SETTINGS or (a.size == b.size and a.sha256() == b.sha256()):
        return False
    if name.endswith(".json"):
        with contextlib.suppress(InputError):
            return read_json(a) != read_json(b)
    return True


def _read_settings(model: Checkpoint, file: str) -> dict[str, Any]:
    """Reads a checkpoint's config `file` as a flat dictionary with dotted keys, for a diff.

    A tokenizer's added tokens and chat template are left out, as are keys such as
    `transformers_version`.
    """
    compared_elsewhere = (_ADDED_TOKENS, _TEMPLATE_KEY) if file == _TOKENIZER_CONFIG else ()
    content = model.json(file) or {}
    return dict(_flatten({key: content[key] for key in content if key not in compared_elsewhere}))


def _flatten(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields a config's values under dotted keys, leaving out what depends on how it was saved.

    Keys such as `transformers_version` are skipped, `torch_dtype` is called `dtype`, and
    `target_modules` is sorted.
    """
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
    """Returns the chat template, from its own file or else the tokenizer's config, or None."""
    if _CHAT_TEMPLATE in model.files:
        return read_text(model.files[_CHAT_TEMPLATE])
    return (model.json(_TOKENIZER_CONFIG) or {}).get(_TEMPLATE_KEY)
