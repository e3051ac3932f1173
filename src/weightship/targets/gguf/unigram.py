"""Writes a Unigram tokenizer, such as XLM-R's, into a GGUF file from its tokenizer.json.

llama.cpp's converter picks an encoder's tokenizer by the model's class, so it takes a multilingual
MiniLM's for WordPiece. For XLM-R it reads a form of tokenizer.json that transformers 5 no longer
saves, and leaves out added tokens.
"""

import base64
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def has_unigram_tokenizer(folder: Path) -> bool:
    """Tells whether the tokenizer.json in a model's folder describes a Unigram model."""
    file = folder / "tokenizer.json"
    model = json.loads(file.read_bytes()).get("model", {}) if file.exists() else {}
    return "unk_id" in model  # Old files do not name the type.


def write_vocabulary(writer: Any, folder: Path, config: dict[str, Any]) -> None:
    """Adds the Unigram tokenizer in `folder` to a GGUF `writer`, for the model of `config`.

    transformers' classes rebuild the rules of tokenizer.json, so the loaded tokenizer is read.
    """
    import gguf
    from transformers import AutoTokenizer

    content = json.loads(AutoTokenizer.from_pretrained(folder).backend_tokenizer.to_str())
    kinds = gguf.TokenType
    rows = {index: (*piece, kinds.NORMAL) for index, piece in enumerate(content["model"]["vocab"])}
    for token in content["added_tokens"]:
        kind = kinds.CONTROL if token["special"] else kinds.USER_DEFINED
        kind = kinds.UNKNOWN if token["id"] == content["model"]["unk_id"] else kind
        rows[token["id"]] = (token["content"], 0.0, kind)
    table = (rows.get(i, (f"[PAD{i}]", 0.0, kinds.UNUSED)) for i in range(config["vocab_size"]))
    tokens, scores, types = map(list, zip(*table, strict=True))
    steps = {
        step["type"]: step
        for part in ("normalizer", "pre_tokenizer")
        for step in _steps(content[part] or {})
    }
    writer.add_tokenizer_model("t5")
    writer.add_tokenizer_pre("default")
    writer.add_token_list(tokens)
    writer.add_token_scores(scores)
    writer.add_token_types(types)
    writer.add_token_type_count(config.get("type_vocab_size", 1))
    writer.add_add_space_prefix(steps.get("Metaspace", {}).get("prepend_scheme") != "never")
    writer.add_remove_extra_whitespaces("WhitespaceSplit" in steps or "Replace" in steps)
    if charsmap := steps.get("Precompiled", {}).get("precompiled_charsmap"):
        writer.add_precompiled_charsmap(base64.b64decode(charsmap))
    gguf.SpecialVocab(folder, n_vocab=len(tokens)).add_to_gguf(writer)
    writer.add_unk_token_id(content["model"]["unk_id"])


def _steps(step: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields the steps of a tokenizer's normalizer or pre-tokenizer, out of any sequences."""
    for inner in step.get("normalizers") or step.get("pretokenizers") or ():
        yield from _steps(inner)
    if step:
        yield step
