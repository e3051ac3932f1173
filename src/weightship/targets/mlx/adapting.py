"""Restates a saved model's config and tensors where mlx-lm would misread them.

mlx-lm knows each family as it was published, and a fine-tune may differ: in its vocabulary, in its
depth, or in having plain experts where the original's were packed. The comparison of its outputs
with transformers' proves what is restated here.
"""

import re
from collections.abc import Mapping
from typing import Any

# mlx-lm reads these at the top alone, and takes the published model's if they are missing there.
_LIFTED_KEYS = ("eos_token_id", "vocab_size")
_ROPE_KEYS = ("rope_scaling", "rope_parameters")
# mlx-lm has this text model only within the multimodal one.
_GEMMA_3N_TEXT = "gemma3n_text"
# It lacks transformers' defaults for these.
_GEMMA_3N_DEFAULTS = {"altup_coef_clip": 120.0, "altup_correct_scale": True}
# These are published with a tied head, so mlx-lm does not move a separate one to its place.
_WITH_HEAD_IN_TEXT_MODEL = ("gemma4", "gemma4_unified")

_LAYER = re.compile(r"model\.layers\.(\d+)\.")
_INTERLEAVED = re.compile(r"(.+\.experts)\.(gate_up|down)_proj(_bias)?")


def published_type(config: Mapping[str, Any]) -> str:
    """Returns the `model_type` under which mlx-lm would know the model of a parsed config.json."""
    own = str(config.get("model_type"))
    return "gemma3n" if own == _GEMMA_3N_TEXT else own


def restated_keys(config: Mapping[str, Any]) -> set[str]:
    """Returns the only keys of a parsed config.json that `config_for_mlx` may give other values."""
    nesting = ("model_type", "text_config") if config.get("model_type") == _GEMMA_3N_TEXT else ()
    return {*_LIFTED_KEYS, *nesting, *_long_ropes(config)}


def config_for_mlx(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a parsed config.json as mlx-lm must read it."""
    text = config.get("text_config") or {}
    lifted = {k: text[k] for k in _LIFTED_KEYS if config.get(k) is None and text.get(k) is not None}
    restated = {**config, **lifted}
    if "rope_theta" in config:  # GLM-4.5's class needs the key, which transformers 5 does not save.
        restated.setdefault("rope_scaling", None)
    # mlx-lm takes the long factors at every length, and `suitability.py` allows only short ones.
    for key, rope in _long_ropes(config).items():
        shorts = (name for name in rope if name.startswith("short_"))
        restated[key] = rope | {name.replace("short_", "long_"): rope[name] for name in shorts}
    if config.get("model_type") == _GEMMA_3N_TEXT:
        nested = _GEMMA_3N_DEFAULTS | restated
        restated |= {"model_type": published_type(config), "text_config": nested}
    return restated


def weights_for_mlx(arrays: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a saved file's lazy MLX arrays as mlx-lm must read them, given either config.json.

    Draft layers are left out, and gpt-oss's experts are cut apart. Gemma 3n's text model and Gemma
    4's head are nested.
    """
    depth, kind = config.get("num_hidden_layers"), config.get("model_type")
    result: dict[str, Any] = {}
    for name, array in arrays.items():
        layer, experts = _LAYER.match(name), _INTERLEAVED.fullmatch(name)
        if layer and depth and int(layer[1]) >= depth:
            continue
        if experts and kind == "gpt_oss":
            result |= _apart(array, *experts.groups())
        elif config.get("architectures") == ["Gemma3nForCausalLM"]:  # Both configs name it.
            result[name.replace("model.", "model.language_model.", 1)] = array
        elif name.startswith("lm_head.") and kind in _WITH_HEAD_IN_TEXT_MODEL:
            result[f"language_model.{name}"] = array
        else:
            result[name] = array
    return result


def _long_ropes(config: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Returns those of a config's settings of RoPE that have LongRoPE's factors, by their keys."""
    return {key: config[key] for key in _ROPE_KEYS if "long_factor" in (config.get(key) or ())}


def _apart(array: Any, module: str, projection: str, bias: str | None) -> dict[str, Any]:
    """Cuts a stack of gpt-oss, whose last axis has gate and up in turn, into mlx-lm's layers."""
    parts = {projection: array}
    if projection == "gate_up":
        parts = {"gate": array[..., ::2], "up": array[..., 1::2]}
    if bias:
        return {f"{module}.{name}_proj.bias": part for name, part in parts.items()}
    return {f"{module}.{name}_proj.weight": part.swapaxes(1, 2) for name, part in parts.items()}
