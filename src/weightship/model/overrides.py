"""Writes into a model's configs the settings that its checkpoint's own configs do not record.

They come from the recipe's `config` and `generation` sections, and from the arguments that a
trainer saved. The recipe takes precedence.
"""

import difflib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import transformers

from weightship.changes import Change, action
from weightship.checkpoints.files.known_names import CONFIG, GENERATION_CONFIG
from weightship.checkpoints.inputs import Inputs
from weightship.checkpoints.training_settings import ROPE_KEYS, read_config_overrides
from weightship.errors import InputError, listed
from weightship.model.architecture import (
    architecture_of,
    text_config,
    text_config_json,
    text_config_key,
)
from weightship.model.libraries import explained
from weightship.model.model import Json, Model
from weightship.recipe.settings import Loading
from weightship.storage.text import json_file

_SAMPLING_KEYS = {"temperature", "top_p", "top_k", "min_p", "typical_p"}
# Whisper reads these, although GenerationConfig does not declare them.
_SPEECH_KEYS = {"language", "task", "return_timestamps", "forced_decoder_ids"}
# These RoPE parameters belong to the model itself, and are kept when its scaling is replaced.
_UNSCALED_ROPE_KEYS = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")


def with_config(model: Model, settings: Mapping[str, Any]) -> Model:
    """Returns the model with `settings`, such as the recipe's `config`, written into config.json.

    A mapping under a key that ends in `_config` is merged in; any other value replaces the old one.
    `id2label` also sets `label2id`. RoPE settings may be given in the older or the newer form.

    Raises:
        InputError: A key is unknown to the model's config or sets the dtype, or the labels or the
            RoPE settings are invalid.
    """
    if not settings:
        return model
    if {"dtype", "torch_dtype"} & settings.keys():
        raise InputError("config: the dtype follows the weights.\nSet serving.dtype instead.")
    _check_keys("config", settings, architecture_of(model).config, {*model.json(), *ROPE_KEYS})
    section, rest = text_config_key(model), dict(settings)
    rope = {key: rest.pop(key) for key in ROPE_KEYS if key in rest}
    if section and isinstance(rest.get(section), dict):
        rest[section] = dict(rest[section])
        rope |= {key: rest[section].pop(key) for key in ROPE_KEYS if key in rest[section]}
    if "id2label" in rest:
        rest |= _label_maps(rest["id2label"])

    def apply(config: Json) -> None:
        """Writes the settings other than RoPE's into a parsed config.json, in place."""
        if "id2label" in rest:
            config.pop("num_labels", None)
        for key, value in rest.items():
            is_section = key.endswith("_config") and isinstance(value, dict)
            config[key] = (config.get(key) or {}) | value if is_section else value

    model = model.patched(CONFIG, apply)
    return _with_rope(model, rope, "config") if rope else model


def with_generation(model: Model, settings: Mapping[str, Any]) -> Model:
    """Returns the model with the recipe's `generation` written into generation_config.json.

    Unless `settings` is empty, a model that lacks the file gets one that starts from what its
    config.json implies. A sampling setting switches `do_sample` on, unless the recipe sets that
    itself or the temperature is 0. A language or a task replaces Whisper's `forced_decoder_ids`.

    Raises:
        InputError: The model does not generate, or a key or a value is invalid.
    """
    if not settings:
        return model
    architecture = architecture_of(model)
    if not architecture.skeleton.can_generate():
        raise InputError(f"generation: a {architecture.name} does not generate.\nRemove that key.")
    known = model.json(GENERATION_CONFIG)
    _check_keys("generation", settings, transformers.GenerationConfig(), {*known, *_SPEECH_KEYS})
    if GENERATION_CONFIG not in model.files:
        # Once this file exists, the stop tokens in config.json are no longer read.
        known = transformers.GenerationConfig.from_model_config(architecture.config).to_diff_dict()
        known.pop("transformers_version", None)
    new = known | dict(settings)
    new.pop("_from_model_config", None)  # With it, older readers rebuild the file from config.json.
    if _SAMPLING_KEYS & settings.keys() and "do_sample" not in settings:
        new["do_sample"] = settings.get("temperature") != 0  # transformers ignores them otherwise.
    if {"language", "task"} & settings.keys() and "forced_decoder_ids" not in settings:
        new.pop("forced_decoder_ids", None)
        _check_language(new)
    if wrong := [
        k
        for k in _SAMPLING_KEYS & settings.keys()
        if not isinstance(settings[k], int | float | None)
    ]:
        raise InputError(f"generation: these should be numbers:{listed(sorted(wrong))}")
    with explained("generation: transformers does not accept these settings"):
        transformers.GenerationConfig.from_dict(dict(new))
    label = (
        model.files[GENERATION_CONFIG].label
        if GENERATION_CONFIG in model.files
        else GENERATION_CONFIG
    )
    return replace(model, files={**model.files, GENERATION_CONFIG: json_file(label, new)})


