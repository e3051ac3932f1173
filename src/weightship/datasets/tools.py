"""Brings a chat's tool definitions and the ids of its calls into the form that templates take."""

import itertools
from collections import deque
from typing import Any

from weightship.datasets.messages import Message, parse_if_json

TOOL_KEYS = ("tools", "functions")  # The second is OpenAI's older name.


def take_tools(record: dict[str, Any]) -> list[Any] | None:
    """Removes a record's tool definitions, and returns them in OpenAI's form, or None."""
    for key in TOOL_KEYS:
        if isinstance(tools := parse_if_json(record.get(key)), list):
            del record[key]
            return [*map(_to_definition, tools)] or None
    return None


def add_call_ids(messages: list[Message]) -> None:
    """Gives an id to each tool call that has none, and to each result the id of its call.

    ShareGPT has no ids, but some templates need them. Results are taken to follow in the order of
    the calls.
    """
    numbers, unanswered = itertools.count(1), deque[str]()
    for message in messages:
        if calls := message.get("tool_calls"):
            # Mistral's templates take only nine letters and digits.
            unanswered = deque(call.setdefault("id", f"call{next(numbers):05}") for call in calls)
        elif unanswered and message["role"] == "tool":
            message.setdefault("tool_call_id", unanswered.popleft())


def without_nulls(value: Any) -> Any:
    """Returns a JSON value without the keys whose value is null, at any depth."""
    if isinstance(value, dict):
        return {key: without_nulls(each) for key, each in value.items() if each is not None}
    return [*map(without_nulls, value)] if isinstance(value, list) else value


def _to_definition(tool: Any) -> Any:
    """Wraps a bare function, as LLaMA-Factory and Anthropic write one, as OpenAI's tool."""
    tool = parse_if_json(tool)
    if not isinstance(tool, dict) or "name" not in tool or "function" in tool:
        return tool
    function = {
        "parameters" if key == "input_schema" else key: value
        for key, value in tool.items()
        if key != "type"
    }
    return {"type": "function", "function": function}
