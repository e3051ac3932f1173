"""Compares a release's config and generation config with those of the model in training.

Every key counts, unless it is listed as having no effect on a served model. A key that differs is a
fault, or else something that the recipe chose, which the verdict then names.

The first half of the module decides which of those a difference is. The second, from
`_config_differences` on, finds the differences, across versions of transformers.
"""

import copy
import functools
import inspect
import json
import math
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import transformers

from weightship.checkpoints.files.known_names import CONFIG, GENERATION_CONFIG
from weightship.checkpoints.training_settings import ROPE_KEYS
from weightship.checkpoints.witness import Witness
from weightship.checks.witness.findings import WitnessFinding, describe_change
from weightship.model.architecture import architecture_of, load_config, text_config, text_config_key
from weightship.model.compat.activation import ACTIVATION_SECTION
from weightship.model.compat.draft_layers import DRAFT_COUNT_KEYS
from weightship.model.model import Json, Model
from weightship.model.plan import Plan
from weightship.model.private_settings import scrub
from weightship.model.vocabulary.special_tokens import EOS_ID, PAD_ID, is_decoder_classifier
from weightship.model.witnessed import (
    DEFAULT_PROBLEM_TYPE,
    TRAINED_GENERATION_KEYS,
    eos_of_tokenizer,
    generation_settings,
    is_saved_by_training,
    settings_affecting_text,
    token_ids,
    witnessed_text_config,
)

_HEAD_KEYS = ("id2label", "label2id", "problem_type")
_SPECIAL_TOKEN_KEYS = ("bos_token_id", EOS_ID, "forced_eos_token_id", PAD_ID)
_TRAINED_KEYS = (EOS_ID, *TRAINED_GENERATION_KEYS)
# A recipe's `generation` sets these along with the keys that it names.
_IMPLIED_KEYS = ("do_sample", "forced_decoder_ids")

# The config keys that may differ from training's. A difference in any other key counts.
_MAY_DIFFER = re.compile(
    # They describe the file, or how the model was loaded and what a call returns.
    r"_.*|architectures|auto_map|transformers_version|(torch_)?dtype|quantization_config"
    r"|use_cache|return_dict|output_(attentions|hidden_states|router_logits)|pretraining_tp"
    # Only training reads them.
    r"|(.*_)?(dropout|pdrop|layerdrop|drop_path|loss|jitter|initializer)(_.*)?"
    r"|gradient_checkpointing|apply_spec_augment|mask_(time|feature)_.*|ctc_zero_infinity"
    r"|finetuning_task"
    # The tensors show them, and a release may grow or untie those.
    r"|(decoder_|text_)?vocab_size|vocab_size_per_layer_input|tie_word_embeddings"
    # They count layers for multi-token prediction, which transformers drops on loading.
    rf"|{'|'.join(DRAFT_COUNT_KEYS)}"
    # A backbone works it out from its number of layers, and a saved one may be stale.
    r"|stage_names"
    # `generate` reads them from the generation config, which is compared too.
    r"|forced_decoder_ids|"
    + "|".join(transformers.GenerationConfig._get_default_generation_params())
)
_ROPE = re.compile("rope|rotary")
_ROPE_PARAMETERS = "rope_parameters"

# For each setting that differs, by its dotted key: training's value and the model's.
Differences = dict[str, tuple[Any, Any]]


@dataclass(frozen=True)
class SettingsComparison:
    """How a release's config and generation config differ from training's.

    Attributes:
        faults: The differences that nothing explains.
        exceptions: The differences that are allowed, each as a phrase for the verdict.
    """

    faults: list[WitnessFinding]
    exceptions: list[str]


