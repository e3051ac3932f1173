"""Restates a tokenizer's settings so that transformers 4 and 5, and Ollama, read the same."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from weightship.checkpoints.tokenizer_json import TOKENIZER_JSON, without_limits, without_merges
from weightship.model.files import CHAT_TEMPLATE, TOKENIZER_CONFIG
from weightship.model.model import Json, Model
from weightship.model.vocabulary.tokenizer import ADDED_TOKENS, load_for_ids
from weightship.storage.text import read_json_object, read_text

# transformers 5 notes how it loaded the tokenizer.
BOOKKEEPING = frozenset({"backend", "is_local", "local_files_only"})
_CREDENTIALS = ("token", "use_auth_token", "proxies")
_PLAIN_CLASS, _PLAIN_CLASS_IN_5 = "PreTrainedTokenizerFast", "TokenizersBackend"
_ROLES = {f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")}
# In transformers 4, these overwrite tokenizer.json's post-processor by `add_bos_token`.
_ADD_BY_SETTING = {f"{n}Tokenizer" for n in ("CodeLlama", "Cohere", "Gemma", "GPTNeoX", "Llama")}
# And these, given any `add_prefix_space`, start from a SentencePiece file and not from it at all.
_REBUILT_FOR_PREFIX = ("LlamaTokenizer", "T5Tokenizer")


def is_saved_by_5(model: Model) -> bool:
    settings = model.json(TOKENIZER_CONFIG)
    return (
        "backend" in settings
        or settings.get("tokenizer_class") == _PLAIN_CLASS_IN_5
        or isinstance(settings.get("extra_special_tokens"), list)
    )


def without_private_settings(model: Model) -> Model:
    """transformers saves whatever the tokenizer was loaded with: paths, and the Hub's token."""

    def is_private(key: str, value: object) -> bool:
        if key.endswith(("_file", "_path", "_dir")):
            return isinstance(value, str) and value not in model.files
        return key in _CREDENTIALS and isinstance(value, str | dict)

    def forget(settings: Json) -> None:
        for key in [key for key, value in settings.items() if is_private(key, value)]:
            del settings[key]

    return model.patched(TOKENIZER_CONFIG, forget)


def without_training_limits(model: Model) -> Model:
    """The last batch's truncation and padding, which readers of tokenizer.json apply to all."""
    file, limits = without_limits(model.files[TOKENIZER_JSON])

    def keep_defaults(settings: Json) -> None:
        for name, limit in limits.items():
            side = str(limit.get("direction", "right")).lower()
            settings.setdefault(f"{name}_side", side)
            if "pad_token" in limit:
                settings.setdefault("pad_token", limit["pad_token"])

    model = replace(model, files={**model.files, TOKENIZER_JSON: file})
    return model.patched(TOKENIZER_CONFIG, keep_defaults)


def with_template_in_config(model: Model) -> Model:
    """Ollama looks for the chat template there alone."""
    if CHAT_TEMPLATE not in model.files:
        return model
    text = read_text(model.files[CHAT_TEMPLATE])

    def set_template(settings: Json) -> None:
        named = settings.get("chat_template")
        if not isinstance(named, list):
            settings["chat_template"] = text
        for entry in named if isinstance(named, list) else ():
            if isinstance(entry, dict) and entry.get("name") == "default":
                entry["template"] = text

    return model.patched(TOKENIZER_CONFIG, set_template)


def with_class_named(model: Model) -> Model:
    """transformers chooses the class by config.json too, which an adapter's folder lacks."""
    settings = model.json(TOKENIZER_CONFIG)
    if "auto_map" in settings:
        return model
    name = type(load_for_ids(model)).__name__.replace(_PLAIN_CLASS_IN_5, _PLAIN_CLASS)
    if settings.get("tokenizer_class") in (name, f"{name}Fast"):
        return model
    return model.patched(TOKENIZER_CONFIG, lambda settings: settings.update(tokenizer_class=name))


