"""Learns from a chat template how its model writes tool calls, and reads the calls in a reply.

The template is given some made-up calls, and the text around them becomes a `response_template`
for transformers' `parse_response`. Four syntaxes are tried, and one counts only if it reads those
calls back. So no list of model families is needed, and two models with one template are read alike.
A `response_template` that comes with a tokenizer is not used, since its regexes have no limits.

A reply is no longer than the model's context, and one nested beyond Python's limit has no calls.
"""

import contextlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from transformers.utils.chat_parsing import parse_response

from weightship.chat_templates import ChatRejected, render_chat
from weightship.datasets.layouts import common_length
from weightship.datasets.messages import ASSISTANT, THINKING_END, THINKING_START, USER, Message
from weightship.metrics.tool_calls.judging import Call

# Templates are compared in pieces: a tag, a word or one other character. Whitespace does not count.
_TAG = re.compile(r"<[^<>\n]{1,64}>|\[[A-Z_/]+\]")
_PIECE = re.compile(rf"{_TAG.pattern}|\w+|\S")
_NAME = r"""\s*(?P<name>[^\s<>\[\](){}"',]+)"""

_NAMES = ("first_probe", "second_probe")
_TEXT_KEY, _TEXT, _NUMBER_KEY, _NUMBER = "key_one", "some words", "key_two", 7391
_ARGUMENTS = {_TEXT_KEY: _TEXT, _NUMBER_KEY: _NUMBER}
_SCHEMA = {
    "type": "object",
    "properties": {
        _TEXT_KEY: {"type": "string", "description": "A text."},
        _NUMBER_KEY: {"type": "integer", "description": "A number."},
    },
    "required": [*_ARGUMENTS],
}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A.", "parameters": _SCHEMA}}
    for name in _NAMES
]
_QUESTION = {"role": USER, "content": "Go on."}
_ANSWER, _THOUGHT = "\ue000", "\ue001"  # From Unicode's private use area, so in no template.
_PLAIN_RESPONSE = {"role": ASSISTANT, "content": _ANSWER}

# Where a call lies in a text: its first position, and the first after it.
_Span = tuple[int, int]
# A field of a `response_template`, with an `open_pattern` for what follows a call's opening.
_Field = dict[str, Any]


@dataclass(frozen=True)
class CallForm:
    """The way in which one chat template writes tool calls.

    Attributes:
        opening: A regex for what precedes each call, or each list of calls. It may be empty.
        closing: A regex for what follows it. It may be empty.
        field: How `parse_response` reads what lies between the two.
        thinking_end: The text that ends the model's reasoning.
        stops: The texts at which a reply ends.
    """

    opening: str
    closing: str
    field: _Field
    thinking_end: str
    stops: tuple[str, ...]

    def read(self, reply: str, tools: Sequence[Any]) -> list[Call]:
        """Returns the calls that `reply` makes after its reasoning, or none if one is malformed.

        `tools` give the types of arguments, in a syntax that writes all values as bare text.
        """
        thinking, end, answer = _until_stop(reply, self.stops).partition(self.thinking_end)
        if not end and thinking.lstrip().startswith(THINKING_START):
            return []
        text = answer if end else thinking
        field: _Field = self.field | {"repeats": True}
        field["open_pattern"] = self.opening + field["open_pattern"]
        if self.closing or self.opening:
            field["close_pattern"] = self.closing or f"(?={self.opening})"
        template = {"start_anchor": _ANSWER, "fields": {"calls": field}}
        # In the other syntaxes, "7" for a number is the model's mistake, and must stay one.
        typing = list(tools) if field["content"] == "xml-inline" else None
        try:
            regions = parse_response(text, template, prefix="", tools=typing).get("calls", [])
        except (ValueError, KeyError, RecursionError):
            return []
        # transformers skips a call whose start is garbled, and accepts one that is never closed.
        opened = len(re.findall(self.opening, text)) if self.opening else 0
        if opened > len(regions) or len(re.findall(self.closing, text)) < len(regions):
            return []
        calls = [call for each in regions for call in (each if isinstance(each, list) else [each])]
        return [call["function"] for call in calls]


def takes_tools(tokenizer: Any) -> bool:
    """Tells whether the tokenizer has a chat template that tells the model of its tools."""
    try:
        prompt = render_chat(tokenizer, [_QUESTION], tools=_TOOLS, add_generation_prompt=True)
    except ChatRejected:
        return False
    return _NAMES[0] in prompt


