"""Refuses a model whose chat template would hang its server on an ordinary request."""

import contextlib
import itertools
from typing import Any

from weightship.chat_templates import ChatRejected, TemplateOverLimit, render_chat
from weightship.checkpoints.files.known_names import is_chat_template
from weightship.model.files import TOKENIZER_CONFIG
from weightship.model.model import Model, as_list
from weightship.storage.text import read_text

_SYSTEM = {"role": "system", "content": "Be brief."}
_USER = {"role": "user", "content": "Is it warm in Oslo?"}
_PARTS = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Where?"}]}
_ANSWER = {"role": "assistant", "content": "<think>It is winter.</think>No."}
_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [
        {"id": "call12345", "type": "function", "function": {"name": "weather", "arguments": {}}}
    ],
}
_RESULT = {"role": "tool", "name": "weather", "tool_call_id": "call12345", "content": "-3"}
_CHATS: tuple[list[Any], ...] = (
    [_USER],
    [_PARTS],
    [_USER, _ANSWER],
    [_SYSTEM, _USER, _ANSWER, _USER],
    [_USER, _CALL, _RESULT],
)
_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Name"}}}
_TOOL = {
    "type": "function",
    "function": {"name": "weather", "description": "Degrees now", "parameters": _PARAMETERS},
}
_OPTIONS: tuple[dict[str, Any], ...] = (
    {},
    {"add_generation_prompt": True, "enable_thinking": False},
    {"add_generation_prompt": True, "enable_thinking": True, "tools": [_TOOL]},
)


def check_templates_end(model: Model) -> None:
    """Renders each of the model's templates on each kind of request. It may reject any of them."""
    if not (templates := _templates(model)):
        return
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    # Rendering needs no vocabulary, and the model's own may take seconds to load.
    blank = Tokenizer(models.BPE())
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=blank, bos_token="<s>", eos_token="</s>")
    for template, chat, options in itertools.product(templates, _CHATS, _OPTIONS):
        try:
            with contextlib.suppress(ChatRejected):
                render_chat(tokenizer, chat, chat_template=template, **options)
        except TemplateOverLimit as error:
            request = ", ".join(message["role"] for message in chat)
            raise TemplateOverLimit(
                f"{model.label} cannot be served. For a chat of {request}"
                f"{' with tools' if 'tools' in options else ''}:\n{error}"
            ) from None


def _templates(model: Model) -> list[str]:
    """Returns the tokenizer's and the processor's templates, the named ones included."""
    files = [n for n in model.files if is_chat_template(n) and n.endswith(".jinja")]
    found: list[Any] = [read_text(model.files[name]) for name in files]
    for name in (TOKENIZER_CONFIG, "chat_template.json"):
        given = model.json(name).get("chat_template")
        given = list(given.values()) if isinstance(given, dict) else given
        for entry in as_list(given):
            found.append(entry.get("template") if isinstance(entry, dict) else entry)
    return list(dict.fromkeys(text for text in found if isinstance(text, str)))
