"""Checks an adapter's config, infers one where training left none, and hands it to PEFT.

A field that is set and not understood stops a merge, since it may change what the adapter computes.
"""

import copy
import dataclasses
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from weightship.errors import InputError, listed
from weightship.model.libraries import explained
from weightship.model.lora.adapter import EMBEDDING_A, FACTORS, LORA_A, Adapter
from weightship.model.lora.methods import check_method
from weightship.recipe.settings import Lora
from weightship.tensors.lazy import Tensor

_UNDERSTOOD_FIELDS = frozenset(
    # These shape the merge.
    "r lora_alpha use_rslora rank_pattern alpha_pattern fan_in_fan_out lora_bias bias use_dora "
    "modules_to_save trainable_token_indices target_parameters ensure_weight_tying "
    "init_lora_weights "
    # These choose targets, describe the adapter, or matter in training only.
    "target_modules exclude_modules layers_to_transform layers_pattern peft_type peft_version "
    "task_type auto_mapping base_model_name_or_path revision inference_mode lora_dropout "
    "runtime_config eva_config corda_config astra_config loftq_config lora_ga_config "
    "velora_config monteclora_config merge_weights megatron_core qalora_group_size".split()
)
CONVERT_OR_USE_RESIDUAL = (
    "Convert it (PEFT's save_pretrained with path_initial_model_for_weight_conversion), "
    "or set base to the residual model and lora.base_is_residual: true."
)
_KEEP_ADAPTER = "Release the adapter itself with lora.merge: false."
_USE_PEFT = "Merge it with PEFT's merge_and_unload, and release that folder."
# The fields that switch on a variant that is not merged here, each with a description and a hint.
_UNMERGEABLE_FIELDS = {
    "alora_invocation_tokens": ("aLoRA, which acts only after its trigger tokens", _KEEP_ADAPTER),
    "arrow_config": ("Arrow, which routes between adapters at run time", _KEEP_ADAPTER),
    "use_qalora": ("QALoRA, which pools its inputs", _KEEP_ADAPTER),
    "kasa_config": ("KaSA, which truncates the base's spectrum", _USE_PEFT),
    "layer_replication": ("layer replication, which changes the list of layers", _USE_PEFT),
    "megatron_config": ("Megatron's parallel layers", _USE_PEFT),
}
_INITS_THAT_KEEP_THE_BASE = ("true", "false", "gaussian", "orthogonal", "mica", "nora", "eva")
_INITS_THAT_REWRITE_THE_BASE = {
    "pissa": "PiSSA",
    "olora": "OLoRA",
    "loftq": "LoftQ",
    "corda": "CorDA",
    "astra": "Astra",
    "lora_ga": "LoRA-GA",
}
# Each NAME_config only says how to initialise or where to run an adapter, not what it computes.
_NOT_PASSED_TO_PEFT = ("eva", "corda", "astra", "loftq", "lora_ga", "runtime")
_FIRST_PEFT_TO_KEEP_ORDER = (0, 22)


def check_adapter_config(config: Mapping[str, Any], label: str) -> None:
    """Raises InputError unless the config describes an adapter that weights can stand for.

    A LoRA needs valid ranks and alphas. `modules_to_save` and `target_parameters`, if set, must be
    lists of names.
    """
    for field in ("modules_to_save", "target_parameters"):
        names = config.get(field) or []
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise InputError(f"{label}: {field} should be a list of names.")
    if config.get("peft_type", "LORA") != "LORA":
        check_method(config["peft_type"], label)
        return
    for field, pattern_field in (("r", "rank_pattern"), ("lora_alpha", "alpha_pattern")):
        patterns = config.get(pattern_field) or {}
        if not isinstance(patterns, dict):
            raise InputError(f"{label}: {pattern_field} should map patterns to numbers.")
        for value in (config.get(field), *patterns.values()):
            is_number = isinstance(value, int | float) and abs(value) < 2**32
            if not is_number or (field == "r" and (type(value) is not int or value < 1)):
                raise InputError(f"{label}: {field} or {pattern_field} holds {value!r}.")
        for pattern in patterns:
            try:
                re.compile(f"({pattern})")
            except re.error as error:
                raise InputError(f"{label}: {pattern_field} {pattern!r}: {error}.") from error