def find_call_form(tokenizer: Any, stops: Sequence[str]) -> CallForm | None:
    """Returns the form of tool calls in the tokenizer's chat template, or None if it is unknown.

    `stops` are the texts at which the model's replies end.
    """
    samples = {
        names: _until_stop(_written_calls(tokenizer, names), stops)
        for names in (_NAMES[:1], _NAMES[1:], _NAMES)
    }
    if _NAMES[1] not in samples[_NAMES]:  # Some templates take only one call in a turn.
        del samples[_NAMES]
    names = max(samples, key=len)
    text = samples[names]
    thinking_end = _find_thinking_end(tokenizer, text)
    for syntax in (_json_call, _python_calls, _name_and_json, _name_and_tags):
        with contextlib.suppress(ValueError):  # The text is not in this syntax.
            spans, fields = zip(*(syntax(text, name) for name in names), strict=True)
            opening, closing = _delimiters(text, spans[0], spans[-1])
            form = CallForm(opening, closing, fields[0], thinking_end, tuple(stops))
            if all(form.read(said, _TOOLS) == _probes(each) for each, said in samples.items()):
                return form
    return None


def split_at_response(
    tokenizer: Any, before: list[Message], response: Message, tools: list[Any]
) -> tuple[str, str]:
    """Renders a chat that ends with `response`, and splits it where a plain text would differ.

    So the first part holds all that the template writes before any response, such as an empty
    thinking block. Raises ChatRejected if the template refuses the chat.
    """
    whole = render_chat(tokenizer, [*before, response], tools=tools)
    plain = render_chat(tokenizer, [*before, _PLAIN_RESPONSE], tools=tools)
    pieces = list(_PIECE.finditer(whole))
    shared = common_length([piece[0] for piece in pieces], _PIECE.findall(plain))
    start = pieces[shared].start() if shared < len(pieces) else len(whole)
    return whole[:start], whole[start:]


def _probes(names: Sequence[str]) -> list[Call]:
    """Returns a made-up call to each of the functions `names`."""
    return [{"name": name, "arguments": _ARGUMENTS} for name in names]


def _written_calls(tokenizer: Any, names: Sequence[str], **fields: str) -> str:
    """Returns what the template writes for made-up calls to `names`, or "" if it refuses them.

    `fields` are further fields of the response.
    """
    calls = [
        {"id": f"call{number:05}", "type": "function", "function": call}
        for number, call in enumerate(_probes(names))
    ]
    response = {"role": ASSISTANT, "content": "", "tool_calls": calls, **fields}
    try:
        return split_at_response(tokenizer, [_QUESTION], response, _TOOLS)[1]
    except ChatRejected:
        return ""


def _find_thinking_end(tokenizer: Any, calls: str) -> str:
    """Returns the tag that the template writes after a response's reasoning, or else `</think>`.

    A tag does not count if it is also in `calls`, the text of calls with no reasoning.
    """
    text = _written_calls(tokenizer, _NAMES[:1], reasoning_content=_THOUGHT, thinking=_THOUGHT)
    tag = _TAG.match(text.partition(_THOUGHT)[2].lstrip())
    return tag[0] if tag and tag[0] not in calls else THINKING_END


def _until_stop(text: str, stops: Sequence[str]) -> str:
    """Returns the part of `text` before the first of `stops` in it."""
    return text[: min((text.index(stop) for stop in stops if stop in text), default=len(text))]


def _delimiters(text: str, first: _Span, last: _Span) -> tuple[str, str]:
    """Returns regexes for the pieces of `text` that precede both of two calls, and follow both.

    The two spans are equal if there is one call, or one list of calls.
    """
    opening = _common_end(text[: first[0]], text[: last[0]])
    if first == last:  # What comes before the last tag may be a block that the model fills.
        tags = [number for number, piece in enumerate(opening) if _TAG.fullmatch(piece)]
        opening = opening[max(tags, default=0) :]
    after, after_last = _PIECE.findall(text[first[1] :]), _PIECE.findall(text[last[1] :])
    return _pattern(opening), _pattern(after[: common_length(after, after_last)])


def _common_end(one: str, other: str) -> list[str]:
    """Returns the pieces with which both texts end."""
    pieces = _PIECE.findall(one)
    return pieces[len(pieces) - common_length(pieces[::-1], _PIECE.findall(other)[::-1]) :]


def _pattern(pieces: Sequence[str]) -> str:
    """Returns a regex for these pieces in a row, with any whitespace between them."""
    return r"\s*".join(map(re.escape, pieces))


def _field(start: str, content: str, name: str, arguments: str, **settings: Any) -> _Field:
    """Returns a field for calls that begin as the regex `start`, and that parser `content` reads.

    `name` and `arguments` are the paths to those parts of a call in what is parsed.
    """
    call = {"function": {"name": f"{{{name}}}", "arguments": f"{{{arguments}}}"}}
    return {"open_pattern": start, "content": content, "transform": call, **settings}


