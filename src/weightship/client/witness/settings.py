"""The parts of a witness that are no tensors: the model's settings, and what its tokenizer does.

The settings of the model and its processor are held whole. The tokenizer is known by a digest of
its vocabulary, and by what it makes of the probe texts and of a short chat.
"""

import contextlib
import hashlib
import json
from collections.abc import Sequence
from typing import Any

_PARTS = ("video_processor", "image_processor", "feature_extractor")

_CHAT = (
    {"role": "user", "content": "Name a colour."},
    {"role": "assistant", "content": "Green."},
    {"role": "user", "content": "Another?"},
)
# Some templates write today's date, which must not depend on when they are rendered.
WITHOUT_DATE = "{% macro strftime_now(pattern) %}{{ pattern }}{% endmacro %}"


def config_text(config: Any) -> str:
    """Returns a model's config as JSON, with its defaults and without keys that start with `_`."""
    settings = json.loads(config.to_json_string(use_diff=False))
    return json.dumps({key: settings[key] for key in settings if not key.startswith("_")})


def generation_settings(model: Any) -> dict[str, Any] | None:
    """Returns what generation_config.json would hold, or None for a model that has none."""
    config = getattr(model, "generation_config", None) if model.can_generate() else None
    return None if config is None else json.loads(config.to_json_string())


def processor_settings(processor: Any) -> dict[str, Any] | None:
    """Returns a processor's settings as a dict, or None if `processor` is a tokenizer or None.

    The settings of its parts lie under `image_processor`, `video_processor` and
    `feature_extractor`.
    """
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
    """Turns a tokenizer's or processor's `chat_template` attribute into a dict of texts by name.

    A single template is named "default". Line ends become LF, as they do when a saved template is
    loaded.
    """
    named = templates if isinstance(templates, dict) else {"default": templates}
    return {
        name: text.replace("\r\n", "\n").replace("\r", "\n")
        for name, text in named.items()
        if isinstance(text, str)
    }


def text_record(tokenizer: Any, processor: Any, texts: Sequence[str]) -> dict[str, Any]:
    """Returns a witness's record of the tokenizer, such as its templates and its ids for `texts`.

    `processor` holds the tokenizer, or is the tokenizer. A processor's chat templates may be saved
    in place of the tokenizer's, so both are recorded.
    """
    of_processor = (
        chat_templates(getattr(processor, "chat_template", None))
        if processor is not tokenizer
        else {}
    )
    rendered = []
    for template in (*filter(None, [of_processor.get("default")]), None):
        with contextlib.suppress(Exception):  # The release refuses it, or its recipe has another.
            rendered.append(render_probe_chat(tokenizer, template))
    chats = list(dict.fromkeys(filter(None, rendered)))
    return {
        "size": (size := max(tokenizer.get_vocab().values()) + 1),
        "vocabulary": vocabulary_digest(tokenizer, size),
        "eos_token": tokenizer.eos_token,
        "chats": chats,
        "templates": chat_templates(getattr(tokenizer, "chat_template", None)),
        "processor_templates": of_processor,
        "texts": [
            {"text": text, "is_framed": is_framed, "ids": encode_text(tokenizer, text, is_framed)}
            for text, is_framed in (*((t, True) for t in texts), *((c, False) for c in chats))
        ],
    }


def encode_text(tokenizer: Any, text: str, is_framed: bool) -> list[int]:
    """Returns a text's ids. `is_framed` adds the special tokens that a tokenizer puts around it."""
    return list(tokenizer.encode(text, add_special_tokens=is_framed))


def render_probe_chat(
    tokenizer: Any, chat_template: str | None = None, **tokens: Any
) -> str | None:
    """Renders a short fixed chat, or returns None if there is no template that takes it.

    `chat_template` is by default the tokenizer's own, and `tokens` are further variables for it.
    Raises TemplateOverLimit if the template loops.
    """
    from ...chat_templates import ChatRejected, render_chat

    try:
        template = WITHOUT_DATE + tokenizer.get_chat_template(chat_template)
    except Exception:  # It has none, or only named ones, and each class says so in its own way.
        return None
    try:
        return render_chat(
            tokenizer, _CHAT, chat_template=template, add_generation_prompt=True, **tokens
        )
    except ChatRejected:
        return None


def vocabulary_digest(tokenizer: Any, size: int) -> str:
    """Returns the SHA-256 of the tokens whose ids are below `size`, together with those ids."""
    known = sorted((i, token) for token, i in tokenizer.get_vocab().items() if i < size)
    return hashlib.sha256(json.dumps(known).encode()).hexdigest()
