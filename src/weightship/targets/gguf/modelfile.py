"""Writes the Modelfile from which `ollama create` makes a model.

Ollama runs only Go's template language, so the Jinja chat template has to be rewritten. The Jinja
is not translated. It is run on conversations of marked messages, which shows the separator that it
puts between one role and the next. A template that does more than join messages with such
separators has no equal in Go, and the model then gets no Modelfile.
"""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from weightship.checkpoints.files.known_names import GENERATION_CONFIG
from weightship.inference.chat import Message, conversation, render, stop_ids
from weightship.model.model import Model
from weightship.targets.gguf.metadata import has_chat_template, sampling_defaults, should_add_bos

MODELFILE = "Modelfile"

Parameter = tuple[str, str | int | float]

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
_DATE = "\ue001"  # On both sides of a format for strftime.
_MARKING_DATES = "{% macro strftime_now(pattern) %}\ue001{{ pattern }}\ue001{% endmacro %}\n"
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


def render_modelfile(model: Model, tokenizer: Any, file_name: str) -> str:
    """Returns the text of an Ollama Modelfile for the GGUF file `file_name`, which lies beside it.

    Raises NoEqualTemplate if the chat template cannot be rewritten in Go's template language. The
    TEMPLATE is never left out, because Ollama would then pick one that is only similar.
    """
    template = "{{ .Prompt }}"
    if has_chat_template(tokenizer):
        template = _go_template(infer_chat_format(tokenizer), runtime_prefix(tokenizer))
    lines = [f"FROM ./{file_name}", f'TEMPLATE """{template}"""']
    lines += [
        f"PARAMETER {key} {_format_value(value)}"
        for key, value in modelfile_parameters(model, tokenizer)
    ]
    return "\n".join([*lines, ""])


def runtime_prefix(tokenizer: Any) -> str:
    """Returns the text that llama.cpp puts before every prompt: the BOS token, or nothing."""
    return tokenizer.bos_token if should_add_bos(tokenizer) else ""


def modelfile_parameters(model: Model, tokenizer: Any) -> list[Parameter]:
    """Returns the PARAMETER lines of the model's Ollama Modelfile, as (name, value) pairs.

    They are a `stop` for each stop token and stop string, the sampling settings, and `num_predict`
    if generation_config.json sets `max_new_tokens`.
    """
    generation = model.json(GENERATION_CONFIG)
    strings = generation.get("stop_strings") or []
    stops = [tokenizer.decode([index]) for index in stop_ids(model, tokenizer)]
    stops += [strings] if isinstance(strings, str) else strings
    found: list[Parameter] = [("stop", text) for text in dict.fromkeys(stops) if text]
    found += sampling_defaults(model).items()
    if generation.get("max_new_tokens"):
        found.append(("num_predict", int(generation["max_new_tokens"])))
    return found


def infer_chat_format(tokenizer: Any) -> ChatFormat:
    """Works out how the tokenizer's Jinja chat template joins messages, by rendering test chats.

    The result holds the text between each two roles, the roles whose messages are trimmed, and
    whether reasoning is dropped from replies. If system prompts do not fit that pattern, the result
    does not support them. Raises NoEqualTemplate if user and assistant turns do not fit it either.
    """
    probes = (*_USUAL, *_RARE)
    try:
        separators = _find_separators(tokenizer, probes)
    except NoEqualTemplate:
        # Mistral's template moves the system prompt to the last turn. Ollama will refuse one.
        separators = _find_separators(tokenizer, [roles for roles in probes if SYSTEM not in roles])
    if (START, USER) not in separators:
        raise NoEqualTemplate(
            "transformers cannot render a plain conversation with the chat template"
        )
    padded = [f" {mark}\t" for mark in _MARKS]
    trimmed = {
        role
        for roles in _USUAL[:3]
        if (text := render_undated(tokenizer, conversation(roles, padded)))
        for role, mark in zip(roles, _MARKS, strict=False)
        if f"{mark}\t" not in text
    }
    forms = [ChatFormat(separators, frozenset(trimmed), stripped) for stripped in (None, "", "\n")]
    reply = f"<think>{_MARKS[1]}{_END_OF_REASONING}\n\n{_MARKS[2]}"
    chat = conversation((USER, ASSISTANT, USER), (_MARKS[0], reply, _MARKS[3]))
    return next((f for f in forms if f.render(chat) == render_undated(tokenizer, chat)), forms[0])


def render_undated(tokenizer: Any, messages: Sequence[Message]) -> str | None:
    """Renders `messages` with the chat template, with a placeholder wherever it prints the date.

    The placeholder holds the strftime format that the template asked for. Returns None if the
    template refuses the messages, or if the tokenizer has no default template.
    """
    try:
        template = tokenizer.get_chat_template()
    except ValueError:  # It has several, and none is the default.
        return None
    return render(tokenizer, messages, chat_template=_MARKING_DATES + template)


def _format_value(value: str | int | float) -> str:
    """Formats the value of a PARAMETER line in an Ollama Modelfile.

    A Modelfile has no escapes, so text that holds a quote goes in triple quotes.
    """
    if not isinstance(value, str):
        return str(value)
    return f'"""{value}"""' if '"' in value else f'"{value}"'


def _find_separators(
    tokenizer: Any, probes: Sequence[tuple[str, ...]]
) -> dict[tuple[str, str], str]:
    """Returns the text that the chat template puts between messages, keyed by their two roles.

    It renders a chat for each sequence of roles in `probes`, and skips one that the template
    refuses. If joining messages with fixed separators does not reproduce a chat, it raises
    NoEqualTemplate, unless the order of roles is a rare one, such as a reply first. That chat is
    then skipped.
    """
    separators: dict[tuple[str, str], str] = {}
    for roles in probes:
        text = render_undated(tokenizer, conversation(roles, _MARKS))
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


def _go_template(form: ChatFormat, runtime_added: str) -> str:
    """Returns the Go template, for a Modelfile's TEMPLATE, that renders chats as `form` describes.

    `form` gives the text between messages, by their roles. `runtime_added` is the text that
    llama.cpp puts before every prompt, the BOS token or nothing, which the template leaves out.
    """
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
    for (last, role), text in separators.items():
        if role != END:
            text = text.removeprefix(runtime_added) if last == START else text
            content = f'template "trimmed" {message_text}' if role in form.trimmed else message_text
            condition = f'{keyword} and (eq $last "{last}") (eq .Role "{role}")'
            lines.append(f"{{{{- {condition} }}}}{_go_text(text)}{{{{ {content} }}}}")
            keyword = "else if"
    return "\n".join(
        [
            *lines,
            # No template has this name, so the request fails with it.
            '{{- else }}{{ template "a turn that the chat template has no form for" . }}',
            "{{- end }}{{ $last = .Role }}",
            "{{- end }}",
            f'{{{{- if eq $last "{USER}" }}}}{_go_text(separators[USER, END])}{{{{ end }}}}',
        ]
    )


def _go_text(text: str) -> str:
    """Returns Go template code that prints `text`, with today's date at each date placeholder.

    A placeholder is a strftime format between two U+E001 characters.
    """
    parts = enumerate(text.split(_DATE))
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