def check_mergeable(adapter: Adapter, *, base_is_residual: bool) -> None:
    """Raises InputError unless the adapter's config is one that can be merged correctly.

    It refuses variants that are not merged here, unknown settings, and initialisations such as
    PiSSA that rewrote the base before training.

    Args:
        base_is_residual: Whether the recipe says that its base is the one that such an
            initialisation rewrote. The initialisation is then accepted.
    """
    label = adapter.label
    if fields := unmerged_variants(adapter):
        variant, hint = _UNMERGEABLE_FIELDS[fields[0]]
        raise InputError(f"{label} uses {variant} ({fields[0]}), and is not merged.\n{hint}")
    unknown = [f"{field}: {adapter.config[field]!r}" for field in unknown_settings(adapter)]
    if unknown:
        raise InputError(
            f"{label} has settings that weightship does not know, and that may change the "
            f"merge:{listed(unknown)}\nIf they do not, remove them from adapter_config.json."
        )
    init, method = _init_of(adapter), base_rewriting_init(adapter)
    if method is None and init not in _INITS_THAT_KEEP_THE_BASE:
        raise InputError(f"{label} has an init_lora_weights that weightship does not know: {init}.")
    if method and not base_is_residual:
        raise InputError(
            f"{label} was initialised with {method}, which rewrote the base before training.\n"
            + CONVERT_OR_USE_RESIDUAL
        )


def unmerged_variants(adapter: Adapter) -> list[str]:
    """Returns the config's fields that switch on a variant of LoRA that is not merged here."""
    return [field for field in _UNMERGEABLE_FIELDS if adapter.config.get(field)]


def unknown_settings(adapter: Adapter) -> list[str]:
    """Returns the config's fields that are set, and of which nothing here knows the effect."""
    known = (
        {*_UNDERSTOOD_FIELDS, *_UNMERGEABLE_FIELDS} if adapter.is_lora else _fields_in_peft(adapter)
    )
    return [field for field, value in adapter.config.items() if value and field not in known]


def base_rewriting_init(adapter: Adapter) -> str | None:
    """Returns the name of the adapter's initialisation, such as PiSSA, if that rewrote the base."""
    return _INITS_THAT_REWRITE_THE_BASE.get(_init_of(adapter).partition("_niter_")[0])


def without_idle_settings(adapter: Adapter, *, base_is_residual: bool) -> Adapter:
    """Resets the settings of a LoRA that have no effect once it is trained, and that vLLM refuses.

    Args:
        base_is_residual: Whether the base is the one that an initialisation such as PiSSA rewrote.
            PEFT would rewrite it a second time, if the config still named that.
    """
    config, init = dict(adapter.config), _init_of(adapter)
    is_named = isinstance(config.get("init_lora_weights"), str)
    if is_named and (base_is_residual or init in _INITS_THAT_KEEP_THE_BASE):
        config["init_lora_weights"] = True
    if not adapter.saved():  # The model has no such biases or modules.
        plain = {"bias": "none", "modules_to_save": None}
        config |= {field: value for field, value in plain.items() if config.get(field)}
    return replace(adapter, config=config)


