"""Lists the keys in which the config that the live model had differs from a model's."""

import copy
import functools
import inspect
import json
import math
import re
import sys
from collections.abc import Iterator
from typing import Any

import transformers

from weightship.checkpoints.witness import Witness
from weightship.model.architecture import architecture_of, load_config
from weightship.model.model import Json, Model
from weightship.model.private_settings import scrub
from weightship.model.witnessed_settings import USUAL_PROBLEM

# Every key counts but these.
_MAY_DIFFER = re.compile(
    # They describe the file, or how the model was loaded and what a call returns.
    r"_.*|architectures|auto_map|transformers_version|(torch_)?dtype|quantization_config"
    r"|use_cache|return_dict|output_(attentions|hidden_states|router_logits)|pretraining_tp"
    # Only training reads them.
    r"|(.*_)?(dropout|pdrop|layerdrop|drop_path|loss|jitter|initializer)(_.*)?"
    r"|gradient_checkpointing|apply_spec_augment|mask_(time|feature)_.*|ctc_zero_infinity"
    r"|finetuning_task"
    # The tensors show them, and a release may grow or untie those.
    r"|(decoder_)?vocab_size|tie_word_embeddings"
    # A backbone works it out from its number of layers, and a saved one may be stale.
    r"|stage_names"
    # `generate` reads them from the generation config, which is compared too.
    r"|forced_decoder_ids|"
    + "|".join(transformers.GenerationConfig._get_default_generation_params())
)
_ROPE = re.compile("rope|rotary")
_ROPE_PARAMETERS = "rope_parameters"

# Training's value and the model's, by dotted key.
Differences = dict[str, tuple[Any, Any]]


def config_differences(witness: Witness, model: Model) -> Differences:
    """Compares the keys that both have, and under one transformers all that the model reads."""
    config, trained = load_config(model), copy.deepcopy(witness.config)
    released = _as_json(config)
    scrub(trained)
    scrub(released)
    try:
        respelt = _as_json(type(config).from_dict(_with_words_of(trained, released)))
    except Exception:  # They do not fit together, so they differ as they are written.
        respelt = {}
    is_same_version = witness.libraries.get("transformers") == transformers.__version__
    code = _code_of(architecture_of(model).skeleton.__module__) if is_same_version else ""
    return dict(_differences(trained, respelt, released, code))


def _differences(
    trained: Json, respelt: Json, released: Json, code: str
) -> Iterator[tuple[str, tuple[Any, Any]]]:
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
            inner = _differences(trained[key], respelt.get(key) or {}, released[key], code)
            yield from ((f"{key}.{name}", values) for name, values in inner)
            continue
        spellings = [before]
        if key in trained and key in respelt and _is_wording(before, after):
            spellings.append(respelt[key])
        if _canonical(key, after) not in [_canonical(key, each) for each in spellings]:
            yield key, (before, after)


def _with_words_of(trained: Json, released: Json) -> Json:
    """Makes a config from which transformers gives today's spelling of training's names and RoPE.

    It has the release's counts: a config class builds lists as long as those, so it must never be
    given a witness's.
    """
    mixed = {key: value for key, value in released.items() if not _ROPE.search(key)}
    for key, value in trained.items():
        if _is_section(value) and _is_section(released.get(key)):
            mixed[key] = _with_words_of(value, released[key])
        elif _ROPE.search(key) or (key in released and _is_wording(value, released[key])):
            mixed[key] = value
    return copy.deepcopy(mixed)


def _is_wording(trained: Any, released: Any) -> bool:
    """Says whether a setting holds no count. None may be one that the class works out."""
    return trained is None or not _has_a_number([trained, released])


def _as_json(config: Any) -> Json:
    return json.loads(config.to_json_string(use_diff=False))


def _is_section(value: Any) -> bool:
    return isinstance(value, dict) and "model_type" in value


def _has_a_number(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_a_number, value.values() if isinstance(value, dict) else value))
    return type(value) in (int, float)


def _canonical(key: str, value: Any) -> Any:
    """Gives one spelling to values that mean the same."""
    if isinstance(value, dict):  # `type` is the older name of `rope_type`, and may stand beside it.
        skipped = "type" if "rope_type" in value else None
        return {name: _canonical(name, each) for name, each in value.items() if name != skipped}
    if isinstance(value, list):
        return [_canonical(key, each) for each in value]
    if isinstance(value, float) and not math.isfinite(value):
        return {"__float__": json.dumps(value)}  # As transformers 5 writes it.
    return USUAL_PROBLEM if (key, value) == ("problem_type", None) else value


@functools.lru_cache(maxsize=2)
def _code_of(module_name: str) -> str:
    modules = (sys.modules.get(module_name), transformers.masking_utils, transformers.cache_utils)
    return "".join(inspect.getsource(module) for module in modules if module)


@functools.lru_cache(maxsize=2)
def _keys_read_by(code: str) -> frozenset[str]:
    return frozenset(re.findall(r'config(?:\.|, ")(\w+)', code))
