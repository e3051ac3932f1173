"""Writes the keys that older readers look for into config.json, beside those of transformers 5.

Such a reader silently takes its own default for a key that it does not find. Most of the work is
for RoPE, which transformers 5 keeps under the one key `rope_parameters`.

Here a `section` is the JSON of a config or of a nested one, and `resolved` is the config object
that transformers 5 makes of it.
"""

from collections.abc import Iterator
from typing import Any

from weightship.changes import Change, action, remark
from weightship.checkpoints.files.known_names import CONFIG
from weightship.model.architecture import architecture_of, load_config
from weightship.model.model import Json, Model, config_sections

_ROPE = "rope_parameters"
_THETA, _PARTIAL = "rope_theta", "partial_rotary_factor"
# By model type, the older name of each key that transformers 5 renamed.
_RENAMED_KEYS = {
    "qwen3_moe": {"num_local_experts": "num_experts"},
    "qwen3_vl_moe_text": {"num_local_experts": "num_experts"},
    "vipllava": {"vision_feature_layer": "vision_feature_layers"},
}
# By model type, the older names of the values in `layer_types`. transformers 5 reads them too.
_OLDER_LAYER_TYPES = {
    "granitemoehybrid": {"linear_attention": "mamba", "full_attention": "attention"}
}
# Gemma 4's keys for its layers of full attention, which transformers now saves for each layer.
_GLOBAL_KEYS = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}
_NEOX_KEYS = {_THETA: "rotary_emb_base", _PARTIAL: "rotary_pct"}
# By model type, the older keys for the base frequency of full and of sliding attention.
_BASES_BY_LAYER_TYPE = {
    "gemma3_text": (_THETA, "rope_local_base_freq"),
    "gemma3n_text": (_THETA, "rope_local_base_freq"),
    "modernbert": ("global_rope_theta", "local_rope_theta"),
    "modernbert-decoder": ("global_rope_theta", "local_rope_theta"),
    "olmo3": (_THETA, _THETA),
}
# For these model types, transformers 4 counts the keys of `rope_scaling`, and accepts none of
# these.
_REJECTED_SCALING_KEYS = dict.fromkeys(
    "chameleon fuyu hunyuan_v1_dense hunyuan_v1_moe olmo olmo2".split(), ("rope_type",)
) | dict.fromkeys(("phi3", "phi4_multimodal"), ("rope_type", "original_max_position_embeddings"))


def with_older_keys(model: Model) -> tuple[Model, list[Change]]:
    """Adds to config.json the keys that transformers 4 and other runtimes read, like `rope_theta`.

    Nothing is added if transformers 5 would then read other RoPE parameters. In that case, and
    wherever the older keys cannot express the model's RoPE, a remark says that only transformers 5
    can serve the model.

    Returns:
        The model and the changes to report.
    """
    resolved, before = architecture_of(model).config, model.json()
    written: dict[str, None] = {}

    def add_keys(config: Json) -> None:
        """Adds transformers 4's keys to a parsed config.json, and notes them in `written`."""
        for section, section_config in _resolved_sections(config, resolved):
            keys = _older_keys(section, section_config)
            keys = {key: value for key, value in keys.items() if section.get(key) != value}
            section |= keys
            written.update(dict.fromkeys(keys))

    patched, changes = model.patched(CONFIG, add_keys), []
    is_expressible = all(_has_older_form(holder) for holder in _configs_with_rope(before, resolved))
    # transformers 5 prefers `rope_scaling` to its own key, and each family reads it in its own way.
    is_misread = "rope_scaling" in written and (
        _comparable_ropes(before, load_config(patched)) != _comparable_ropes(before, resolved)
    )
    if is_misread:
        patched, is_expressible = model, False
    elif written:
        changes.append(
            action("Wrote", "write", f"{', '.join(written)} into config.json, for older readers.")
        )
    if not is_expressible:
        changes.append(
            remark(
                "Only transformers 5, and runtimes built on it, can serve this model: the older "
                "config keys cannot express its rope_parameters, so other readers give wrong "
                "answers."
            )
        )
    return patched, changes


def _older_keys(section: Json, resolved: Any) -> Json:
    """Returns the keys and values that transformers 4 needs in one config, such as `rope_theta`.

    They cover RoPE, `torch_dtype`, keys that were renamed, and the layer types.

    Args:
        section: The JSON of config.json, or of a config nested in it.
        resolved: The config object that transformers 5 makes of `section`.
    """
    keys: Json = {}
    if section.get(_ROPE) and (holder := _rope_holder(resolved)):
        keys |= _older_rope_keys(holder)
        # A `rope_scaling` in the file overruled its `rope_parameters`, so update those too.
        if section.get("rope_scaling") not in (None, keys.get("rope_scaling")):
            keys[_ROPE] = holder.rope_parameters  # Some runtimes read this key.
    # transformers 4.57 knows `dtype`, so that alone is no reason to rewrite a file.
    if section.get("dtype") and (section.get("torch_dtype") or _has_rope_parameters(section)):
        keys["torch_dtype"] = section["dtype"]
    if resolved.model_type.startswith("gemma4"):
        for overrides in (section.get("per_layer_config") or {}).values():
            keys |= {old: overrides[new] for new, old in _GLOBAL_KEYS.items() if new in overrides}
    for new, old in _RENAMED_KEYS.get(resolved.model_type, {}).items():
        if new in section:
            keys[old] = getattr(resolved, new)
    if section.get("layer_types"):
        if names := _OLDER_LAYER_TYPES.get(resolved.model_type):
            keys["layer_types"] = [names.get(kind, kind) for kind in resolved.layer_types]
        if resolved.model_type == "modernbert":
            kinds = [*resolved.layer_types[1:], "full_attention"]
            keys["global_attn_every_n_layers"] = kinds.index("full_attention") + 1
    return keys


