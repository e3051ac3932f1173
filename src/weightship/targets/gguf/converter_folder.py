"""Lays out the folder that llama.cpp's converter reads: the saved model, in the form it expects.

The converter was written for models as their makers publish them. So the files that it would trip
over are replaced by edited copies, and all others are links. The release itself does not change.
"""

import json
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

SPACE = "\u2581"  # How SentencePiece spells one.
_SENTENCEPIECE = "tokenizer.model"
_TOKENIZER_JSON = "tokenizer.json"
_TOKENIZER_CONFIG = "tokenizer_config.json"
_BYTES = tuple(f"<0x{byte:02X}>" for byte in range(256))

Json = dict[str, Any]


def lay_out(model: Path, folder: Path, rows: int | None, *, trust_remote_code: bool) -> None:
    """Creates `folder`, and fills it from the saved model's folder `model`.

    `rows` is the size of the vocabulary that the GGUF file will have, if that is known.
    """
    folder.mkdir()
    for path in model.iterdir():
        if path.name != "README.md" and (trust_remote_code or path.suffix != ".py"):
            (folder / path.name).symlink_to(path)
    if not trust_remote_code:
        # For some families the converter asks for custom code, though transformers has the class.
        for name in ("config.json", _TOKENIZER_CONFIG):
            _edit(folder / name, lambda settings: _without(settings, "auto_map"))
    content = read_tokenizer_json(folder)
    if rows:
        content = _drop_tokens_without_rows(folder, content, rows)
    if is_sentencepiece(content) and not (folder / _SENTENCEPIECE).exists():
        (folder / _SENTENCEPIECE).write_bytes(_as_sentencepiece(content))


def read_tokenizer_json(folder: Path) -> Json:
    """Returns the content of the tokenizer.json in `folder`, or `{}` if there is none."""
    return _read(folder / _TOKENIZER_JSON)


def is_sentencepiece(content: Json) -> bool:
    """Tells whether a parsed tokenizer.json was made from one of SentencePiece's BPE models."""
    model = content.get("model", {})
    if "merges" not in model or not model.get("byte_fallback"):
        return False
    return all(piece in model["vocab"] for piece in (SPACE, _BYTES[0], _unknown(model)))


def _drop_tokens_without_rows(folder: Path, content: Json, rows: int) -> Json:
    """Takes added tokens past the last row out of the tokenizer's files. Returns tokenizer.json.

    Gemma 3's text models have such a token for pictures, and llama.cpp has one token for each row.
    """
    added = {token["content"]: token["id"] for token in content.get("added_tokens", ())}
    decoder = _read(folder / _TOKENIZER_CONFIG).get("added_tokens_decoder", {})
    added |= {token["content"]: int(index) for index, token in decoder.items()}
    past = {text for text, index in added.items() if index >= rows}
    if not past:
        return content
    for name in (_TOKENIZER_CONFIG, "special_tokens_map.json"):
        _edit(folder / name, lambda settings: _without_tokens(settings, past))
    _edit(folder / "added_tokens.json", lambda ids: _without(ids, *past))
    if content:
        content = content | {"added_tokens": _without_tokens(content["added_tokens"], past)}
        if isinstance(pieces := content["model"]["vocab"], dict):
            content["model"]["vocab"] = _without(pieces, *past)
        _write(folder / _TOKENIZER_JSON, content)
    return content


def _without_tokens(setting: Any, tokens: Collection[str]) -> Any:
    """Returns a tokenizer's setting without any mention of `tokens`, at any depth."""

    def is_kept(value: Any) -> bool:
        """Tells whether a value is anything but one of the tokens, as a text or as a record."""
        text = value.get("content") if isinstance(value, dict) else value
        return not (isinstance(text, str) and text in tokens)

    if isinstance(setting, dict):
        return {k: _without_tokens(v, tokens) for k, v in setting.items() if is_kept(v)}
    return list(filter(is_kept, setting)) if isinstance(setting, list) else setting


def _as_sentencepiece(content: Json) -> bytes:
    """Rebuilds the tokenizer.model of a parsed tokenizer.json, which transformers 5 saves alone.

    SentencePiece joins the neighbours that make the piece with the highest score, and
    tokenizer.json those whose merge comes first. So a piece's score is minus its merge's rank.
    """
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    model, kinds = content["model"], ModelProto.SentencePiece
    ranks: dict[str, int] = {}
    for merge in model["merges"]:
        ranks.setdefault(
            merge.replace(" ", "", 1) if isinstance(merge, str) else "".join(merge), len(ranks)
        )
    types = {
        token["content"]: kinds.CONTROL if token["special"] else kinds.USER_DEFINED
        for token in content["added_tokens"]
    }
    types[_unknown(model)] = kinds.UNKNOWN
    rebuilt = ModelProto()
    rebuilt.trainer_spec.model_type = rebuilt.trainer_spec.BPE
    rebuilt.trainer_spec.byte_fallback = True
    ids = model["vocab"]
    pieces = {index: piece for piece, index in ids.items()}
    # Gemma's tokenizer.json has a tab in the place of its byte, and SentencePiece demands all.
    pieces |= {ids[_BYTES[0]] + n: byte for n, byte in enumerate(_BYTES) if byte not in ids}
    types |= dict.fromkeys(_BYTES, kinds.BYTE)
    for index in range(max(pieces) + 1):
        piece = pieces.get(index, f"[PAD{index}]")
        kind = types.get(piece, kinds.NORMAL) if index in pieces else kinds.UNUSED
        rebuilt.pieces.add(piece=piece, score=-ranks.get(piece, len(ranks)), type=kind)
    return rebuilt.SerializeToString()


def _unknown(model: Json) -> str:
    """Returns the piece for unknown text, which Llama's tokenizer.json does not name."""
    return model.get("unk_token") or "<unk>"


def _without(settings: Json, *keys: str) -> Json:
    """Returns a copy of `settings` that lacks the `keys`."""
    dropped = set(keys)
    return {key: value for key, value in settings.items() if key not in dropped}


def _edit(path: Path, change: Callable[[Json], Json]) -> None:
    """Replaces the link to a JSON file by a changed copy, if `change` returns other content."""
    before = _read(path)
    if (after := change(before)) != before:
        _write(path, after)


def _read(path: Path) -> Json:
    """Returns the content of a JSON file, or `{}` if there is no such file."""
    return json.loads(path.read_bytes()) if path.exists() else {}


def _write(path: Path, content: Json) -> None:
    """Writes a JSON file in place of the link at `path`, and never through it."""
    path.unlink()
    path.write_text(json.dumps(content), "utf-8")
