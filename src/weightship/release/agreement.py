"""Whether a folder's config, tokenizer and tensors describe the same model. Needs no torch."""

from collections.abc import Iterator, Mapping
from typing import Any

from weightship.checkpoints.companions import CONFIG, GENERATION_CONFIG
from weightship.model.model import sections
from weightship.release.manifest import ModelRecord
from weightship.storage.files import File
from weightship.storage.text import read_json_object, read_text
from weightship.tensors.lazy import Tensor


def disagreements(
    record: ModelRecord, files: Mapping[str, File], tensors: Mapping[str, Tensor]
) -> Iterator[str]:
    config = read_json_object(files[CONFIG]) if CONFIG in files else {}
    if record.kind == "model" and not config:
        yield f"{CONFIG} is missing"
    dtype = config.get("dtype") or config.get("torch_dtype")
    if dtype and not any(tensor.dtype == dtype for tensor in tensors.values()):
        yield f"{CONFIG} says {dtype}, but no tensor has that dtype"
    sizes = [section["vocab_size"] for section in sections(config) if "vocab_size" in section]
    rows = None
    for name in record.vocabulary_tensors:
        if name not in tensors or not tensors[name].shape:
            yield f"{name} is missing"
            continue
        rows = tensors[name].shape[0]
        if sizes and rows not in sizes:
            yield f"{name} has {rows} rows, but {CONFIG} says vocab_size {sizes[-1]}"
    if rows is None:
        return
    for token in tokens_past(files, rows):
        if token not in record.tokens_without_rows:
            yield f"the tokenizer's {token!r} lies past the model's {rows} rows"
    if GENERATION_CONFIG in files:
        stops = read_json_object(files[GENERATION_CONFIG]).get("eos_token_id")
        stops = stops if isinstance(stops, list) else [stops]
        if all(isinstance(stop, int) and stop >= rows for stop in stops) and stops:
            yield f"{GENERATION_CONFIG} stops only at {stops}, past the model's {rows} rows"


def tokens_past(files: Mapping[str, File], rows: int) -> dict[str, bool]:
    """The tokens whose ids are `rows` or more, and whether each is special."""

    def content(name: str) -> dict[str, Any]:
        return read_json_object(files[name]) if name in files else {}

    fast = content("tokenizer.json")
    settings = content("tokenizer_config.json")
    decoder = settings.get("added_tokens_decoder")
    ids = _numbered(_ordinary_tokens(files, fast)) | _numbered(content("added_tokens.json"))
    special = {value for value in settings.values() if isinstance(value, str)}
    records = [*fast.get("added_tokens", ())] if isinstance(fast.get("added_tokens"), list) else []
    if isinstance(decoder, dict):
        records += [
            r | {"id": int(i)} for i, r in decoder.items() if i.isdecimal() and type(r) is dict
        ]
    for entry in records:
        match entry:
            case {"id": int(index), "content": str(token)}:
                ids[token] = index
                special |= {token} if entry.get("special") else set()
    return {token: token in special for token, index in ids.items() if index >= rows}


def _ordinary_tokens(files: Mapping[str, File], fast: Mapping[str, Any]) -> Any:
    if isinstance(fast.get("model"), dict):
        return fast["model"].get("vocab")
    if "vocab.json" in files:
        return read_json_object(files["vocab.json"])
    if "vocab.txt" in files:
        return [[line] for line in read_text(files["vocab.txt"]).rstrip("\r\n").split("\n")]
    for name in ("tokenizer.model", "spiece.model"):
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
