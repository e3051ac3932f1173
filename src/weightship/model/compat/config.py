"""Writes the keys that older readers look for into config.json, beside transformers 5's.

Such a reader takes its own default for a key that it does not find, and says nothing.
"""

from collections.abc import Iterator
from typing import Any

from weightship.changes import Change, action, remark
from weightship.checkpoints.files.known_names import CONFIG
from weightship.model.architecture import architecture_of, load_config
from weightship.model.compat.rope import has_older_form, older_rope_keys
from weightship.model.model import Json, Model, sections

_ROPE = "rope_parameters"
_RENAMED = {
    "qwen3_moe": {"num_local_experts": "num_experts"},
    "qwen3_vl_moe_text": {"num_local_experts": "num_experts"},
    "vipllava": {"vision_feature_layer": "vision_feature_layers"},
}
# transformers 5 reads these names too.
_LAYER_TYPES = {"granitemoehybrid": {"linear_attention": "mamba", "full_attention": "attention"}}


def with_older_keys(model: Model) -> tuple[Model, list[Change]]:
    resolved, before = architecture_of(model).config, model.json()
    written: dict[str, None] = {}

    def add_keys(config: Json) -> None:
        for section, values in _sections(config, resolved):
            keys = _older_keys(section, values)
            keys = {key: value for key, value in keys.items() if section.get(key) != value}
            section |= keys
            written.update(dict.fromkeys(keys))

    patched, changes = model.patched(CONFIG, add_keys), []
    is_said = all(has_older_form(values) for values in _with_rope(before, resolved))
    # transformers 5 prefers `rope_scaling` to its own key, and each family reads it in its own way.
    if "rope_scaling" in written and _ropes(before, load_config(patched)) != _ropes(
        before, resolved
    ):
        patched, is_said = model, False
    elif written:
        changes.append(
            action("Wrote", "write", f"{', '.join(written)} into config.json, for older readers.")
        )
    if not is_said:
        changes.append(
            remark(
                "Only transformers 5, and runtimes built on it, can serve this model: the older "
                "config keys cannot express its rope_parameters, so other readers give wrong "
                "answers."
            )
        )
    return patched, changes


def _older_keys(section: Json, values: Any) -> Json:
    keys: Json = {}
    if section.get(_ROPE) and (holder := _rope_holder(values)):
        keys |= older_rope_keys(holder)
        if section.get("rope_scaling") not in (None, keys.get("rope_scaling")):
            keys[_ROPE] = holder.rope_parameters  # It was overruled, and some runtimes read it.
    # transformers 4.57 knows `dtype`, so that alone is no reason to rewrite a file.
    if section.get("dtype") and (section.get("torch_dtype") or _is_newer(section)):
        keys["torch_dtype"] = section["dtype"]
    for new, old in _RENAMED.get(values.model_type, {}).items():
        if new in section:
            keys[old] = getattr(values, new)
    if section.get("layer_types"):
        if names := _LAYER_TYPES.get(values.model_type):
            keys["layer_types"] = [names.get(kind, kind) for kind in values.layer_types]
        if values.model_type == "modernbert":
            kinds = [*values.layer_types[1:], "full_attention"]
            keys["global_attn_every_n_layers"] = kinds.index("full_attention") + 1
    return keys


def _is_newer(section: Json) -> bool:
    return any(each.get(_ROPE) for each in sections(section))


def _sections(section: Json, values: Any) -> Iterator[tuple[Json, Any]]:
    """Each part of the file, with what transformers makes of it."""
    yield section, values
    for key in values.sub_configs:
        inner = getattr(values, key, None)
        if isinstance(section.get(key), dict) and hasattr(inner, "sub_configs"):
            yield from _sections(section[key], inner)


def _rope_holder(values: Any) -> Any:
    """Older multimodal configs hold the language model's keys at the top."""
    candidates = (values, getattr(values, "text_config", None))
    return next((each for each in candidates if getattr(each, _ROPE, None)), None)


def _with_rope(config: Json, resolved: Any) -> Iterator[Any]:
    for section, values in _sections(config, resolved):
        if section.get(_ROPE) and (holder := _rope_holder(values)):
            yield holder


def _ropes(config: Json, resolved: Any) -> list[object]:
    def untyped(rope: object) -> object:
        if isinstance(rope, dict):
            return {key: untyped(value) for key, value in rope.items() if key != "type"}
        return rope

    return [untyped(values.rope_parameters) for values in _with_rope(config, resolved)]
