"""Converts one turn of a dataset into the message that a chat template takes.

A turn may be ShareGPT's `{"from": ..., "value": ...}` or OpenAI's `{"role": ..., "content": ...}`.
Its content may be a string or a list of typed parts, and it may have tool calls and reasoning.
However a turn writes its calls, they become the message's `tool_calls`.
"""

import json
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from weightship.datasets.quoting import quote_or_withhold

# Has `role` and `content`, which are strings, and perhaps `tool_calls` and the keys of _PASSED_ON.
Message = dict[str, Any]

USER, ASSISTANT, SYSTEM = "user", "assistant", "system"
PROMPT_ROLES = (USER, "tool")
THINKING_START, THINKING_END = "<think>", "</think>"
_CALLING_ROLES = ("function_call", "tool_call")  # The text of such a turn is its calls, as JSON.
_CALL_PARTS, _REASONING_PARTS = ("tool_call", "tool_use"), ("reasoning", "thinking")
_ROLES = {
    **dict.fromkeys(("user", "human"), USER),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "ipython"), "tool"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot"), ASSISTANT),
    **dict.fromkeys(_CALLING_ROLES, ASSISTANT),
    **dict.fromkeys(("system", "developer"), SYSTEM),
    "tool_response": "tool",
}
_REASONING = ("reasoning_content", "reasoning", "thinking")
_PASSED_ON = ("name", "tool_call_id", *_REASONING)
_TURN_KEYS = ("from", "role", "tool_calls", "function_call", *_PASSED_ON)
_TEXT_OF_A_PART = ("value", "content", "thinking", "reasoning", "refusal")
_ARGUMENT_KEYS = ("arguments", "parameters", "input")  # OpenAI's, Llama's and Anthropic's.
_MEDIA = ("image", "audio", "video", "file", "document")


class UnusableRecord(Exception):
    """Says that a record cannot be counted. Its arguments are a `BadRecord`'s kind and detail."""


@dataclass
class RecordNotes:
    """What is noticed while one record is read.

    Attributes:
        oddities: Each kind of thing that is suspect but leaves the record usable, with an example,
            or "" where that would add nothing.
        uncounted: The names of the fields that hold text which is not counted.
    """

    oddities: dict[str, str] = field(default_factory=dict)
    uncounted: set[str] = field(default_factory=set)

    def note_uncounted(
        self, fields: dict[str, Any], used: Collection[str], label: str = "{}"
    ) -> None:
        """Records which of `fields` hold text that the token counts leave out.

        Those are the fields with any text whose keys are not in `used`. `label` is a format string
        that turns a field's key into its name in the report.
        """
        for key, value in fields.items():
            if key not in used and _has_text(value):
                self.uncounted.add(label.format(quote_or_withhold(str(key))))


def to_messages(turns: list[Any], notes: RecordNotes) -> list[Message]:
    """Converts a dataset's list of turns into chat messages.

    A turn that is only a call joins the response before it, since ms-swift gives each of several
    parallel calls a turn. Raises UnusableRecord if a turn is malformed.
    """
    messages: list[Message] = []
    for turn in turns:
        message = _to_message(turn, notes)
        is_only_a_call = "tool_calls" in message and not message["content"]
        follows_response = is_only_a_call and messages and messages[-1]["role"] == ASSISTANT
        if follows_response and (turn.get("from") or turn["role"]) in _CALLING_ROLES:
            messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])
        else:
            messages.append(message)
    return messages


def _to_message(turn: Any, notes: RecordNotes) -> Message:
    """Converts one turn of a dataset, such as `{"from": "gpt", "value": ...}`, into a chat message.

    The message has a standard role, its content as one string, and parsed tool calls. An unknown
    role is kept as it is written. Such a role, and any unknown field that holds text, is recorded
    in `notes`. Raises UnusableRecord if the turn has no role or no usable content.
    """
    if not isinstance(turn, dict):
        raise UnusableRecord("turn that is not an object", excerpt(turn))
    written = turn.get("from") or turn.get("role")
    if not isinstance(written, str):
        raise UnusableRecord("turn with no role", f"has {excerpt([*turn])}")
    role = _ROLES.get(speaker := written.strip().lower())
    if role is None:
        notes.oddities.setdefault("unknown role", excerpt(written))
    text_key = "value" if turn.get("content") is None else "content"
    content = turn.get(text_key)
    message: Message = {"role": role or written}
    if calls := turn.get("tool_calls") or turn.get("function_call"):
        message["tool_calls"] = _to_tool_calls(calls)
        content = content or ""
    elif speaker in _CALLING_ROLES:
        content = _move_calls_in_text(content, message)
    if role == ASSISTANT and isinstance(content, list):
        content = _move_calls_and_reasoning(content, message, notes)
    message["content"] = to_text(content, notes)
    if len(turn) > 2:
        message |= {key: turn[key] for key in _PASSED_ON if isinstance(turn.get(key), str)}
        notes.note_uncounted(turn, (text_key, *_TURN_KEYS), "{} (of a turn)")
    return message


