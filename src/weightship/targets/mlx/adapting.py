"""Restates a saved model's config and tensors where mlx-lm would misread them.

mlx-lm knows each family as it was published, and a fine-tune may differ: in its vocabulary, in its
depth, or in having plain experts where the original's were packed. The comparison of its outputs
with transformers' proves what is restated here.
"""

import re
from collections.abc import Mapping
from typing import Any

# mlx-lm reads these at the top alone, and takes the published model's if they are missing there.
LIFTED_KEYS = ("eos_token_id", "vocab_size")

_LAYER = re.compile(r"model\.layers\.(\d+)\.")
_INTERLEAVED = re.compile(r"(.+\.experts)\.(gate_up|down)_proj(_bias)?")


def config_for_mlx(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a parsed config.json with the language model's vocabulary and stops at the top."""
    text = config.get("text_config") or {}
    lifted = {k: text[k] for k in LIFTED_KEYS if config.get(k) is None and text.get(k) is not None}
    return {**config, **lifted}


def weights_for_mlx(arrays: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a file's lazy MLX arrays without draft layers, and with gpt-oss's experts apart."""
    depth = config.get("num_hidden_layers")
    result: dict[str, Any] = {}
    for name, array in arrays.items():
        layer, experts = _LAYER.match(name), _INTERLEAVED.fullmatch(name)
        if layer and depth and int(layer[1]) >= depth:
            continue
        if experts and config.get("model_type") == "gpt_oss":
            result |= _apart(array, *experts.groups())
        else:
            result[name] = array
    return result


def _apart(array: Any, module: str, projection: str, bias: str | None) -> dict[str, Any]:
    """Cuts a stack of gpt-oss, whose last axis has gate and up in turn, into mlx-lm's layers."""
    parts = {projection: array}
    if projection == "gate_up":
        parts = {"gate": array[..., ::2], "up": array[..., 1::2]}
    if bias:
        return {f"{module}.{name}_proj.bias": part for name, part in parts.items()}
    return {f"{module}.{name}_proj.weight": part.swapaxes(1, 2) for name, part in parts.items()}