def compare_settings(
    witness: Witness, plan: Plan, written: Model, first_new_id: int
) -> SettingsComparison:
    """Compares the release's config and generation config with those that the witness recorded.

    The result separates the unexplained differences from the allowed ones, such as those that the
    recipe asks for.

    Args:
        written: The release's model, as it was read back.
        first_new_id: The first token id that the recipe has added.
    """
    recipe = plan.inputs.settings
    model, chosen = without_recipe_changes(written, plan, witness)
    differing = _unexplained_differences(witness, plan, model)
    in_source = _unexplained_differences(witness, plan, plan.source.model) if differing else {}
    faults, without_file, sampling, exceptions = [], [], [], []
    for subject, (trained, released) in differing.items():
        file, *path = subject.split(".")
        key = path[-1]
        if key in _SPECIAL_TOKEN_KEYS and subject not in in_source:
            new = set(token_ids(released)) - set(token_ids(trained))
            if not new or min(new) < first_new_id:  # The verdict names the added tokens anyway.
                exceptions.append("the special tokens that the recipe or the chat template needs")
        elif (trained is None or key == ACTIVATION_SECTION) and subject not in in_source:
            continue  # weightship added or renewed the key, for older readers of the release.
        elif _is_set_by_recipe(plan, file, path):
            chosen += [] if key == "label2id" else [key if file == "config" else subject]
        elif key in _HEAD_KEYS and plan.release.adapters:
            without_file.append(key)
        elif file == "generation" and recipe.allow_other_base and _is_from_base(plan, file):
            exceptions.append("the base's generation config")
        elif file == "generation" and _is_from_base(plan, file) and key not in _TRAINED_KEYS:
            sampling.append(subject)
        else:
            faults.append(WitnessFinding(subject, describe_change(trained, released)))
    if chosen:
        exceptions.append(f"the recipe's {quoted(chosen)}")
    if sampling:
        exceptions.append(f"{quoted(sampling)}, for which it has the base's values")
    if without_file:
        exceptions.append(f"{quoted(without_file)}, for which an adapter has no file")
    return SettingsComparison(faults, list(dict.fromkeys(exceptions)))


def without_recipe_changes(model: Model, plan: Plan, witness: Witness) -> tuple[Model, list[str]]:
    """Undoes the recipe's `config` overrides that make `model` differ from the witness on purpose.

    An override is undone only if the value in the input's config.json matches the witness better.
    Overrides of the labels and `problem_type` always stay, since no output depends on them.

    Returns the model with those keys restored, and their names.
    """
    inputs = plan.inputs
    undone: list[str] = []
    original = next(filter(None, (found.json(CONFIG) for found in inputs.by_role().values())))
    for key, value in inputs.settings.config.items():
        if key in _HEAD_KEYS:
            continue  # No output depends on them, and the files may have another head's.
        keys: Json = {key: value}
        if key in ROPE_KEYS or (isinstance(value, dict) and value.keys() & set(ROPE_KEYS)):
            section, rope = text_config_key(model), dict.fromkeys(ROPE_KEYS)
            keys |= rope | ({section: (keys.get(section) or {}) | rope} if section else {})
        restored = model.patched(CONFIG, functools.partial(_restore_keys, keys, original))
        before, after = (_config_differences(witness, each) for each in (model, restored))
        if after.keys() < before.keys():
            model, undone = restored, [*undone, key]
    return model, undone


def quoted(keys: list[str]) -> str:
    """Returns the keys in backticks, separated by commas, with each only once."""
    return ", ".join(f"`{key}`" for key in dict.fromkeys(keys))


def _unexplained_differences(witness: Witness, plan: Plan, model: Model) -> Differences:
    """Returns the settings in which `model` differs from the witness, as {key: (trained, current)}.

    Each key starts with `config.` or `generation.`. Routine differences are left out, such as the
    special token ids that a Trainer sets in memory.
    """
    found = {f"config.{key}": pair for key, pair in _config_differences(witness, model).items()}
    released = (
        generation_settings(model) if architecture_of(model).skeleton.can_generate() else None
    )
    if released is not None and witness.generation is not None:
        found |= _generation_differences(witness.generation, released)
    if not found:
        return {}
    eos = eos_of_tokenizer(plan.source.model)
    # A model stops at the ids of both files, and a release at its tokenizer's EOS too.
    trained_stops = {
        *token_ids(witnessed_text_config(model, witness).get(EOS_ID)),
        *token_ids((witness.generation or {}).get(EOS_ID)),
        *eos,
    }
    stops = token_ids((released or {}).get(EOS_ID))
    in_config = token_ids(getattr(text_config(model), EOS_ID, None))

    def is_routine(subject: str, before: object, after: object) -> bool:
        """Tells whether a setting's change from training's value, `before`, is to be expected.

        That applies only to special token ids and `label2id`, which a Trainer sets in memory.
        `subject` is a dotted key, such as "config.pad_token_id".
        """
        file, key = subject.partition(".")[0], subject.rpartition(".")[2]
        is_from_base = _is_from_base(plan, file)
        if key == EOS_ID and file == "generation":
            return set(token_ids(before)) <= set(stops) <= trained_stops
        if key == EOS_ID and is_from_base:  # A Trainer puts its tokenizer's EOS in place of these.
            return released is None or set(token_ids(before)) <= {*stops, *in_config}
        if key == EOS_ID:
            return set(token_ids(before)) <= {*stops, *in_config} and {*in_config} <= trained_stops
        if key == "forced_eos_token_id":
            return before is not None and after in eos
        if key == PAD_ID and is_decoder_classifier(model):
            return before is None
        # A Trainer sets the ids to its tokenizer's, and `label2id` is made from `id2label`.
        return is_from_base and key in ("bos_token_id", PAD_ID, "label2id")

    return {subject: pair for subject, pair in found.items() if not is_routine(subject, *pair)}