def to_text(content: Any, notes: RecordNotes) -> str:
    """Returns a chat turn's content as one string, joining its parts if it is a list of them.

    A part with no text, such as an image, adds a warning to `notes`. Raises UnusableRecord if the
    content is None, or is neither text nor parts.
    """
    if isinstance(content, str):
        return content
    if content is None:
        raise UnusableRecord("missing or null text", "")
    parts = [content] if isinstance(content, dict) and "type" in content else content
    if not isinstance(parts, list) or not all(isinstance(part, str | dict) for part in parts):
        raise UnusableRecord("text that is not a string", excerpt(content))
    return "".join(part if isinstance(part, str) else _text_of_part(part, notes) for part in parts)


def counted_text(message: Message) -> str:
    """Returns a message's reasoning, content and tool calls as one text, to count its tokens."""
    if len(message) == 2:
        return message["content"]
    reasoning = dict.fromkeys(map(message.get, _REASONING))  # Servers repeat it under two names.
    calls = (_as_json(call["function"]) for call in message.get("tool_calls", ()))
    return "\n".join(filter(None, [*reasoning, message["content"], *calls]))


def parse_if_json(value: Any) -> Any:
    """Returns the value that a string of JSON encodes, and any other value as it is.

    Tables and APIs often keep nested data as JSON text.
    """
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def excerpt(value: object) -> str:
    """Returns the first 80 characters of a value's repr, for a report about a dataset.

    Datasets may be private, so this gives "(withheld)" outside an `allow_quoting(True)` block.
    """
    return quote_or_withhold(repr(value)[:80])


def _move_calls_in_text(content: Any, message: Message) -> Any:
    """Moves the calls that a `function_call` turn holds into `message`, and returns the rest.

    The rest is any thinking block before the calls. Content that holds no calls is returned whole.
    """
    thinking, calls = "", content
    if isinstance(content, str):
        before, end, after = content.partition(THINKING_END)
        if end and before.lstrip().startswith(THINKING_START):
            thinking, calls = before + end, after
    try:
        found = _to_tool_calls(calls)
    except UnusableRecord:
        return content
    if found:
        message["tool_calls"] = found
    return thinking if found else content


def _move_calls_and_reasoning(parts: list[Any], message: Message, notes: RecordNotes) -> list[Any]:
    """Moves the parts of a response that are calls or reasoning into `message`; returns the others.

    Raises UnusableRecord if a call names no function.
    """
    others = []
    for part in parts:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind in _CALL_PARTS:
            message.setdefault("tool_calls", []).extend(_to_tool_calls(part.get("value") or part))
        elif kind in _REASONING_PARTS:
            earlier = message.get("reasoning_content", "")
            message["reasoning_content"] = earlier + _text_of_part(part, notes)
        else:
            others.append(part)
    return others


def _text_of_part(part: dict[str, Any], notes: RecordNotes) -> str:
    """Returns the text of one part of a turn's content, such as `{"type": "text", "text": ...}`.

    A part with no text, such as an image, gives "" and adds a warning to `notes`.
    """
    kind = str(part.get("type"))
    # The value of an image or a sound is its address.
    keys = ("text",) if any(word in kind for word in _MEDIA) else ("text", *_TEXT_OF_A_PART)
    texts = [part[key] for key in keys if isinstance(part.get(key), str | list)]
    if not texts:
        notes.oddities.setdefault("parts that are not text, and are not counted", excerpt(kind))
    return to_text(next(filter(None, texts), ""), notes)


def _to_tool_calls(calls: Any) -> list[dict[str, Any]]:
    """Converts one tool call or a list of them, which may be JSON text, to OpenAI's form."""
    calls = parse_if_json(calls)
    return [*map(_to_tool_call, calls if isinstance(calls, list) else [calls])]


def _to_tool_call(call: Any) -> dict[str, Any]:
    """Converts a tool call to OpenAI's form, with its arguments parsed if they are JSON text.

    Raises UnusableRecord if the call names no function.
    """
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UnusableRecord("tool call with no name", excerpt(call))
    arguments = next(filter(None, map(function.get, _ARGUMENT_KEYS)), None)
    named = {"name": function["name"], "arguments": parse_if_json(arguments) or {}}
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": named}


def _as_json(call: dict[str, Any]) -> str:
    """Returns a tool call's name and arguments as JSON text, for counting its tokens."""
    return json.dumps(call, ensure_ascii=False, default=str)


def _has_text(value: Any) -> bool:
    """Tells whether a value is a string that is not empty, or holds one at any depth."""
    if isinstance(value, dict | list):
        return any(map(_has_text, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and value != ""
