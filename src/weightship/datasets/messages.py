"""One turn of a dataset, as a chat template takes it and as it is counted."""

import json
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from weightship.datasets.quoting import quoted

Message = dict[str, Any]

USER, RESPONSE, SYSTEM = "user", "assistant", "system"
PROMPTS = (USER, "tool")
_ROLES = {
    **dict.fromkeys(("user", "human"), USER),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "ipython"), "tool"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot"), RESPONSE),
    **dict.fromkeys(("function_call", "tool_call"), RESPONSE),
    **dict.fromkeys(("system", "developer"), SYSTEM),
    "tool_response": "tool",
}
_REASONING = ("reasoning_content", "reasoning", "thinking")
_PASSED_ON = ("name", "tool_call_id", *_REASONING)
_TURN_KEYS = ("from", "role", "tool_calls", "function_call", *_PASSED_ON)
_TEXT_OF_A_PART = ("value", "content", "thinking", "reasoning", "refusal")
_MEDIA = ("image", "audio", "video", "file", "document")


class Unusable(Exception):
    """Its arguments are a bad record's kind and detail."""


@dataclass
class Notes:
    """What is noticed while one record is read.

    Attributes:
        oddities: Each kind of oddity, with an example where that says more.
        uncounted: The fields that hold text which is not counted.
    """

    oddities: dict[str, str] = field(default_factory=dict)
    uncounted: set[str] = field(default_factory=set)

    def leave_out(self, fields: dict[str, Any], used: Collection[str], label: str = "{}") -> None:
        for key, value in fields.items():
            if key not in used and _holds_text(value):
                self.uncounted.add(label.format(quoted(str(key))))


def to_message(turn: Any, notes: Notes) -> Message:
    if not isinstance(turn, dict):
        raise Unusable("turn that is not an object", sample(turn))
    written = turn.get("from") or turn.get("role")
    if not isinstance(written, str):
        raise Unusable("turn with no role", f"has {sample([*turn])}")
    role = _ROLES.get(written.strip().lower())
    if role is None:
        notes.oddities.setdefault("unknown role", sample(written))
    text_key = "value" if turn.get("content") is None else "content"
    content = turn.get(text_key)
    message: Message = {"role": role or written}
    if calls := turn.get("tool_calls") or turn.get("function_call"):
        calls = parsed(calls)
        message["tool_calls"] = [*map(_tool_call, calls if isinstance(calls, list) else [calls])]
        content = content or ""
    message["content"] = to_text(content, notes)
    if len(turn) > 2:
        message |= {key: turn[key] for key in _PASSED_ON if isinstance(turn.get(key), str)}
        notes.leave_out(turn, (text_key, *_TURN_KEYS), "{} (of a turn)")
    return message


def to_text(content: Any, notes: Notes) -> str:
    if isinstance(content, str):
        return content
    if content is None:
        raise Unusable("missing or null text", "")
    parts = [content] if isinstance(content, dict) and "type" in content else content
    if not isinstance(parts, list) or not all(isinstance(part, str | dict) for part in parts):
        raise Unusable("text that is not a string", sample(content))
    return "".join(part if isinstance(part, str) else _text_of(part, notes) for part in parts)


def counted_text(message: Message) -> str:
    """Its reasoning, its text, and its tool calls as JSON."""
    if len(message) == 2:
        return message["content"]
    reasoning = dict.fromkeys(map(message.get, _REASONING))  # Servers repeat it under two names.
    calls = (_as_json(call["function"]) for call in message.get("tool_calls", ()))
    return "\n".join(filter(None, [*reasoning, message["content"], *calls]))


def parsed(value: Any) -> Any:
    """Tables and APIs often keep nested data as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def sample(value: object) -> str:
    return quoted(repr(value)[:80])


def _text_of(part: dict[str, Any], notes: Notes) -> str:
    kind = str(part.get("type"))
    if kind == "tool_use":
        return _as_json({"name": part.get("name"), "arguments": part.get("input")})
    # The value of an image or a sound is its address.
    keys = ("text",) if any(word in kind for word in _MEDIA) else ("text", *_TEXT_OF_A_PART)
    texts = [part[key] for key in keys if isinstance(part.get(key), str | list)]
    if not texts:
        notes.oddities.setdefault("parts that are not text, and are not counted", sample(kind))
    return to_text(next(filter(None, texts), ""), notes)


def _tool_call(call: Any) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise Unusable("tool call with no name", sample(call))
    named = {"name": function["name"], "arguments": parsed(function.get("arguments")) or {}}
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": named}


def _as_json(call: dict[str, Any]) -> str:
    return json.dumps(call, ensure_ascii=False, default=str)


def _holds_text(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_text, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and value != ""