def _has_rope_parameters(section: Json) -> bool:
    """Tells whether a config's JSON, or a config nested in it, sets `rope_parameters`."""
    return any(each.get(_ROPE) for each in config_sections(section))


def _resolved_sections(section: Json, resolved: Any) -> Iterator[tuple[Json, Any]]:
    """Yields a pair of JSON and transformers config object for a config and each one nested in it.

    The first pair is the arguments: a config's JSON, and the object that transformers made of it. A
    later pair may be that of `text_config`.
    """
    yield section, resolved
    for key in resolved.sub_configs:
        inner = getattr(resolved, key, None)
        if isinstance(section.get(key), dict) and hasattr(inner, "sub_configs"):
            yield from _resolved_sections(section[key], inner)


def _rope_holder(resolved: Any) -> Any:
    """Returns the config object `resolved` or its `text_config`, whichever has `rope_parameters`.

    Returns None if neither has. Older multimodal configs hold the language model's keys at the top,
    and transformers moves them into `text_config` on loading.
    """
    candidates = (resolved, getattr(resolved, "text_config", None))
    return next((each for each in candidates if getattr(each, _ROPE, None)), None)


def _configs_with_rope(config: Json, resolved: Any) -> Iterator[Any]:
    """Yields the transformers config object for each part of config.json with `rope_parameters`.

    Args:
        config: The JSON of config.json. Its top level and its nested configs are searched.
        resolved: The config object that transformers makes of it.
    """
    for section, section_config in _resolved_sections(config, resolved):
        if section.get(_ROPE) and (holder := _rope_holder(section_config)):
            yield holder


def _comparable_ropes(config: Json, resolved: Any) -> list[object]:
    """Returns the `rope_parameters` in the config object `resolved`, in a form fit for comparing.

    There is one entry for each part of the JSON `config` that sets them. The key `type` is left
    out, since it only repeats `rope_type`.
    """

    def untyped(rope: object) -> object:
        """Returns RoPE parameters without the key `type`, at any depth."""
        if isinstance(rope, dict):
            return {key: untyped(value) for key, value in rope.items() if key != "type"}
        return rope

    return [untyped(holder.rope_parameters) for holder in _configs_with_rope(config, resolved)]


def _older_rope_keys(resolved: Any) -> Json:
    """Translates a config object's `rope_parameters` into transformers 4's keys, like `rope_theta`.

    Returns `{}` for a family that sets RoPE for each layer type and came with transformers 5, since
    it has no older keys.
    """
    rope = resolved.rope_parameters
    if resolved.model_type in _BASES_BY_LAYER_TYPE:
        full, sliding = _BASES_BY_LAYER_TYPE[resolved.model_type]
        bases = {sliding: rope["sliding_attention"][_THETA], full: rope["full_attention"][_THETA]}
        return bases | _older_scaling(resolved, rope["full_attention"])
    if _THETA not in rope:
        return {}  # Set for each layer type, in a family that came with transformers 5.
    names = _NEOX_KEYS if resolved.model_type.startswith("gpt_neox") else {}
    plain = {names.get(key, key): rope[key] for key in (_THETA, _PARTIAL) if key in rope}
    return plain | _older_scaling(resolved, rope)


def _has_older_form(resolved: Any) -> bool:
    """Tells whether no part of a config's RoPE is known to be lost in transformers 4's keys.

    The answer is False only for Gemma 3, ModernBERT and a few similar families, where full and
    sliding attention differ in a way that transformers 4 had no key for.
    """
    if resolved.model_type not in _BASES_BY_LAYER_TYPE:
        return True
    full, sliding = (resolved.rope_parameters[f"{kind}_attention"] for kind in ("full", "sliding"))
    full_key, sliding_key = _BASES_BY_LAYER_TYPE[resolved.model_type]
    if full_key == sliding_key and full[_THETA] != sliding[_THETA]:
        return False
    # ModernBERT's `rope_scaling` is for both types; that of the others for full attention alone.
    scales_both = resolved.model_type.startswith("modernbert")
    implied = _older_scaling(resolved, full) if scales_both else {}
    return _older_scaling(resolved, sliding) == implied


def _older_scaling(resolved: Any, rope: Json) -> Json:
    """Returns `{"rope_scaling": ...}` as transformers 4 reads it, or `{}` if `rope` is unscaled.

    Args:
        resolved: The config object, whose model type decides which keys are accepted.
        rope: RoPE parameters in transformers 5's form.
    """
    scaling = {key: value for key, value in rope.items() if key not in (_THETA, _PARTIAL)}
    kind = scaling.get("rope_type", "default")
    if kind in ("default", resolved.default_rope_type) and scaling.keys() <= {"rope_type", "type"}:
        return {}
    # Some readers look for `rope_type`, and older ones for `type`. Qwen2-VL's own is `mrope`.
    scaling["type"] = scaling.get("type", kind) if kind == "default" else kind
    rejected = _REJECTED_SCALING_KEYS.get(resolved.model_type, ())
    return {"rope_scaling": {key: value for key, value in scaling.items() if key not in rejected}}