def _generation_differences(trained: Json, released: Json) -> Iterator[tuple[str, tuple]]:
    """Yields each differing generation setting as `("generation.KEY", (trained, released))`.

    Only settings that affect the generated text are compared.
    """
    before, after = (settings_affecting_text(copy.deepcopy(each)) for each in (trained, released))
    scrub(before)
    scrub(after)
    for key in sorted({*before, *after}):
        if before.get(key) != after.get(key):
            yield f"generation.{key}", (before.get(key), after.get(key))


def _is_set_by_recipe(plan: Plan, file: str, path: list[str]) -> bool:
    """Tells whether the recipe sets the key at `path`, and that key may differ from training's.

    Only labels, `problem_type`, special token ids and generation settings may. Any `generation`
    section counts as setting `do_sample` and `forced_decoder_ids`. `file` is "config" or
    "generation", and `path` is like `["text_config", "pad_token_id"]`.
    """
    recipe, key = plan.inputs.settings, path[-1]
    if file == "generation" and recipe.generation and key in (*recipe.generation, *_IMPLIED_KEYS):
        return True
    section = recipe.config.get(path[0]) if len(path) > 1 else None
    given = {*recipe.config, *(section if isinstance(section, dict) else ())}
    return key in (*_HEAD_KEYS, *_SPECIAL_TOKEN_KEYS) and bool(
        {key, key.replace("label2id", "id2label")} & given
    )


def _is_from_base(plan: Plan, file: str) -> bool:
    """Tells whether training saved no config of the kind `file`, so that the base's is used.

    `file` is "config" for config.json, or "generation" for generation_config.json.
    """
    return not is_saved_by_training(plan.inputs, CONFIG if file == "config" else GENERATION_CONFIG)


def _restore_keys(keys: Json, original: Json, config: Json) -> None:
    """Resets the `keys` of `config` to their values in `original`, in place.

    A key that `original` lacks is removed. In a section such as `text_config`, only the keys that
    `keys` names there are reset.
    """
    for key, value in keys.items():
        if key.endswith("_config") and isinstance(value, dict) and key in config:
            _restore_keys(value, original.get(key) or {}, config[key])
        elif key in original:
            config[key] = original[key]
        else:
            config.pop(key, None)


def _config_differences(witness: Witness, model: Model) -> Differences:
    """Returns where `model`'s config differs from the witness's, as {key: (trained, current)}.

    A key that only one of them has can count only if training ran this version of transformers, and
    the model's code reads that key. Keys that do not affect serving, such as dropout, are ignored.
    """
    config, trained = load_config(model), copy.deepcopy(witness.config)
    released = _as_json(config)
    scrub(trained)
    scrub(released)
    try:
        respelt = _as_json(type(config).from_dict(_config_to_respell(trained, released)))
    except Exception:  # They do not fit together, so they differ as they are written.
        respelt = {}
    is_same_version = witness.libraries.get("transformers") == transformers.__version__
    code = _source_code_of(architecture_of(model).skeleton.__module__) if is_same_version else ""
    return dict(_differing_keys(trained, respelt, released, code))


