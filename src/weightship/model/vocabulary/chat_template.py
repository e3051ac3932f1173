"""Finds and sets a model's chat templates, and refuses one that would hang a server."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from weightship.chat_templates import ChatRejected, TemplateOverLimit, render_chat
from weightship.checkpoints.files.known_names import is_chat_template
from weightship.model.files import CHAT_TEMPLATE, TOKENIZER_CONFIG
from weightship.model.model import Model, as_list
from weightship.storage.files import File, MemoryFile
from weightship.storage.text import read_text

# In the order in which a processor prefers them.
_PROCESSOR_FILES = ("processor_config.json", "chat_template.json")

# The sample requests: each of _CHATS is rendered with each of _OPTIONS.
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


def with_chat_template(model: Model, template: File) -> Model:
    """Returns the model with `template` as its chat template.

    The text goes into chat_template.jinja and tokenizer_config.json, and replaces any in
    chat_template.json.
    """
    text = read_text(template).replace("\r\n", "\n")
    files = {**model.files, CHAT_TEMPLATE: MemoryFile(template.label, text.encode())}
    model = replace(model, files=files)
    return with_one_chat_template(
        model.patched(TOKENIZER_CONFIG, lambda settings: settings.update(chat_template=text))
    )


def with_one_chat_template(model: Model) -> Model:
    """Makes the chat templates in the model's JSON files equal to chat_template.jinja.

    Runtimes differ on where they look for the template, so the copies in tokenizer_config.json and
    chat_template.json must agree with it. No copy is added, and a list of named templates is left
    alone.
    """
    if CHAT_TEMPLATE not in model.files:
        return model
    text = read_text(model.files[CHAT_TEMPLATE])
    for name in (TOKENIZER_CONFIG, "chat_template.json"):
        if isinstance(model.json(name).get("chat_template"), str):
            model = model.patched(name, lambda settings: settings.update(chat_template=text))
    return model


def check_templates_terminate(model: Model) -> None:
    """Raises TemplateOverLimit if a chat template would hang a server on an ordinary request.

    Each of the model's templates is rendered within limits of time and size on a few chats, with
    and without tools and thinking. A template is free to reject a request.
    """
    if not (templates := all_templates(model)):
        return
    tokenizer = blank_tokenizer()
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


def blank_tokenizer() -> Any:
    """Returns a tokenizer with no vocabulary, which is enough to render a template that is given.

    A model's own tokenizer may take seconds to load.
    """
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    blank = Tokenizer(models.BPE())
    return PreTrainedTokenizerFast(tokenizer_object=blank, bos_token="<s>", eos_token="</s>")


def in_parts(messages: Sequence[Mapping[str, Any]]) -> tuple[Mapping[str, Any], ...]:
    """Returns the messages with each text as a list of parts, the form that processors take."""
    return tuple(
        {**each, "content": [{"type": "text", "text": each["content"]}]} for each in messages
    )


def processor_template(model: Model) -> str | None:
    """Returns the template that a processor has in a file which no tokenizer reads, or None."""
    found = (model.json(name).get("chat_template") for name in _PROCESSOR_FILES)
    return next((template for template in found if isinstance(template, str)), None)


def all_templates(model: Model) -> list[str]:
    """Returns the text of each of the model's chat templates, without duplicates.

    They come from its .jinja files, tokenizer_config.json and a processor's files, and include
    named ones such as `tool_use`.
    """
    files = [n for n in model.files if is_chat_template(n) and n.endswith(".jinja")]
    found: list[Any] = [read_text(model.files[name]) for name in files]
    for name in (TOKENIZER_CONFIG, *_PROCESSOR_FILES):
        given = model.json(name).get("chat_template")
        given = list(given.values()) if isinstance(given, dict) else given
        for entry in as_list(given):
            found.append(entry.get("template") if isinstance(entry, dict) else entry)
    return list(dict.fromkeys(text for text in found if isinstance(text, str)))
