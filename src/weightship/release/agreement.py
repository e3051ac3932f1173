"""Whether a folder's config, tokenizer and tensors describe the same model. Needs no torch."""

from collections.abc import Iterator, Mapping

from weightship.checkpoints.files.known_names import CONFIG, GENERATION_CONFIG
from weightship.checkpoints.token_ids import read_tokens
from weightship.model.model import sections
from weightship.release.manifest import ModelRecord
from weightship.storage.files import File
from weightship.storage.text import read_json_object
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
    for token in read_tokens(files).past(rows):
        if token not in record.tokens_without_rows:
            yield f"the tokenizer's {token!r} lies past the model's {rows} rows"
    if GENERATION_CONFIG in files:
        stops = read_json_object(files[GENERATION_CONFIG]).get("eos_token_id")
        stops = stops if isinstance(stops, list) else [stops]
        if all(isinstance(stop, int) and stop >= rows for stop in stops) and stops:
            yield f"{GENERATION_CONFIG} stops only at {stops}, past the model's {rows} rows"