def with_trainer_settings(
    model: Model, recipe: Loading, inputs: Inputs
) -> tuple[Model, list[Change]]:
    """Writes into config.json the RoPE settings and `problem_type` that training was run with.

    They are read from the argument files that a trainer saved with the checkpoint, and with each
    adapter in `lora.adapters`. The RoPE settings are ignored if the recipe's `config` gives any, or
    the model has no RoPE.

    Returns:
        The model, and a change to report if its RoPE was altered.

    Raises:
        InputError: Training changed RoPE but the adapter is to stay unmerged, or two inputs were
            trained with different RoPE settings.
    """
    nested = recipe.config.get(text_config_key(model) or "") if recipe.config else None
    given = {*recipe.config, *(nested if isinstance(nested, dict) else ())}
    changes: list[Change] = []
    for found in filter(None, (inputs.checkpoint, *inputs.adapters)):
        settings, file = read_config_overrides(found)
        if file is None:
            continue
        if kind := settings.pop("problem_type", None):
            model = with_config(model, {"problem_type": kind})
        has_rope = getattr(text_config(model), "rope_parameters", None)
        if not (settings and has_rope) or given & set(ROPE_KEYS):
            continue
        scaled = _with_rope(model, settings, file.label)
        if text_config(scaled).rope_parameters == text_config(model).rope_parameters:
            continue
        if recipe.lora.merge is False:
            raise InputError(
                f"{file.label} says that training changed RoPE, and an adapter has no config.json "
                "to hold that.\nRemove lora.merge: false."
            )
        if changes:
            raise InputError(
                f"{file.label} has other RoPE settings than an earlier adapter was trained with.\n"
                "Choose under config, or release them separately."
            )
        model, changes = scaled, [action("Set", "set", f"RoPE as in the trainer's `{file.name}`.")]
    return model, changes


def _check_keys(where: str, settings: Mapping[str, Any], config: Any, also_known: Any) -> None:
    """Raises InputError if `settings` has keys that `config` lacks, and suggests spellings.

    A misspelt key would otherwise be written, and then read by nothing.

    Args:
        where: The path of `settings` in the recipe, for the message.
        config: The transformers object whose attributes are the known keys.
        also_known: Further keys to accept.
    """
    known = sorted({*config.to_dict(), *also_known})
    faults = []
    for key, value in settings.items():
        if key not in known and not hasattr(config, key):
            close = difflib.get_close_matches(key, known, n=1)
            faults.append(f"{where}.{key}" + (f"; did you mean {close[0]}?" if close else ""))
        elif key in getattr(config, "sub_configs", ()) and isinstance(value, dict):
            _check_keys(f"{where}.{key}", value, getattr(config, key), ROPE_KEYS)
    if faults:
        raise InputError(f"{type(config).__name__} has no such key:{listed(faults)}")


def _check_language(generation: Json) -> None:
    """Raises InputError if Whisper's generation config sets a `language` not in its `lang_to_id`.

    A config with no `lang_to_id` passes.
    """
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    language, known = generation.get("language"), generation.get("lang_to_id")
    name = str(language).lower()
    if language and known and not {name, f"<|{TO_LANGUAGE_CODE.get(name, name)}|>"} & known.keys():
        raise InputError(
            f"generation.language: the model has no {language!r}. Give a code, as in `de`."
        )


def _label_maps(given: object) -> Json:
    """Returns `id2label` and `label2id` for labels that are given as a list or a mapping by id.

    Raises:
        InputError: There are no labels, or their ids do not count up from 0.
    """
    names = {str(i): name for i, name in enumerate(given)} if isinstance(given, list) else given
    if not isinstance(names, dict) or set(names) != set(map(str, range(len(names)))) or not names:
        raise InputError(
            "config.id2label should name each label from 0 on, as in {0: ham, 1: spam}."
        )
    ordered = {str(index): str(names[str(index)]) for index in range(len(names))}
    return {"id2label": ordered, "label2id": {name: int(index) for index, name in ordered.items()}}


def _with_rope(model: Model, settings: Mapping[str, Any], source: str) -> Model:
    """Applies RoPE settings to config.json, and stores the result under `rope_parameters`.

    `rope_scaling` and `rope_theta` are removed, because transformers drops the base frequency where
    a config mixes the two forms.

    Args:
        settings: Any of `rope_scaling`, `rope_parameters` and `rope_theta`.
        source: Where the settings came from, for messages.

    Raises:
        InputError: The model has no RoPE, or a scaling lacks its factor.
    """
    current = getattr(text_config(model), "rope_parameters", None)
    if not current:
        raise InputError(f"{source} sets RoPE, which {architecture_of(model).name} does not have.")
    # Models with sliding layers scale only those of full attention.
    rope = dict(current.get("full_attention", current))
    for key in ("rope_scaling", "rope_parameters"):
        if key in settings:
            unscaled = {k: rope[k] for k in _UNSCALED_ROPE_KEYS if k in rope}
            rope = unscaled | _rope_scaling(settings[key], source)
    if "rope_theta" in settings:
        rope["rope_theta"] = settings["rope_theta"]
    parameters = current | {"full_attention": rope} if "full_attention" in current else rope

    def apply(config: Json) -> None:
        """Replaces a parsed config's RoPE keys with the new `rope_parameters`, in place."""
        text = text_config_json(model, config)
        for holder in (config, text):
            for key in ROPE_KEYS:
                holder.pop(key, None)
        text["rope_parameters"] = parameters

    return model.patched(CONFIG, apply)


def _rope_scaling(given: object, source: str) -> Json:
    """Converts a RoPE scaling to transformers 5's form, which names its type under `rope_type`.

    `given` is a mapping, such as `{"type": "yarn", "factor": 4}`, or just a type's name. `source`
    says where it came from, for the error.

    Raises:
        InputError: The type needs a factor, and none is given.
    """
    scaling = dict(given) if isinstance(given, dict) else {"type": given}
    kind = scaling.pop("type", None) or scaling.get("rope_type") or "default"
    if kind in ("linear", "dynamic", "yarn", "llama3") and not isinstance(
        scaling.get("factor"), int | float
    ):
        raise InputError(
            f"{source} asks for {kind} RoPE scaling, but does not give the factor that training "
            f"used.\nSet config: {{rope_scaling: {{rope_type: {kind}, factor: FACTOR}}}}."
        )
    return {"rope_type": "default" if kind == "mrope" else kind} | scaling