def in_both_dialects(model: Model) -> Model:
    """For a tokenizer that transformers 5 saved."""
    fast = _without_merges(model)
    records = dict(_added_tokens(fast))
    model = model.patched(TOKENIZER_CONFIG, functools.partial(_restate, fast, records))
    # Readers of a SentencePiece file or a vocab.json learn of the further tokens from this.
    match fast:
        case {"model": {"vocab": dict(pieces) | list(pieces)}}:
            further = {each["content"]: i for i, each in records.items() if i >= len(pieces)}
            return model.patched(ADDED_TOKENS, lambda ids: ids.update(further))
    return model


def appending_the_trained_eos(model: Model) -> Model:
    """After a change of `eos_token`, which some classes of transformers 4 would append instead."""
    settings = model.json(TOKENIZER_CONFIG)
    if not settings.get("add_eos_token") or TOKENIZER_JSON not in model.files:
        return model
    tokenizer, fast = load_for_ids(model), _without_merges(model)
    names = {type(tokenizer).__name__, str(settings.get("tokenizer_class")).removesuffix("Fast")}
    if not names & _ADD_BY_SETTING or _added_around(fast, settings)["add_eos_token"]:
        return model

    def as_the_file_stands(settings: Json) -> None:
        defaults = {**tokenizer.special_tokens_map, "padding_side": tokenizer.padding_side}
        settings.update(defaults | settings, add_eos_token=False)
        _as_plain_class(fast, settings)

    return model.patched(TOKENIZER_CONFIG, as_the_file_stands)


def added_around(model: Model) -> dict[str, bool]:
    """`add_bos_token` and `add_eos_token`, as tokenizer.json has them."""
    return _added_around(_without_merges(model), model.json(TOKENIZER_CONFIG))


def _restate(fast: Json, records: dict[int, Json], settings: Json) -> None:
    for key in BOOKKEEPING:
        settings.pop(key, None)
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if not fast:
        return
    settings.pop("model_specific_special_tokens", None)  # Each is a key of its own as well.
    own_roles = {
        key: token
        for key, token in settings.items()
        if key.endswith("_token") and key not in _ROLES and isinstance(token, str)
    }
    if own_roles:
        settings.setdefault("extra_special_tokens", own_roles)
    settings.setdefault("added_tokens_decoder", {str(i): each for i, each in records.items()})

    name = str(settings.get("tokenizer_class")).removesuffix("Fast")
    for key, adds in _added_around(fast, settings).items():
        if adds or name in _ADD_BY_SETTING or key in settings:
            settings[key] = adds
    if name in _REBUILT_FOR_PREFIX and settings.pop("add_prefix_space", None) is False:
        settings.setdefault("padding_side", "left" if name == "LlamaTokenizer" else "right")
        name = _PLAIN_CLASS_IN_5  # It reads tokenizer.json as it stands.
    if name == _PLAIN_CLASS_IN_5:
        _as_plain_class(fast, settings)


def _as_plain_class(fast: Json, settings: Json) -> None:
    settings["tokenizer_class"] = _PLAIN_CLASS
    # By default, transformers 4 adds token_type_ids, which most models refuse.
    settings.setdefault("model_input_names", ["input_ids", "attention_mask"])
    match fast:
        case {"pre_tokenizer": {"add_prefix_space": bool(has_prefix)}}:
            settings["add_prefix_space"] = has_prefix  # transformers 4 goes by this one.


def _without_merges(model: Model) -> Json:
    file = model.files.get(TOKENIZER_JSON)
    return read_json_object(without_merges(file)) if file else {}


def _added_tokens(fast: Json) -> Iterator[tuple[int, Json]]:
    listed = fast.get("added_tokens")
    for record in listed if isinstance(listed, list) else ():
        match record:
            case {"id": int(index), "content": str()}:
                yield index, {key: value for key, value in record.items() if key != "id"}


def _added_around(fast: Json, settings: Json) -> dict[str, bool]:
    pieces = _template(fast.get("post_processor"))

    def adds(role: str, place: int) -> bool:
        match pieces and pieces[place]:
            case {"SpecialToken": {"id": token}}:
                return token == settings.get(role)
        return False

    return {"add_bos_token": adds("bos_token", 0), "add_eos_token": adds("eos_token", -1)}


def _template(processor: object) -> list[Any]:
    match processor:
        case {"type": "TemplateProcessing", "single": list(pieces)}:
            return pieces
        case {"type": "Sequence", "processors": list(processors)}:
            return [piece for each in processors for piece in _template(each)]
    return []
