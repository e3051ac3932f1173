"""Rewrites a Jinja chat template in Go's template language, the only one that Ollama 0.24 runs.

The Jinja is not translated. It is run on conversations of marked messages, which shows the
separator that it puts between one role and the next, with thinking on and off. A template that does
more than join messages with such separators has no equal in Go. Tools are left to the Jinja.
"""

import functools
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from weightship.inference.chat import Message, conversation
from weightship.targets.gguf.jinja_template import DATE_MARK, render_undated, thinking_default

_Render = Callable[[Sequence[Message]], str | None]

START, END, SYSTEM, USER, ASSISTANT = "start", "end", "system", "user", "assistant"
# The roles of probe conversations. Each must come out right, unless the template refuses it.
_USUAL = (
    (USER,),
    (USER, ASSISTANT, USER),
    (SYSTEM, USER),
    (USER, ASSISTANT, USER, ASSISTANT, USER),
    (SYSTEM, USER, ASSISTANT, USER),
    (SYSTEM, USER, ASSISTANT, USER, ASSISTANT, USER),
)
# These are supported only if separators happen to reproduce them.
_RARE = (
    (ASSISTANT, USER),
    (SYSTEM, ASSISTANT, USER),
    (USER, SYSTEM, USER),
    (USER, ASSISTANT, SYSTEM, USER),
)
# Private-use characters stand for the messages, so that the text between them can be cut out.
_MARKS = tuple(f"\ue000{number}\ue000" for number in range(6))
_MONTHS = (
    "January February March April May June July August September October November December"
).split()
_DATE_PARTS = {"%Y": "0 4", "%m": "5 7", "%d": "8 10"}  # Slices of Ollama's `currentDate`.
# Ollama has no function that trims, and Go's templates have no arithmetic.
_TRIMMED = r"""{{- define "trimmed" }}{{ if . }}{{ $end := len (slice . 1) }}
{{- if eq (slice . 0 1) " " "\n" "\t" "\r" }}{{ template "trimmed" slice . 1 }}
{{- else if eq (slice . $end) " " "\n" "\t" "\r" }}{{ template "trimmed" slice . 0 $end }}
{{- else }}{{ . }}{{ end }}{{ end }}{{ end }}"""
_END_OF_REASONING = "</think>"
# Nor has it one that splits. These leave in $text what follows the last `</think>`.
_AFTER_REASONING = """{{- $whole := $text }}
{{- range $i := len $whole }}{{ $rest := slice $whole $i }}{{ if ge (len $rest) 8 }}
{{- if eq (slice $rest 0 8) "</think>" }}{{ $text = slice $rest 8 }}{{ end }}{{ end }}{{ end }}"""
_WITHOUT_LINE_BREAKS = r"""{{- if ne $text $whole }}{{ range len $text }}
{{- if eq (slice $text 0 1) "\n" }}{{ $text = slice $text 1 }}{{ end }}{{ end }}{{ end }}"""

# This prints nothing. Ollama takes `think: true` only from a template that has `.Thinking` between
# two tags. It then cuts replies at those tags, and thinks unless a request says not to.
_THINKS = "{{- range .Messages }}{{ if false }}<think>{{ .Thinking }}</think>{{ end }}{{ end }}"


class NoEqualTemplate(Exception):
    """No Go template renders what the chat template does. The message says what is in the way."""


@dataclass(frozen=True)
class ChatFormat:
    """A chat template, reduced to the separators between roles and what it does to a message.

    Attributes:
        separators: The text between two messages, by their roles. START and END stand for the two
            ends of the conversation.
        trimmed: The roles whose messages lose the white space around them.
        after_reasoning: What the template strips from the start of a reply, once it has dropped the
            reasoning: line breaks, or nothing. None if it keeps the reasoning.
    """

    separators: Mapping[tuple[str, str], str]
    trimmed: frozenset[str]
    after_reasoning: str | None = None

    def render(self, messages: Sequence[Message]) -> str | None:
        """Joins chat messages into a prompt, with this format's separator between each two roles.

        Messages are trimmed, and replies lose their reasoning, if the format says so. Returns None
        if it has no separator for two neighbouring roles, or for the role that starts or ends the
        chat.
        """
        text, last = "", START
        for role, content in (*((m["role"], m["content"]) for m in messages), (END, "")):
            if (last, role) not in self.separators:
                return None
            _, has_reasoning, reply = content.rpartition(_END_OF_REASONING)
            is_cut = role == ASSISTANT and has_reasoning and self.after_reasoning is not None
            message_text = reply.lstrip(self.after_reasoning) if is_cut else content
            text += self.separators[last, role] + (
                message_text.strip() if role in self.trimmed else message_text
            )
            last = role
        return text

    def conversations(self, contents: Sequence[str]) -> list[list[dict[str, str]]]:
        """Returns test chats, such as system, user, assistant, user, that this format can render.

        Their messages take their texts from `contents`, in turn.
        """
        chats = [conversation(roles, [*contents] * len(roles)) for roles in (*_USUAL, *_RARE)]
        return [chat for chat in chats if self.render(chat) is not None]


