"""ShareGPT, OpenAI and Alpaca records as one kind of conversation, with what is odd about it."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from weightship.datasets.records import RECORD_KEYS, TURN_LISTS, Unparsed, read_records
from weightship.errors import InputError, listed
from weightship.storage.files import File
from weightship.storage.locate import absolute, locate

MAX_BAD_RECORDS_FIRST = 10_000  # A file that starts with more is taken to be no dataset.
PROMPTS, RESPONSE, SYSTEM = ("user", "tool"), "assistant", "system"
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "ipython"), "tool"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot"), RESPONSE),
    **dict.fromkeys(("function_call", "tool_call"), RESPONSE),
    **dict.fromkeys(("system", "developer"), SYSTEM),
    "tool_response": "tool",
}


@dataclass(frozen=True)
class Conversation:
    """A record that can be counted.

    Attributes:
        messages: The turns, as a chat template takes them.
        texts: What is counted for each turn: its text, and its tool calls as JSON.
        oddities: Each kind of oddity, with an example where that says more.
    """

    number: int
    messages: list[dict[str, Any]]
    texts: list[str]
    tools: list[Any] | None
    oddities: dict[str, str]


@dataclass(frozen=True)
class BadRecord:
    number: int
    kind: str
    detail: str


class _Unusable(Exception):
    """Its arguments are a bad record's kind and detail."""


def open_dataset(path: str) -> File:
    """Opens a path or URL. A missing file is never taken for a Hub id."""
    return locate(absolute(path, Path.cwd())).open()


def read_conversations(file: File) -> Iterator[Conversation | BadRecord]:
    """Every record, in order. A file with no usable one is refused before any is yielded."""
    records = itertools.starmap(_to_conversation, read_records(file))
    bad: list[BadRecord] = []
    for record in itertools.islice(records, MAX_BAD_RECORDS_FIRST):
        if isinstance(record, Conversation):
            return itertools.chain(bad, [record], records)
        bad.append(record)
    reasons = [f"record {one.number}: {one.kind}; {one.detail}".rstrip("; ") for one in bad[:3]]
    where = f" among its first {len(bad):,}" if len(bad) == MAX_BAD_RECORDS_FIRST else ""
    raise InputError(
        f"{file.label} has no usable record{where}.{listed(reasons)}\n"
        "It should hold ShareGPT, OpenAI or Alpaca records, as a JSON array, JSON Lines or Parquet."
    )


def _to_conversation(number: int, record: Any) -> Conversation | BadRecord:
    oddities: dict[str, str] = {}
    try:
        if isinstance(record, Unparsed):
            raise _Unusable("not valid JSON", record.why)
        if isinstance(record, list) and record:
            record = {"messages": record}
        if not isinstance(record, dict):
            raise _Unusable("not an object", _sample(record))
        turns = _turns(record)
        if record.get("system"):
            oddities["system text in a field of its own"] = ""
            turns = [{"role": SYSTEM, "content": record["system"]}, *turns]
        messages = [_message(turn, oddities) for turn in turns]
        texts = [_counted_text(message) for message in messages]
        "".join(texts).encode()
    except _Unusable as error:
        return BadRecord(number, *error.args)
    except UnicodeEncodeError as error:
        near = _sample(error.object[max(error.start - 20, 0) : error.start + 20])
        return BadRecord(number, "text that is not UTF-8, or a lone surrogate", near)
    except RecursionError:
        return BadRecord(number, "not valid JSON", "nested too deeply")
    oddities |= dict.fromkeys(_odd_order([message["role"] for message in messages]), "")
    if not all(text and not text.isspace() for text in texts):
        oddities["empty turn"] = ""
    tools = _parsed(record.get("tools"))
    return Conversation(
        number, messages, texts, tools if tools and isinstance(tools, list) else None, oddities
    )


def _turns(record: dict[str, Any]) -> list[Any]:
    for key in TURN_LISTS:
        if record.get(key) is not None:
            turns = _parsed(record[key])
            if not isinstance(turns, list):
                raise _Unusable("turns that are not a list", f"{key}: {_sample(turns)}")
            return turns
    if "instruction" not in record:
        raise _Unusable(f"none of the keys {', '.join(RECORD_KEYS)}", f"has {_sample([*record])}")
    history = _parsed(record.get("history")) or []
    if not isinstance(history, list) or any(type(p) is not list or len(p) != 2 for p in history):
        raise _Unusable("history that is not a list of pairs", _sample(history))
    parts = [_text(record["instruction"], {}), _text(record.get("input") or "", {})]
    response = record["output"] if "output" in record else record.get("response")
    return [
        {"role": role, "content": text}
        for pair in [*history, ["\n".join(filter(None, parts)), response]]
        for role, text in zip(("user", RESPONSE), pair, strict=True)
    ]


def _message(turn: Any, oddities: dict[str, str]) -> dict[str, Any]:
    if not isinstance(turn, dict):
        raise _Unusable("turn that is not an object", _sample(turn))
    written = turn.get("from") or turn.get("role")
    if not isinstance(written, str):
        raise _Unusable("turn with no role", f"has {_sample([*turn])}")
    role = _ROLES.get(written.strip().lower())
    if role is None:
        oddities.setdefault("unknown role", _sample(written))
    content = turn.get("value") if turn.get("content") is None else turn["content"]
    message: dict[str, Any] = {"role": role or written}
    if calls := turn.get("tool_calls") or turn.get("function_call"):
        calls = _parsed(calls)
        message["tool_calls"] = [*map(_tool_call, calls if isinstance(calls, list) else [calls])]
        content = content or ""
    message["content"] = _text(content, oddities)
    for key in ("name", "tool_call_id", "reasoning_content"):
        if isinstance(turn.get(key), str):
            message[key] = turn[key]
    return message


def _text(content: Any, oddities: dict[str, str]) -> str:
    if isinstance(content, str):
        return content
    if content is None:
        raise _Unusable("missing or null text", "")
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        raise _Unusable("text that is not a string", _sample(content))
    texts = [part["text"] for part in content if isinstance(part.get("text"), str)]
    if len(texts) < len(content):
        oddities["parts that are not text, and are not counted"] = ""
    return "".join(texts)


def _tool_call(call: Any) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise _Unusable("tool call with no name", _sample(call))
    named = {"name": function["name"], "arguments": _parsed(function.get("arguments")) or {}}
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": named}


def _counted_text(message: dict[str, Any]) -> str:
    if len(message) == 2:
        return message["content"]
    calls = (
        json.dumps(call["function"], ensure_ascii=False, default=str)
        for call in message.get("tool_calls", ())
    )
    return "\n".join(filter(None, [message.get("reasoning_content"), message["content"], *calls]))


def _odd_order(roles: list[str]) -> Iterator[str]:
    spoken = [role for role in roles if role in PROMPTS or role == RESPONSE]
    if SYSTEM in roles[1:]:
        yield "system turn after the start"
    if not spoken:
        yield "no prompt or response"
        return
    if spoken[0] == RESPONSE:
        yield "starts with a response"
    if spoken[-1] != RESPONSE:
        yield "ends without a response"
    # Parallel calls are answered by several tool turns.
    if any(one == other != "tool" for one, other in itertools.pairwise(spoken)):
        yield "same role twice in a row"


def _parsed(value: Any) -> Any:
    """Tables and APIs often keep nested data as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _sample(value: object) -> str:
    return repr(value)[:80]
