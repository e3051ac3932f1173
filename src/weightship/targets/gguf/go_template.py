"""Restates a Jinja chat template in Go's template language, which is all that Ollama runs.

The Jinja is not translated. It is run on marked conversations, which shows the text that it puts
between one role and the next. A template that is more than such joints gets no restatement.
"""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from weightship.inference.chat import Message, conversation, render

START, END, SYSTEM, USER, ASSISTANT = "start", "end", "system", "user", "assistant"
# Each must come out right, unless the template itself refuses it.
_USUAL = (
    (USER,),
    (USER, ASSISTANT, USER),
    (SYSTEM, USER),
    (USER, ASSISTANT, USER, ASSISTANT, USER),
    (SYSTEM, USER, ASSISTANT, USER),
    (SYSTEM, USER, ASSISTANT, USER, ASSISTANT, USER),
)
_RARE = (
    (ASSISTANT, USER),
    (SYSTEM, ASSISTANT, USER),
    (USER, SYSTEM, USER),
    (USER, ASSISTANT, SYSTEM, USER),
)
_MARKS = tuple(f"\ue000{number}\ue000" for number in range(6))
_DATE = "\ue001"  # On both sides of a format for strftime.
_MARKING_DATES = "{% macro strftime_now(pattern) %}\ue001{{ pattern }}\ue001{% endmacro %}\n"
_MONTHS = (
    "January February March April May June July August September October November December"
).split()
_DATE_PARTS = {"%Y": "0 4", "%m": "5 7", "%d": "8 10"}  # Of Ollama's `currentDate`.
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


class NoEqualTemplate(Exception):
    """Its message says what the chat template does that the restatement would not."""


@dataclass(frozen=True)
class Form:
    """A chat template as the text between each two roles, and the roles whose text it trims.

    Attributes:
        after_reasoning: What it strips from the start of a reply, once it has dropped the
            reasoning: line breaks, or nothing. None if it keeps the reasoning.
    """

    separators: Mapping[tuple[str, str], str]
    trimmed: frozenset[str]
    after_reasoning: str | None = None

    def render(self, messages: Sequence[Message]) -> str | None:
        text, last = "", START
        for role, content in (*((m["role"], m["content"]) for m in messages), (END, "")):
            if (last, role) not in self.separators:
                return None
            _, has_reasoning, reply = content.rpartition(_END_OF_REASONING)
            is_cut = role == ASSISTANT and has_reasoning and self.after_reasoning is not None
            said = reply.lstrip(self.after_reasoning) if is_cut else content
            text += self.separators[last, role] + (said.strip() if role in self.trimmed else said)
            last = role
        return text

    def conversations(self, contents: Sequence[str]) -> list[list[dict[str, str]]]:
        """Those of the probed ones that it has every joint for."""
        chats = [conversation(roles, [*contents] * len(roles)) for roles in (*_USUAL, *_RARE)]
        return [chat for chat in chats if self.render(chat) is not None]


def form_of(tokenizer: Any) -> Form:
    probes = (*_USUAL, *_RARE)
    try:
        separators = _separators(tokenizer, probes)
    except NoEqualTemplate:  # Mistral's moves the system prompt to the last turn. It is refused.
        separators = _separators(tokenizer, [roles for roles in probes if SYSTEM not in roles])
    if (START, USER) not in separators:
        raise NoEqualTemplate(
            "transformers cannot render a plain conversation with the chat template"
        )
    padded = [f" {mark}\t" for mark in _MARKS]
    trimmed = {
        role
        for roles in _USUAL[:3]
        if (text := undated(tokenizer, conversation(roles, padded)))
        for role, mark in zip(roles, _MARKS, strict=False)
        if f"{mark}\t" not in text
    }
    forms = [Form(separators, frozenset(trimmed), stripped) for stripped in (None, "", "\n")]
    reply = f"<think>{_MARKS[1]}{_END_OF_REASONING}\n\n{_MARKS[2]}"
    chat = conversation((USER, ASSISTANT, USER), (_MARKS[0], reply, _MARKS[3]))
    return next((f for f in forms if f.render(chat) == undated(tokenizer, chat)), forms[0])


