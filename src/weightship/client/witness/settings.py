"""The settings of a model and of its processor, which a witness holds whole."""

import json
from typing import Any

_PARTS = ("video_processor", "image_processor", "feature_extractor")


def config_text(config: Any) -> str:
    settings = json.loads(config.to_json_string(use_diff=False))
    return json.dumps({key: settings[key] for key in settings if not key.startswith("_")})


def generation_settings(model: Any) -> dict[str, Any] | None:
    """Returns what generation_config.json would hold, or None for a model that has none."""
    config = getattr(model, "generation_config", None) if model.can_generate() else None
    return None if config is None else json.loads(config.to_json_string())


def processor_settings(processor: Any) -> dict[str, Any] | None:
    """Returns the settings for images, video and sound by part, or None for a mere tokenizer."""
    if not hasattr(processor, "to_json_string"):
        return None
    settings = json.loads(processor.to_json_string())
    for part in _PARTS:
        if f"{part}_type" in settings and not hasattr(processor, "tokenizer"):
            return {part: settings}  # A part that is used alone.
        if inner := vars(processor).get(part):  # transformers 4 may leave it to a file of its own.
            settings[part] = json.loads(inner.to_json_string())
    return settings


def chat_templates(templates: Any) -> dict[str, str]:
    """Returns a `chat_template` attribute's texts by name, with line ends as after a load."""
    named = templates if isinstance(templates, dict) else {"default": templates}
    return {
        name: text.replace("\r\n", "\n").replace("\r", "\n")
        for name, text in named.items()
        if isinstance(text, str)
    }