def go_template(tokenizer: Any, runtime_added: str) -> str:
    """Returns the Go template, for a Modelfile's TEMPLATE, that renders chats as the Jinja does.

    `runtime_added` is the text that llama.cpp puts before every prompt, the BOS token or nothing,
    which the template leaves out. Raises NoEqualTemplate if there is no such template.
    """
    thinking = thinking_default(tokenizer)
    forms = [infer_chat_format(tokenizer)]
    if thinking in ("on", "neither"):
        forms.append(infer_chat_format(tokenizer, enable_thinking=False))
    around_reasoning = _around_reasoning(tokenizer) if thinking == "on" else None
    lines = [_TRIMMED] * any(form.trimmed for form in forms) + [_THINKS] * (thinking == "on")
    usual = _go_lines(forms[0], runtime_added, around_reasoning)
    if len(forms) == 1:
        return "\n".join([*lines, *usual])
    switched_off = _go_lines(forms[1], runtime_added)
    condition = "{{- if and .IsThinkSet (not .Think) }}"
    return "\n".join([*lines, condition, *switched_off, "{{- else }}", *usual, "{{- end }}"])


def infer_chat_format(tokenizer: Any, **variables: Any) -> ChatFormat:
    """Works out how the tokenizer's Jinja chat template joins messages, by rendering test chats.

    The result holds the text between each two roles, the roles whose messages are trimmed, and
    whether reasoning is dropped from replies. If system prompts do not fit that pattern, the result
    does not support them. Raises NoEqualTemplate if user and assistant turns do not fit it either.
    `variables` are given to the template.
    """
    render: _Render = functools.partial(render_undated, tokenizer, **variables)
    probes = (*_USUAL, *_RARE)
    try:
        separators = _find_separators(render, probes)
    except NoEqualTemplate:
        # Mistral's template moves the system prompt to the last turn. Ollama will refuse one.
        separators = _find_separators(render, [roles for roles in probes if SYSTEM not in roles])
    if (START, USER) not in separators:
        raise NoEqualTemplate(
            "transformers cannot render a plain conversation with the chat template"
        )
    padded = [f" {mark}\t" for mark in _MARKS]
    trimmed = {
        role
        for roles in _USUAL[:3]
        if (text := render(conversation(roles, padded)))
        for role, mark in zip(roles, _MARKS, strict=False)
        if f"{mark}\t" not in text
    }
    forms = [ChatFormat(separators, frozenset(trimmed), stripped) for stripped in (None, "", "\n")]
    reply = f"<think>{_MARKS[1]}{_END_OF_REASONING}\n\n{_MARKS[2]}"
    chat = conversation((USER, ASSISTANT, USER), (_MARKS[0], reply, _MARKS[3]))
    return next((f for f in forms if f.render(chat) == render(chat)), forms[0])


def _around_reasoning(tokenizer: Any) -> tuple[str, str] | None:
    """Returns the texts before and after the reasoning of an unfinished reply, or None if dropped.

    For a request with `format`, Ollama lets the model think, and then renders the chat again with
    that reasoning as its last message.
    """
    question, reply = conversation((USER, ASSISTANT), (_MARKS[0], _MARKS[2]))
    text = render_undated(tokenizer, [question, reply | {"reasoning_content": _MARKS[1]}])
    found = re.search("(.*)".join(_MARKS[:3]), text or "", re.DOTALL)
    return (found[1], found[2]) if found else None


def _find_separators(
    render: _Render, probes: Sequence[tuple[str, ...]]
) -> dict[tuple[str, str], str]:
    """Returns the text that the chat template puts between messages, keyed by their two roles.

    It renders a chat for each sequence of roles in `probes`, and skips one that the template
    refuses. If joining messages with fixed separators does not reproduce a chat, it raises
    NoEqualTemplate, unless the order of roles is a rare one, such as a reply first. That chat is
    then skipped.
    """
    separators: dict[tuple[str, str], str] = {}
    for roles in probes:
        text = render(conversation(roles, _MARKS))
        if text is None:
            continue
        pieces = re.split("\ue000[0-9]\ue000", text)
        found = (
            dict(zip(itertools.pairwise((START, *roles, END)), pieces, strict=False)) | separators
        )
        if ChatFormat(found, frozenset()).render(conversation(roles, _MARKS)) == text:
            separators = found
        elif roles in _USUAL:
            raise NoEqualTemplate(
                f"for the turns {', '.join(roles)}, the chat template moves or drops a message, or "
                "frames it by its place in the conversation"
            )
    return separators


