"""transformers 5's `rope_parameters`, under the keys that came before it."""

from typing import Any

from weightship.model.model import Json

_THETA, _PARTIAL = "rope_theta", "partial_rotary_factor"
_NEOX_KEYS = {_THETA: "rotary_emb_base", _PARTIAL: "rotary_pct"}
# The key for the base of the full-attention layers, and that for the sliding ones.
_BASES_BY_LAYER_TYPE = {
    "gemma3_text": (_THETA, "rope_local_base_freq"),
    "gemma3n_text": (_THETA, "rope_local_base_freq"),
    "modernbert": ("global_rope_theta", "local_rope_theta"),
    "modernbert-decoder": ("global_rope_theta", "local_rope_theta"),
    "olmo3": (_THETA, _THETA),
}
# transformers 4 counts the keys of their `rope_scaling`, and takes none of these.
_SURPLUS = dict.fromkeys(
    "chameleon fuyu hunyuan_v1_dense hunyuan_v1_moe olmo olmo2".split(), ("rope_type",)
) | dict.fromkeys(("phi3", "phi4_multimodal"), ("rope_type", "original_max_position_embeddings"))


def older_rope_keys(config: Any) -> Json:
    """For one config or sub-config, as transformers 5 has resolved it."""
    rope = config.rope_parameters
    if config.model_type in _BASES_BY_LAYER_TYPE:
        full, sliding = _BASES_BY_LAYER_TYPE[config.model_type]
        bases = {sliding: rope["sliding_attention"][_THETA], full: rope["full_attention"][_THETA]}
        return bases | _scaling(config, rope["full_attention"])
    if _THETA not in rope:
        return {}  # Set for each layer type, in a family that came with transformers 5.
    names = _NEOX_KEYS if config.model_type.startswith("gpt_neox") else {}
    plain = {names.get(key, key): rope[key] for key in (_THETA, _PARTIAL) if key in rope}
    return plain | _scaling(config, rope)


def has_older_form(config: Any) -> bool:
    """False where the two layer types differ in a way that the older keys cannot say."""
    if config.model_type not in _BASES_BY_LAYER_TYPE:
        return True
    full, sliding = (config.rope_parameters[f"{kind}_attention"] for kind in ("full", "sliding"))
    full_key, sliding_key = _BASES_BY_LAYER_TYPE[config.model_type]
    if full_key == sliding_key and full[_THETA] != sliding[_THETA]:
        return False
    # ModernBERT's `rope_scaling` is for both types; that of the others for full attention alone.
    scales_both = config.model_type.startswith("modernbert")
    return _scaling(config, sliding) == (_scaling(config, full) if scales_both else {})


def _scaling(config: Any, rope: Json) -> Json:
    scaling = {key: value for key, value in rope.items() if key not in (_THETA, _PARTIAL)}
    kind = scaling.get("rope_type", "default")
    if kind in ("default", config.default_rope_type) and scaling.keys() <= {"rope_type", "type"}:
        return {}
    # Some readers look for `rope_type`, and older ones for `type`. Qwen2-VL's own is `mrope`.
    scaling["type"] = scaling.get("type", kind) if kind == "default" else kind
    surplus = _SURPLUS.get(config.model_type, ())
    return {"rope_scaling": {key: value for key, value in scaling.items() if key not in surplus}}