def _differing_keys(
    trained: Json, respelt: Json, released: Json, code: str
) -> Iterator[tuple[str, tuple[Any, Any]]]:
    """Yields `(dotted key, (trained value, released value))` where two model configs differ.

    Keys that do not affect serving, such as dropout, are ignored.

    Args:
        respelt: `trained` as the installed transformers would write it. A value that holds no
            number may match in either form.
        code: The model's source code. A key that only one config has counts only if this reads it.
    """
    if _ROPE_PARAMETERS in respelt:
        trained = trained | {_ROPE_PARAMETERS: respelt[_ROPE_PARAMETERS]}
    # In a config made of sections, the code reads its keys from those.
    read = () if any(map(_is_section, released.values())) else _keys_read_by(code)
    for key in sorted({*trained, *released}):
        before, after = trained.get(key), released.get(key)
        # Tools leave keys of their own in a config, and versions of transformers add and drop some.
        is_known = (key in trained and key in released) or (key in read and bool(before or after))
        if not is_known or _MAY_DIFFER.fullmatch(key):
            continue
        if _is_section(before) and _is_section(after):
            inner = _differing_keys(trained[key], respelt.get(key) or {}, released[key], code)
            yield from ((f"{key}.{name}", values) for name, values in inner)
            continue
        spellings = [before]
        if key in trained and key in respelt and _is_free_of_counts(before, after):
            spellings.append(respelt[key])
        if _canonical(key, after) not in [_canonical(key, each) for each in spellings]:
            yield key, (before, after)


def _config_to_respell(trained: Json, released: Json) -> Json:
    """Returns the config `released` with the RoPE settings and non-numeric values of `trained`.

    `trained` is the witness's config; apart from RoPE, only keys that both have are taken from it.
    Loading the result in transformers converts those values to the installed version's form. Other
    numbers are never taken from a witness, since a config class builds lists as long as a count
    such as `num_hidden_layers`.
    """
    mixed = {key: value for key, value in released.items() if not _ROPE.search(key)}
    for key, value in trained.items():
        if _is_section(value) and _is_section(released.get(key)):
            mixed[key] = _config_to_respell(value, released[key])
        elif _ROPE.search(key) or (key in released and _is_free_of_counts(value, released[key])):
            mixed[key] = value
    return copy.deepcopy(mixed)


def _is_free_of_counts(trained: Any, released: Any) -> bool:
    """Tells whether `trained` is None, or neither it nor `released` holds a number.

    They are a config key's values in the witness and in the release. Only then is the witness's
    value safe to give to transformers, since a config class may build a list as long as a number.
    """
    return trained is None or not _has_a_number([trained, released])


def _as_json(config: Any) -> Json:
    """Returns a transformers config as plain JSON values, with its defaults included."""
    return json.loads(config.to_json_string(use_diff=False))


def _is_section(value: Any) -> bool:
    """Tells whether a config's value is a dict with a `model_type`, as a submodel's config is."""
    return isinstance(value, dict) and "model_type" in value


def _has_a_number(value: Any) -> bool:
    """Tells whether a JSON value is a number or holds one, at any depth. Booleans do not count."""
    if isinstance(value, dict | list):
        return any(map(_has_a_number, value.values() if isinstance(value, dict) else value))
    return type(value) in (int, float)


def _canonical(key: str, value: Any) -> Any:
    """Normalises a config value, so that two ways of writing the same setting compare equal.

    It drops `type` beside `rope_type`, writes NaN and infinity as transformers 5 does, and gives an
    unset `problem_type` its default.
    """
    if isinstance(value, dict):  # `type` is the older name of `rope_type`, and may stand beside it.
        skipped = "type" if "rope_type" in value else None
        return {name: _canonical(name, each) for name, each in value.items() if name != skipped}
    if isinstance(value, list):
        return [_canonical(key, each) for each in value]
    if isinstance(value, float) and not math.isfinite(value):
        return {"__float__": json.dumps(value)}  # As transformers 5 writes it.
    return DEFAULT_PROBLEM_TYPE if (key, value) == ("problem_type", None) else value


@functools.lru_cache(maxsize=2)
def _source_code_of(module_name: str) -> str:
    """Returns the source of a model's module, with transformers' code for masks and caches."""
    modules = (sys.modules.get(module_name), transformers.masking_utils, transformers.cache_utils)
    return "".join(inspect.getsource(module) for module in modules if module)


@functools.lru_cache(maxsize=2)
def _keys_read_by(code: str) -> frozenset[str]:
    """Returns the keys that source code reads as `config.key` or `getattr(config, "key")`."""
    return frozenset(re.findall(r'config(?:\.|, ")(\w+)', code))
