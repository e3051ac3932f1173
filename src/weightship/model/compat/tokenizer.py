"""Edits a tokenizer's files so that transformers 4 and 5, and Ollama, all tokenize alike.

transformers 5 saves fewer files than the base came with, and settings that 4 misreads. So the
base's files are restored where they still hold, and the settings are written for both versions.

Here `tokenizer_json` is the content of tokenizer.json without its merges, and `settings` is the
content of tokenizer_config.json.
"""

import functools
import hashlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from weightship.changes import Change, action
from weightship.checkpoints.checkpoint import Checkpoint
from weightship.checkpoints.files.known_names import is_tokenizer_file, is_vocabulary
from weightship.checkpoints.tokenizer import (
    TOKENIZER_JSON,
    have_same_merges,
    without_limits,
    without_merges,
)
from weightship.errors import InputError
from weightship.model.files import CHAT_TEMPLATE, TOKENIZER_CONFIG, overlay
from weightship.model.model import Json, Model
from weightship.model.plan import Plan
from weightship.model.private_settings import without_private_tokenizer_settings
from weightship.model.vocabulary.chat_template import with_one_chat_template
from weightship.model.vocabulary.tokenizer import (
    ADDED_TOKENS,
    has_tokenizer,
    load_for_ids,
    load_tokenizer,
)
from weightship.storage.text import read_json_object, read_text

