"""What a tokenizer makes of the probe texts and of a short chat."""

import contextlib
import hashlib
import json
from collections.abc import Sequence
from typing import Any

from .settings import chat_templates

_CHAT = (
    {"role": "user", "content": "Name a colour."},
    {"role": "assistant", "content": "Green."},
    {"role": "user", "content": "Another?"},
)
# Some templates write today's date, which must not depend on when they are rendered.
_WITHOUT_DATE = "{% macro strftime_now(pattern) %}{{ pattern }}{% endmacro %}"


def text_record(tokenizer: Any, processor: Any, texts: Sequence[str]) -> dict[str, Any]:
    """`processor` holds the tokenizer, or is it. Its templates may be saved in place of those."""
    of_processor = (
        chat_templates(getattr(processor, "chat_template", None))
        if processor is not tokenizer
        else {}
    )
    rendered = []
    for template in (*filter(None, [of_processor.get("default")]), None):
        with contextlib.suppress(Exception):  # The release refuses it, or its recipe has another.
            rendered.append(rendered_chat(tokenizer, template))
    chats = list(dict.fromkeys(filter(None, rendered)))
    return {
        "size": (size := max(tokenizer.get_vocab().values()) + 1),
        "vocabulary": vocabulary_digest(tokenizer, size),
        "eos_token": tokenizer.eos_token,
        "chats": chats,
        "templates": chat_templates(getattr(tokenizer, "chat_template", None)),
        "processor_templates": of_processor,
        "texts": [
            {"text": text, "is_framed": is_framed, "ids": encoded(tokenizer, text, is_framed)}
            for text, is_framed in (*((t, True) for t in texts), *((c, False) for c in chats))
        ],
    }


def encoded(tokenizer: Any, text: str, is_framed: bool) -> list[int]:
    """`is_framed` adds the special tokens that the tokenizer puts around a text."""
    return list(tokenizer.encode(text, add_special_tokens=is_framed))


def rendered_chat(tokenizer: Any, chat_template: str | None = None, **tokens: Any) -> str | None:
    """Returns None where no template takes the chat. Raises TemplateOverLimit if one loops."""
    from ...chat_templates import ChatRejected, render_chat

    try:
        template = _WITHOUT_DATE + tokenizer.get_chat_template(chat_template)
    except Exception:  # It has none, or only named ones, and each class says so in its own way.
        return None
    try:
        return render_chat(
            tokenizer, _CHAT, chat_template=template, add_generation_prompt=True, **tokens
        )
    except ChatRejected:
        return None


def vocabulary_digest(tokenizer: Any, size: int) -> str:
    """Of the tokens with the first `size` ids."""
    known = sorted((i, token) for token, i in tokenizer.get_vocab().items() if i < size)
    return hashlib.sha256(json.dumps(known).encode()).hexdigest()