def _go_lines(
    form: ChatFormat, runtime_added: str, around_reasoning: tuple[str, str] | None = None
) -> list[str]:
    """Returns the lines of a Go template that renders chats as `form` describes.

    `runtime_added` is left out at the start. `around_reasoning` has the texts before and after the
    reasoning of a reply that is the last message.
    """
    separators = dict(form.separators)
    # Ollama drops the oldest turns of a long chat, which may leave a reply first.
    for first in (START, SYSTEM):
        if (first, USER) in separators and (USER, ASSISTANT) in separators:
            separators.setdefault(
                (first, ASSISTANT), separators[first, USER] + separators[USER, ASSISTANT]
            )
    loop = "range $n, $_ := .Messages" if around_reasoning else "range .Messages"
    lines = [f'{{{{- $last := "{START}" }}}}', f"{{{{- {loop} }}}}"]
    message_text = ".Content"
    if form.after_reasoning is not None:
        message_text = "$text"
        lines += [
            f'{{{{- $text := .Content }}}}{{{{ if eq .Role "{ASSISTANT}" }}}}',
            _AFTER_REASONING,
            *[_WITHOUT_LINE_BREAKS] * bool(form.after_reasoning),
            "{{- end }}",
        ]
    keyword = "if"
    if around_reasoning:
        before, after = map(_go_text, around_reasoning)
        condition = f'if and .Thinking (eq $last "{USER}") (eq (len (slice $.Messages $n)) 1)'
        lines.append(f"{{{{- {condition} }}}}{before}{{{{ .Thinking }}}}{after}{{{{ .Content }}}}")
        keyword = "else if"
    for (last, role), text in separators.items():
        if role != END:
            text = text.removeprefix(runtime_added) if last == START else text
            content = f'template "trimmed" {message_text}' if role in form.trimmed else message_text
            condition = f'{keyword} and (eq $last "{last}") (eq .Role "{role}")'
            lines.append(f"{{{{- {condition} }}}}{_go_text(text)}{{{{ {content} }}}}")
            keyword = "else if"
    return [
        *lines,
        # No template has this name, so the request fails with it.
        '{{- else }}{{ template "a turn that the chat template has no form for" . }}',
        "{{- end }}{{ $last = .Role }}",
        "{{- end }}",
        f'{{{{- if eq $last "{USER}" }}}}{_go_text(separators[USER, END])}{{{{ end }}}}',
    ]


def _go_text(text: str) -> str:
    """Returns Go template code that prints `text`, with today's date at each date placeholder.

    A placeholder is a strftime format between two U+E001 characters.
    """
    parts = enumerate(text.split(DATE_MARK))
    return "".join("".join(_go_date(part)) if n % 2 else _go_string(part) for n, part in parts)


def _go_date(pattern: str) -> Iterator[str]:
    """Yields Go template actions that print today's date in a strftime format.

    Raises NoEqualTemplate for a directive that cannot be made from Ollama's `currentDate`.
    """
    for part in re.split("(%-?.)", pattern):
        if part in _DATE_PARTS:
            yield f"{{{{ slice currentDate {_DATE_PARTS[part]} }}}}"
        elif part in ("%b", "%B"):
            for number, month in enumerate(_MONTHS, 1):
                name = month[:3] if part == "%b" else month
                yield f'{{{{ if eq (slice currentDate 5 7) "{number:02}" }}}}{name}{{{{ end }}}}'
        elif "%" in part:
            raise NoEqualTemplate(
                f"the chat template writes the time as {part}, which Ollama cannot"
            )
        else:
            yield _go_string(part)


def _go_string(text: str) -> str:
    """Returns a Go template action that prints the text, or nothing for an empty text.

    The text is quoted, so that nothing in it is read as an action or as the end of the TEMPLATE.
    """
    escapes = {"\n": r"\n", '"': r"\"", "\\": r"\\"}
    escaped = (escapes.get(c) or (c if c.isprintable() else f"\\U{ord(c):08x}") for c in text)
    return '{{ "' + "".join(escaped) + '" }}' if text else ""
