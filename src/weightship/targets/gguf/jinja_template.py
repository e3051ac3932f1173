"""Makes llama-server give a chat template the variables that transformers gives it.

Both run the same Jinja. But llama-server always sets `enable_thinking` and the date, and leaves
`tools` undefined where transformers sets it to None. A line at the start of the GGUF file's
template undoes each difference that matters to that template. Only the default of the thinking
switch needs an option, since a template cannot tell llama-server's default from a client's choice.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from weightship.inference.chat import Message, render
from weightship.model_tasks.chats import CHATS

TEMPLATE_KEY = "tokenizer.chat_template"
TOOL_TEMPLATE_KEY = f"{TEMPLATE_KEY}.tool_use"
DATE_MARK = "\ue001"  # On both sides of a format for strftime.

# What a template does if `enable_thinking` is not given. "neither" is a third prompt.
ThinkingDefault = Literal["no switch", "on", "off", "neither"]

# Jinja drops the line break after each of these statements.
_MARKING_DATES = "{% macro strftime_now(pattern) %}\ue001{{ pattern }}\ue001{% endmacro %}\n"
# What llama-server does to a variable, and the line that undoes it.
_REMEDIES = {
    "{% set date_string = strftime_now('%d %b %Y') %}\n": "{% set date_string = not_given %}\n",
    "{% set datetime = strftime_now('%b %d %Y') %}\n": "{% set datetime = not_given %}\n",
    "{% set tools = tools or not_given %}\n": "{% set tools = tools | default(none) %}\n",
    "{% set documents = not_given %}\n": "{% set documents = documents | default(none) %}\n",
}
_UNSET_THINKING = (
    "{% if enable_thinking is none %}{% set enable_thinking = not_given %}{% endif %}\n"
)
_THINKING_OPTIONS: dict[ThinkingDefault, tuple[str, ...]] = {
    "no switch": (),
    "on": ("--reasoning", "on"),
    "off": ("--reasoning", "off"),
    "neither": ("--chat-template-kwargs", '{"enable_thinking": null}'),
}


def template_entries(tokenizer: Any) -> dict[str, str]:
    """Returns, by GGUF key, the chat templates that need further lines in llama-server.

    A template that llama-server renders rightly as it is gets no entry.
    """
    lines = [
        remedy
        for change, remedy in _REMEDIES.items()
        if _prompts(tokenizer, change) != _prompts(tokenizer)
    ]
    if thinking_default(tokenizer) == "neither":
        lines.append(_UNSET_THINKING)
    templates = templates_of(tokenizer) if lines else {}
    return {key: "".join([*lines, template]) for key, template in templates.items()}


def thinking_default(tokenizer: Any) -> ThinkingDefault:
    """Tells whether the chat template has a thinking switch, and how it stands if it is not set."""
    unset = _prompts(tokenizer)
    is_on, is_off = (_prompts(tokenizer, enable_thinking=each) == unset for each in (True, False))
    if is_on:
        return "no switch" if is_off else "on"
    return "off" if is_off else "neither"


def thinking_options(tokenizer: Any) -> tuple[str, ...]:
    """Returns the options with which llama-server has the template's own default for thinking."""
    return _THINKING_OPTIONS[thinking_default(tokenizer)]


def takes_tools(tokenizer: Any) -> bool:
    """Tells whether the chat template puts the definitions of tools into the prompt."""
    chat = next(chat for chat in CHATS if chat.tools)
    with_tools = render_undated(tokenizer, chat.messages, tools=list(chat.tools))
    return with_tools not in (None, render_undated(tokenizer, chat.messages))


def template_for(templates: Mapping[str, str], tools: object) -> str | None:
    """Returns the one of `templates`, by GGUF key, that renders a chat with or without `tools`."""
    return (templates.get(TOOL_TEMPLATE_KEY) if tools else None) or templates.get(TEMPLATE_KEY)


def render_undated(
    tokenizer: Any, messages: Sequence[Message], first_line: str = "", **variables: Any
) -> str | None:
    """Renders `messages` with the chat template, with a placeholder wherever it prints the date.

    The placeholder holds the strftime format that the template asked for. `first_line` is Jinja to
    run before the template. Returns None if there is no template, or if it refuses the messages.
    """
    template = template_for(templates_of(tokenizer), variables.get("tools"))
    if template is None:
        return None
    source = _MARKING_DATES + first_line + template
    return render(tokenizer, messages, chat_template=source, **variables)


def templates_of(tokenizer: Any) -> dict[str, str]:
    """Returns the tokenizer's default template and any that it has for tools, by GGUF key."""
    given = tokenizer.chat_template
    named = given if isinstance(given, dict) else {"default": given}
    keys = {"default": TEMPLATE_KEY, "tool_use": TOOL_TEMPLATE_KEY}
    return {key: named[name] for name, key in keys.items() if named.get(name)}


def _prompts(tokenizer: Any, first_line: str = "", **variables: Any) -> list[str | None]:
    """Returns the undated prompt for each of the built-in chats that sets no variable itself."""
    return [
        render_undated(
            tokenizer, chat.messages, first_line, tools=list(chat.tools) or None, **variables
        )
        for chat in CHATS
        if not chat.variables
    ]
