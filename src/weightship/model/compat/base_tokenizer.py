"""Takes back the base's tokenizer files, which more readers know than those that training saves."""

import hashlib
from dataclasses import replace
from typing import Any

from weightship.changes import Change, action
from weightship.checkpoints.checkpoint import Checkpoint
from weightship.checkpoints.files.known_names import is_tokenizer_file, is_vocabulary
from weightship.checkpoints.tokenizer_json import TOKENIZER_JSON, have_same_merges
from weightship.errors import InputError
from weightship.model.compat.tokenizer_config import BOOKKEEPING, added_around, is_saved_by_5
from weightship.model.files import TOKENIZER_CONFIG, overlay, with_one_chat_template
from weightship.model.model import Json, Model
from weightship.model.vocabulary.tokenizer import load_for_ids, load_tokenizer

_SPELLINGS = "normalizer.json"
_SETTINGS = "chat_template model_max_length padding_side special_tokens_map truncation_side".split()
# Said in other ways, or copied by transformers from the truncation and padding of tokenizer.json.
_NOT_SETTINGS = BOOKKEEPING | set(
    "added_tokens_decoder max_length model_specific_special_tokens pad_to_multiple_of "
    "pad_token_type_id stride tokenizer_class truncation_strategy".split()
)


def with_base_files(model: Model, base: Checkpoint) -> tuple[Model, list[Change]]:
    """All of them if training changed nothing; otherwise those that it lost and that still hold."""
    theirs = {name: f for name, f in overlay({}, base.files).items() if is_tokenizer_file(name)}
    if TOKENIZER_JSON not in model.files or not any(map(is_vocabulary, theirs)):
        return model, []
    others = {name: file for name, file in model.files.items() if not is_tokenizer_file(name)}
    restored = with_one_chat_template(replace(model, files=others | theirs))
    lost = sorted(name for name in theirs if name not in model.files and _outlives_new_tokens(name))
    would_gain = is_saved_by_5(model) and not is_saved_by_5(restored)
    if not (lost or would_gain):
        return model, []

    keys = [*_SETTINGS, *(model.json(TOKENIZER_CONFIG).keys() - _NOT_SETTINGS)]
    are_both_fast = TOKENIZER_JSON in theirs
    load = load_for_ids if are_both_fast else load_tokenizer
    try:
        trained, original = (_summary(load(each), keys) for each in (model, restored))
    except InputError:  # Training's files are released, and the tokenization check judges those.
        return model, []
    has_same_pieces = trained["pieces"] == original["pieces"] and (
        not are_both_fast or have_same_merges(model.files[TOKENIZER_JSON], theirs[TOKENIZER_JSON])
    )
    if would_gain and has_same_pieces and trained == original and _adds_alike(model, restored):
        return restored, [
            action(
                "Kept", "keep", "the base's tokenizer files, since training's tokenize the same."
            )
        ]
    lost = [name for name in lost if has_same_pieces or name == _SPELLINGS]
    model = replace(model, files={**model.files, **{name: theirs[name] for name in lost}})
    return model, [
        action("Took", "take", f"{', '.join(lost)} from the base's tokenizer.")
    ] if lost else []


def _outlives_new_tokens(name: str) -> bool:
    # Those who find a tekken.json read nothing else, and would miss the added tokens.
    is_pieces = is_vocabulary(name) and name != "tekken.json"
    return is_pieces or name in ("merges.txt", "bpe.codes", _SPELLINGS)


def _summary(tokenizer: Any, keys: list[str]) -> Json:
    """What decides how it treats text, in little memory."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        return {"pieces": object()}  # Its rules are code, and cannot be compared.
    stages = (backend.normalizer, backend.pre_tokenizer, backend.post_processor, backend.decoder)
    return {
        "class": type(tokenizer).__name__,
        "pieces": hashlib.sha256(backend.model.__getstate__()).digest(),
        "stages": [stage if stage is None else stage.__getstate__() for stage in stages],
        "added": {i: token.__getstate__() for i, token in tokenizer.added_tokens_decoder.items()},
        "settings": [str(getattr(tokenizer, key, tokenizer.init_kwargs.get(key))) for key in keys],
    }


def _adds_alike(trained: Model, restored: Model) -> bool:
    """transformers 5 ignores `add_bos_token` beside a tokenizer.json, and 4 obeys it."""
    stated = restored.json(TOKENIZER_CONFIG)
    return all(stated.get(key, adds) == adds for key, adds in added_around(trained).items())