def infer_adapter_config(
    label: str, tensors: Mapping[str, Tensor], copies: list[str] | None, given: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns a config for LoRA tensors that have no PEFT config, from their names and shapes.

    Args:
        copies: The `modules_to_save`, or None if they are unknown.
        given: The config keys that are known already, such as `lora_alpha`. Each overrides what is
            inferred, unless its value is None or empty.

    Raises:
        InputError: There are trainable tokens or whole weights that only a config can explain.
    """
    unconfigured = Adapter(label, {}, tensors)
    whole = [
        key for key in unconfigured.saved() if key.endswith(".weight") and ".base_layer." not in key
    ]
    unclear = [key for key in tensors if ".trainable_tokens_" in key] + (
        whole if copies is None else []
    )
    if unclear and not given.get("trainable_token_indices"):
        raise InputError(
            f"Only an adapter config can say what these tensors of {label} mean:{listed(unclear)}\n"
            "Put the adapter_config.json of that training beside it."
        )
    ranks = {
        module: tensors[module + suffix].shape[0]
        for suffix in (LORA_A, EMBEDDING_A)
        for module in unconfigured.modules(suffix)
        if tensors[module + suffix].shape
    }
    usual = Counter(ranks.values()).most_common(1)[0][0] if ranks else 1
    found = {
        "peft_type": "LORA",
        "r": usual,
        "rank_pattern": {
            m: rank for m, rank in ranks.items() if rank != usual and "r" not in given
        },
        "target_modules": sorted(unconfigured.modules(*FACTORS)),
        "modules_to_save": copies or None,
        "use_dora": bool(unconfigured.modules(".lora_magnitude_vector")),
        "lora_bias": bool(unconfigured.modules(".lora_B.bias")),
    }
    return found | {key: value for key, value in given.items() if value not in (None, [], "")}


def scale_settings_from_recipe(lora: Lora, label: str) -> dict[str, Any]:
    """Returns `lora_alpha`, `alpha_pattern` and `use_rslora` from the recipe's `lora` section.

    They are for an adapter that has no config. `label` names it in the error.

    Raises:
        InputError: `lora.alpha` is not set. The tensors cannot tell it.
    """
    if lora.alpha is None:
        raise InputError(
            f"{label} holds LoRA tensors but no adapter config, and their scale cannot be told "
            "from them.\nSet lora.alpha to the lora_alpha used in training (and lora.use_rslora, "
            "lora.alpha_pattern if they were used)."
        )
    return {
        "lora_alpha": lora.alpha,
        "alpha_pattern": lora.alpha_pattern,
        "use_rslora": lora.use_rslora,
    }


def with_patterns_in_trained_order(adapter: Adapter, lora: Lora) -> Adapter:
    """Restores the order that a saved config's `alpha_pattern` and `rank_pattern` had in training.

    The first pattern that matches a module wins, but PEFT before 0.22 sorted the patterns on
    saving. If the recipe gives the same patterns and values, its order is taken.

    Raises:
        InputError: The order matters for some module, and is not known.
    """
    config = dict(adapter.config)
    for field, given in (
        ("alpha_pattern", lora.alpha_pattern),
        ("rank_pattern", lora.rank_pattern),
    ):
        saved = config.get(field) or {}
        if given == saved:
            config[field] = config.get(field) and {pattern: saved[pattern] for pattern in given}
        elif _is_order_in_doubt(adapter, field) and (
            lines := list(_ambiguous_modules(adapter, field))
        ):
            raise InputError(
                f"{adapter.label} was saved by a PEFT before 0.22, which sorts {field}. In "
                f"training the first match won, and these modules have several:{listed(lines)}\n"
                f"Set lora.{field} to the same patterns and values, in the order of training."
            )
    return replace(adapter, config={key: config[key] for key in adapter.config})


def peft_config(adapter: Adapter) -> Any:
    """Returns the adapter's config as PEFT's class for its method, set for inference.

    `init_lora_weights` is reset to its default, since one such as PiSSA would rewrite the base's
    weights when the config is applied.
    """
    from peft import PEFT_TYPE_TO_CONFIG_MAPPING

    known = _fields_in_peft(adapter) - {f"{name}_config" for name in _NOT_PASSED_TO_PEFT}
    given = {**copy.deepcopy(dict(adapter.config)), "init_lora_weights": True}
    settings = {key: value for key, value in given.items() if key in known}
    with explained(f"PEFT cannot read the settings of {adapter.label}"):
        return PEFT_TYPE_TO_CONFIG_MAPPING[adapter.peft_type](**settings | {"inference_mode": True})


def _init_of(adapter: Adapter) -> str:
    """Returns the config's `init_lora_weights` in lower case, such as "true" or "pissa"."""
    return str(adapter.config.get("init_lora_weights", True)).lower()


def _fields_in_peft(adapter: Adapter) -> frozenset[str]:
    """Returns the names of the settings that PEFT has for the adapter's method."""
    from peft import PEFT_TYPE_TO_CONFIG_MAPPING

    fields = dataclasses.fields(PEFT_TYPE_TO_CONFIG_MAPPING[adapter.peft_type])
    return frozenset(field.name for field in fields if field.init)


def _is_order_in_doubt(adapter: Adapter, field: str) -> bool:
    """Tells whether PEFT may have reordered `rank_pattern` or `alpha_pattern` on saving.

    That is so if the patterns in `field` are in sorted order, and the adapter's `peft_version` is
    missing or before 0.22.
    """
    version = re.match(r"(\d{1,9})\.(\d{1,9})", str(adapter.config.get("peft_version")))
    patterns = list(adapter.config.get(field) or ())
    is_old = not version or (int(version[1]), int(version[2])) < _FIRST_PEFT_TO_KEEP_ORDER
    return is_old and patterns == sorted(patterns)


def _ambiguous_modules(adapter: Adapter, field: str) -> Iterator[str]:
    """Yields a line for an error for each module that matches patterns with different values.

    Its rank or alpha then depends on the order of the patterns in `field`, which is "rank_pattern"
    or "alpha_pattern". A module is skipped if its factors' shapes confirm its rank.
    """
    for module in adapter.adapted():
        matches = adapter.matches(field, module)
        factor = adapter.tensors.get(module + LORA_A) or adapter.tensors.get(module + EMBEDDING_A)
        # The factors' shapes show which rank won.
        is_shown = (
            field == "rank_pattern" and factor and factor.shape[:1] == (adapter.rank(module),)
        )
        if len(set(map(repr, matches.values()))) > 1 and not is_shown:
            yield f"{module}: {', '.join(f'{key} = {value}' for key, value in matches.items())}"