# Keys in which transformers 5 notes how it loaded the tokenizer.
_BOOKKEEPING = frozenset({"backend", "is_local", "local_files_only"})
# The generic class, which reads tokenizer.json as it stands, by its names in transformers 4 and 5.
_GENERIC_CLASS, _GENERIC_CLASS_IN_5 = "PreTrainedTokenizerFast", "TokenizersBackend"
_STANDARD_ROLES = {f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")}
# In transformers 4, these classes replace tokenizer.json's post-processor with one made from
# `add_bos_token` and `add_eos_token`.
_REBUILD_POST_PROCESSOR = {
    f"{n}Tokenizer" for n in ("CodeLlama", "Cohere", "Gemma", "GPTNeoX", "Llama")
}
# In transformers 4, these classes ignore tokenizer.json and start from a SentencePiece file if
# `add_prefix_space` is given at all.
_REBUILT_FOR_PREFIX = ("LlamaTokenizer", "T5Tokenizer")
# Whisper's table of spellings, which does not depend on the vocabulary.
_NORMALIZER_JSON = "normalizer.json"
_ALWAYS_COMPARED = (
    "chat_template model_max_length padding_side special_tokens_map truncation_side".split()
)
# These are compared in other ways, or are only transformers' copies of the truncation and padding
# in tokenizer.json.
_NEVER_COMPARED = _BOOKKEEPING | set(
    "added_tokens_decoder max_length model_specific_special_tokens pad_to_multiple_of "
    "pad_token_type_id stride tokenizer_class truncation_strategy".split()
)


def plan_compatible_tokenizer(plan: Plan) -> Plan:
    """Edits the planned tokenizer files so that transformers 4 and 5 and Ollama tokenize alike.

    Credentials, local paths and training's truncation and padding are removed, the base's files are
    restored where possible, and the chat template is copied into tokenizer_config.json. A plan with
    no tokenizer is returned unchanged.
    """
    model, base = plan.release.model, plan.inputs.base
    if not has_tokenizer(model):
        return plan
    model, changes = without_private_tokenizer_settings(model), list[Change]()
    if base:
        model, changes = _with_base_files(model, base)
        model = without_private_tokenizer_settings(model)
    is_from_5, json_file = is_saved_by_5(model), model.files.get(TOKENIZER_JSON)
    # A base's own tokenizer.json keeps its limits, since its publisher may have meant them.
    if json_file and (is_from_5 or not base or json_file is not base.files.get(TOKENIZER_JSON)):
        model = _without_training_limits(model)
        if model.files[TOKENIZER_JSON] is not json_file:
            changes.append(
                action("Dropped", "drop", "the truncation and padding left in tokenizer.json.")
            )
    if is_from_5:
        model = _readable_by_transformers_4(model)
        changes.append(
            action(
                "Restated",
                "restate",
                "the tokenizer's settings, so that transformers 4 reads them too.",
            )
        )
    elif plan.release.adapters:
        model = _with_tokenizer_class_recorded(model)
    return plan.after(replace(plan.release, model=_with_template_in_config(model)), changes)


def is_saved_by_5(model: Model) -> bool:
    """Tells whether tokenizer_config.json has a key or a value that only transformers 5 writes."""
    settings = model.json(TOKENIZER_CONFIG)
    return (
        "backend" in settings
        or settings.get("tokenizer_class") == _GENERIC_CLASS_IN_5
        or isinstance(settings.get("extra_special_tokens"), list)
    )


def with_appended_eos_kept(model: Model) -> Model:
    """Stops a change of `eos_token` from changing the token that the tokenizer appends to a text.

    With `add_eos_token`, some classes of transformers 4 would append the new EOS, and not the one
    that training saw. Such a tokenizer is switched to `PreTrainedTokenizerFast`, which follows
    tokenizer.json.
    """
    settings = model.json(TOKENIZER_CONFIG)
    if not settings.get("add_eos_token") or TOKENIZER_JSON not in model.files:
        return model
    tokenizer, tokenizer_json = load_for_ids(model), _read_tokenizer_json(model)
    names = {type(tokenizer).__name__, str(settings.get("tokenizer_class")).removesuffix("Fast")}
    if (
        not names & _REBUILD_POST_PROCESSOR
        or _bos_and_eos_flags(tokenizer_json, settings)["add_eos_token"]
    ):
        return model

    def as_the_file_stands(settings: Json) -> None:
        """Switches a parsed tokenizer config to the class that follows tokenizer.json, in place."""
        defaults = {**tokenizer.special_tokens_map, "padding_side": tokenizer.padding_side}
        settings.update(defaults | settings, add_eos_token=False)
        _set_generic_class(tokenizer_json, settings)

    return model.patched(TOKENIZER_CONFIG, as_the_file_stands)


def _with_base_files(model: Model, base: Checkpoint) -> tuple[Model, list[Change]]:
    """Restores the base's tokenizer files, which more runtimes can read than those of training.

    If transformers 5 re-saved a tokenizer that training did not change, the base's files replace it
    entirely. Otherwise only the files that training did not save, and that are still valid, are
    added, such as a SentencePiece model.

    Returns:
        The model, and a change that reports any files that were restored.
    """
    base_files = {name: f for name, f in overlay({}, base.files).items() if is_tokenizer_file(name)}
    if TOKENIZER_JSON not in model.files or not any(map(is_vocabulary, base_files)):
        return model, []
    others = {name: file for name, file in model.files.items() if not is_tokenizer_file(name)}
    restored = with_one_chat_template(replace(model, files=others | base_files))
    lost = sorted(
        name for name in base_files if name not in model.files and _is_valid_with_added_tokens(name)
    )
    would_gain = is_saved_by_5(model) and not is_saved_by_5(restored)
    if not (lost or would_gain):
        return model, []

    keys = [*_ALWAYS_COMPARED, *(model.json(TOKENIZER_CONFIG).keys() - _NEVER_COMPARED)]
    are_both_fast = TOKENIZER_JSON in base_files
    load = load_for_ids if are_both_fast else load_tokenizer
    try:
        trained, original = (_behaviour_summary(load(each), keys) for each in (model, restored))
    except InputError:  # Training's files are released, and the tokenization check judges those.
        return model, []
    has_same_pieces = trained["pieces"] == original["pieces"] and (
        not are_both_fast
        or have_same_merges(model.files[TOKENIZER_JSON], base_files[TOKENIZER_JSON])
    )
    if (
        would_gain
        and has_same_pieces
        and trained == original
        and _has_same_bos_and_eos(model, restored)
    ):
        return restored, [
            action(
                "Kept", "keep", "the base's tokenizer files, since training's tokenize the same."
            )
        ]
    lost = [name for name in lost if has_same_pieces or name == _NORMALIZER_JSON]
    if not lost:
        return model, []
    model = replace(model, files={**model.files, **{name: base_files[name] for name in lost}})
    return model, [action("Took", "take", f"{', '.join(lost)} from the base's tokenizer.")]


def _is_valid_with_added_tokens(name: str) -> bool:
    """Tells whether a base's tokenizer file may be copied beside a tokenizer with added tokens.

    That holds for the merges, Whisper's normalizer.json, and any vocabulary file but tekken.json.
    """
    # Readers that find a tekken.json read nothing else, and would miss the added tokens.
    is_pieces = is_vocabulary(name) and name != "tekken.json"
    return is_pieces or name in ("merges.txt", "bpe.codes", _NORMALIZER_JSON)


def _behaviour_summary(tokenizer: Any, keys: list[str]) -> Json:
    """Returns a tokenizer's class, vocabulary hash, pipeline and settings, to compare with another.

    A tokenizer with no `tokenizers` backend gets a summary that equals no other.

    Args:
        keys: The names of the settings to include, such as `padding_side`.
    """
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


def _has_same_bos_and_eos(trained: Model, restored: Model) -> bool:
    """Tells whether `restored`'s `add_bos_token` and `add_eos_token` match what `trained` does.

    Loading both would not show a difference: transformers 5 ignores `add_bos_token` beside a
    tokenizer.json, while 4 obeys it.

    Args:
        trained: The model with the tokenizer that training saved, whose tokenizer.json decides.
        restored: The same model with the base's tokenizer files. A flag that it does not set
            matches.
    """
    stated = restored.json(TOKENIZER_CONFIG)
    flags = _bos_and_eos_flags(_read_tokenizer_json(trained), trained.json(TOKENIZER_CONFIG))
    return all(stated.get(key, adds) == adds for key, adds in flags.items())


def _without_training_limits(model: Model) -> Model:
    """Removes from tokenizer.json the truncation and padding that training's last batch left there.

    Runtimes that read that file would apply them to every text. The padding side, the truncation
    side and the padding token are kept, as defaults in tokenizer_config.json.
    """
    file, limits = without_limits(model.files[TOKENIZER_JSON])

    def keep_defaults(settings: Json) -> None:
        """Sets the padding side, truncation side and padding token where `settings` has none."""
        for name, limit in limits.items():
            side = str(limit.get("direction", "right")).lower()
            settings.setdefault(f"{name}_side", side)
            if "pad_token" in limit:
                settings.setdefault("pad_token", limit["pad_token"])

    model = replace(model, files={**model.files, TOKENIZER_JSON: file})
    return model.patched(TOKENIZER_CONFIG, keep_defaults)


def _with_template_in_config(model: Model) -> Model:
    """Copies chat_template.jinja into tokenizer_config.json, since Ollama looks only there.

    In a list of named templates, only the default one is replaced.
    """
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


def _with_tokenizer_class_recorded(model: Model) -> Model:
    """Sets `tokenizer_class` in tokenizer_config.json to the class that `AutoTokenizer` chooses.

    transformers also consults config.json to choose the class, and an adapter's folder has none. A
    tokenizer with custom code is left alone.
    """
    settings = model.json(TOKENIZER_CONFIG)
    if "auto_map" in settings:
        return model
    name = type(load_for_ids(model)).__name__.replace(_GENERIC_CLASS_IN_5, _GENERIC_CLASS)
    if settings.get("tokenizer_class") in (name, f"{name}Fast"):
        return model
    return model.patched(TOKENIZER_CONFIG, lambda settings: settings.update(tokenizer_class=name))


def _readable_by_transformers_4(model: Model) -> Model:
    """Rewrites transformers 5's tokenizer_config.json so that transformers 4 tokenizes the same.

    Added tokens whose ids lie past the end of tokenizer.json's own vocabulary are also listed in
    added_tokens.json.
    """
    tokenizer_json = _read_tokenizer_json(model)
    records = dict(_added_tokens(tokenizer_json))
    model = model.patched(
        TOKENIZER_CONFIG, functools.partial(_rewrite_settings, tokenizer_json, records)
    )
    # Readers of a SentencePiece file or a vocab.json learn of the further tokens from this.
    match tokenizer_json:
        case {"model": {"vocab": dict(pieces) | list(pieces)}}:
            further = {each["content"]: i for i, each in records.items() if i >= len(pieces)}
            return model.patched(ADDED_TOKENS, lambda ids: ids.update(further))
    return model


def _rewrite_settings(tokenizer_json: Json, records: dict[int, Json], settings: Json) -> None:
    """Edits `settings`, the content of tokenizer_config.json, so that transformers 4 reads it too.

    The edit is in place. For example, a list under `extra_special_tokens` moves to
    `additional_special_tokens`, and `add_bos_token` is set to what tokenizer.json does.

    Args:
        tokenizer_json: The content of tokenizer.json. If it is empty, only that list is moved, and
            keys that just transformers 5 writes, such as `backend`, are removed.
        records: The added tokens, by id.
    """
    for key in _BOOKKEEPING:
        settings.pop(key, None)
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if not tokenizer_json:
        return
    settings.pop("model_specific_special_tokens", None)  # Each is a key of its own as well.
    own_roles = {
        key: token
        for key, token in settings.items()
        if key.endswith("_token") and key not in _STANDARD_ROLES and isinstance(token, str)
    }
    if own_roles:
        settings.setdefault("extra_special_tokens", own_roles)
    settings.setdefault("added_tokens_decoder", {str(i): each for i, each in records.items()})

    name = str(settings.get("tokenizer_class")).removesuffix("Fast")
    for key, adds in _bos_and_eos_flags(tokenizer_json, settings).items():
        if adds or name in _REBUILD_POST_PROCESSOR or key in settings:
            settings[key] = adds
    if name in _REBUILT_FOR_PREFIX and settings.pop("add_prefix_space", None) is False:
        settings.setdefault("padding_side", "left" if name == "LlamaTokenizer" else "right")
        name = _GENERIC_CLASS_IN_5  # It reads tokenizer.json as it stands.
    if name == _GENERIC_CLASS_IN_5:
        _set_generic_class(tokenizer_json, settings)


def _set_generic_class(tokenizer_json: Json, settings: Json) -> None:
    """Switches `settings`, a parsed tokenizer_config.json, to `PreTrainedTokenizerFast` in place.

    That class follows tokenizer.json as it stands. `model_input_names` gets a default and any
    `add_prefix_space` is copied from tokenizer.json, since transformers 4's defaults would change
    the output.
    """
    settings["tokenizer_class"] = _GENERIC_CLASS
    # By default, transformers 4 adds token_type_ids, which most models refuse.
    settings.setdefault("model_input_names", ["input_ids", "attention_mask"])
    match tokenizer_json:
        case {"pre_tokenizer": {"add_prefix_space": bool(has_prefix)}}:
            settings["add_prefix_space"] = has_prefix  # transformers 4 goes by this one.


def _read_tokenizer_json(model: Model) -> Json:
    """Returns the content of tokenizer.json without its large list of merges, or `{}` if absent."""
    file = model.files.get(TOKENIZER_JSON)
    return read_json_object(without_merges(file)) if file else {}


def _added_tokens(tokenizer_json: Json) -> Iterator[tuple[int, Json]]:
    """Yields the id and the other fields of each well-formed added token in tokenizer.json."""
    listed = tokenizer_json.get("added_tokens")
    for record in listed if isinstance(listed, list) else ():
        match record:
            case {"id": int(index), "content": str()}:
                yield index, {key: value for key, value in record.items() if key != "id"}


def _bos_and_eos_flags(tokenizer_json: Json, settings: Json) -> dict[str, bool]:
    """Returns the `add_bos_token` and `add_eos_token` that match tokenizer.json's post-processor.

    The first is true if the post-processor starts a text with the `bos_token` of `settings` (a
    parsed tokenizer_config.json), and the second if it ends one with the `eos_token`.
    """
    pieces = _post_processor_pieces(tokenizer_json.get("post_processor"))

    def adds(role: str, position: int) -> bool:
        """Tells whether the template has the token of `role`, such as BOS, at `position`."""
        match pieces and pieces[position]:
            case {"SpecialToken": {"id": token}}:
                return token == settings.get(role)
        return False

    return {"add_bos_token": adds("bos_token", 0), "add_eos_token": adds("eos_token", -1)}


def _post_processor_pieces(processor: object) -> list[Any]:
    """Returns the entries of the `single` template of a post-processor in tokenizer.json.

    Each is a special token or the place of the text, as in `<s> $A </s>`. The list is empty if the
    post-processor has no template.
    """
    match processor:
        case {"type": "TemplateProcessing", "single": list(pieces)}:
            return pieces
        case {"type": "Sequence", "processors": list(processors)}:
            return [piece for each in processors for piece in _post_processor_pieces(each)]
    return []