def _json_call(text: str, name: str) -> tuple[_Span, _Field]:
    """Describes a call that is a JSON object, alone or in a list, as in Hermes, Llama and Mistral.

    Like the other syntaxes, it finds the made-up call to `name` in `text`, or raises ValueError.
    """
    for bracket in re.finditer(r"[\[{]", text):
        with contextlib.suppress(ValueError):
            value, end = json.JSONDecoder().raw_decode(text, bracket.start())
            if name in text[bracket.start() : end]:
                break
    else:
        raise ValueError
    is_list = isinstance(value, list)
    call, root = (value[0], "") if is_list else (value, "content.")
    paths = (_path_to(call, _NAMES.__contains__), _path_to(call, lambda each: each == _ARGUMENTS))
    if not all(paths):
        raise ValueError
    start = rf"\s*(?={re.escape(bracket[0])})"
    field = _field(start, "json", root + paths[0], root + paths[1], transform_each=is_list)
    return (bracket.start(), end), field


def _path_to(value: Any, is_wanted: Callable[[Any], bool]) -> str:
    """Returns the dotted keys that lead to the wanted value in nested dicts, or "" if none do."""
    for key, inner in value.items() if isinstance(value, dict) else ():
        if is_wanted(inner):
            return key
        if rest := _path_to(inner, is_wanted):
            return f"{key}.{rest}"
    return ""


def _python_calls(text: str, name: str) -> tuple[_Span, _Field]:
    """Describes calls that are a Python list, as in LFM2: `[f(a="b"), g()]`."""
    start = text.rindex("[", 0, text.index(f"{name}("))
    end = text.index("]", text.rindex(str(_NUMBER))) + 1
    field = _field(r"\s*(?=\[)", "python-call-list", "name", "arguments", transform_each=True)
    return (start, end), field


def _name_and_json(text: str, name: str) -> tuple[_Span, _Field]:
    """Describes a call that is a name and then an object, as in Gemma 4 and the later Mistrals."""
    start, key = _name_and_first_key(text, name)
    brace, value = text.rindex("{", start, key), text.index(_TEXT, key)
    # Before its last piece, a header may hold an id or a channel, which vary.
    last = _PIECE.findall(text[start + len(name) : brace])[-1:]
    header = rf"[^{{}}]*?{_pattern(last)}" if last else ""
    quote = text[key:value].partition(":")[2].strip()
    dialect = {} if quote == '"' else {"string_delims": [[quote, quote]], "unquoted_keys": True}
    field = _field(rf"{_NAME}{header}\s*(?=\{{)", "json", "name", "content", content_args=dialect)
    return (start, text.index("}", value) + 1), field


def _name_and_tags(text: str, name: str) -> tuple[_Span, _Field]:
    """Describes a call that is a name and then tags around each argument, as in GLM and Qwen3.5."""
    start, key = _name_and_first_key(text, name)
    value, next_key = text.index(_TEXT, key), text.index(_NUMBER_KEY, key)
    number = text.index(str(_NUMBER), next_key)
    between = text[value + len(_TEXT) : next_key]
    key_start = _common_end(text[start + len(name) : key], between)
    value_end = _PIECE.findall(between)[: -len(key_start)]
    if not value_end:
        raise ValueError
    before_text = text[key + len(_TEXT_KEY) : value]
    before_number = text[next_key + len(_NUMBER_KEY) : number]
    # A tag may say of which type its value is.
    pairs = zip(_PIECE.findall(before_text), _PIECE.findall(before_number), strict=True)
    key_end = r"\s*".join(re.escape(one) if one == other else r"\w+" for one, other in pairs)
    # Only the template's own line breaks are taken off a value, which may be code.
    lead = r"\n?" if before_text.endswith("\n") else ""
    trail = r"\n?" if between.startswith("\n") else ""
    pattern = rf"{_pattern(key_start)}(?P<key>[^<>]+?){key_end}{lead}(?P<value>.*?){trail}"
    tags = {"tag_pattern": pattern + _pattern(value_end)}
    closed = re.compile(_pattern(value_end)).search(text, number)
    if closed is None:
        raise ValueError
    return (start, closed.end()), _field(_NAME, "xml-inline", "name", "content", content_args=tags)


def _name_and_first_key(text: str, name: str) -> tuple[int, int]:
    """Returns where `name` is last written before its arguments, and where their first key is."""
    key = text.index(_TEXT_KEY, text.index(name))
    return text.rindex(name, 0, key), key