def _separators(tokenizer: Any, probes: Sequence[tuple[str, ...]]) -> dict[tuple[str, str], str]:
    separators: dict[tuple[str, str], str] = {}
    for roles in probes:
        text = undated(tokenizer, conversation(roles, _MARKS))
        if text is None:
            continue
        pieces = re.split("\ue000[0-9]\ue000", text)
        found = (
            dict(zip(itertools.pairwise((START, *roles, END)), pieces, strict=False)) | separators
        )
        if Form(found, frozenset()).render(conversation(roles, _MARKS)) == text:
            separators = found
        elif roles in _USUAL:
            raise NoEqualTemplate(
                f"for the turns {', '.join(roles)}, the chat template moves or drops a message, or "
                "frames it by its place in the conversation"
            )
    return separators


def undated(tokenizer: Any, messages: Sequence[Message]) -> str | None:
    """Rendered with a mark wherever the template asks for today's date."""
    try:
        template = tokenizer.get_chat_template()
    except ValueError:  # It has several, and none is the default.
        return None
    return render(tokenizer, messages, chat_template=_MARKING_DATES + template)


def go_template(form: Form, added_by_the_runtime: str) -> str:
    """`added_by_the_runtime` is the BOS token, if llama.cpp puts that before every prompt."""
    separators = dict(form.separators)
    # Ollama drops the oldest turns of a long chat, which may leave a reply first.
    for first in (START, SYSTEM):
        if (first, USER) in separators and (USER, ASSISTANT) in separators:
            separators.setdefault(
                (first, ASSISTANT), separators[first, USER] + separators[USER, ASSISTANT]
            )
    lines = [
        *[_TRIMMED] * bool(form.trimmed),
        f'{{{{- $last := "{START}" }}}}',
        "{{- range .Messages }}",
    ]
    said = ".Content"
    if form.after_reasoning is not None:
        said = "$text"
        lines += [
            f'{{{{- $text := .Content }}}}{{{{ if eq .Role "{ASSISTANT}" }}}}',
            _AFTER_REASONING,
            *[_WITHOUT_LINE_BREAKS] * bool(form.after_reasoning),
            "{{- end }}",
        ]
    keyword = "if"
    for (last, role), text in separators.items():
        if role != END:
            text = text.removeprefix(added_by_the_runtime) if last == START else text
            content = f'template "trimmed" {said}' if role in form.trimmed else said
            condition = f'{keyword} and (eq $last "{last}") (eq .Role "{role}")'
            lines.append(f"{{{{- {condition} }}}}{_literal(text)}{{{{ {content} }}}}")
            keyword = "else if"
    return "\n".join(
        [
            *lines,
            # No template has this name, so the request fails with it.
            '{{- else }}{{ template "a turn that the chat template has no form for" . }}',
            "{{- end }}{{ $last = .Role }}",
            "{{- end }}",
            f'{{{{- if eq $last "{USER}" }}}}{_literal(separators[USER, END])}{{{{ end }}}}',
        ]
    )


def _literal(text: str) -> str:
    parts = enumerate(text.split(_DATE))
    return "".join("".join(_date(part)) if n % 2 else _string(part) for n, part in parts)


def _date(pattern: str) -> Iterator[str]:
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
            yield _string(part)


def _string(text: str) -> str:
    """Quoted, so that nothing in it is read as an action or as the end of the TEMPLATE."""
    escapes = {"\n": r"\n", '"': r"\"", "\\": r"\\"}
    escaped = (escapes.get(c) or (c if c.isprintable() else f"\\U{ord(c):08x}") for c in text)
    return '{{ "' + "".join(escaped) + '" }}' if text else ""
