"""Finds the text of a response that a chat template leaves out or changes."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from weightship.datasets.messages import Message, counted_text

# Templates take inline reasoning apart at these tags, and put their own whitespace around it.
_REASONING_TAGS = re.compile(r"(</?think>)")
_WORDS = re.compile(r"\w+")


@dataclass(frozen=True)
class HiddenText:
    """What a rendered turn lacks of its response. Equal values mean that the same text is missing.

    Attributes:
        size: How many bytes are missing.
        places: For each piece that is not there as written, its number and those of its missing
            words. Empty if the response is whole.
        is_everything: Whether not a word of the response is there.
    """

    size: int
    places: tuple[tuple[int, ...], ...]
    is_everything: bool


def hidden_text(response: Message, rendered: str, prompt: str) -> HiddenText:
    """Compares a response with `rendered`, which is what the template puts after `prompt`."""
    pieces = list(_pieces(response))
    missing = []
    # The longest first, and each use is struck out, so that no piece is found inside another.
    for number, spellings in sorted(enumerate(pieces), key=lambda each: -len(each[1][0])):
        is_prefilled = spellings == ("<think>",) and prompt.rstrip().endswith("<think>")
        if found := next((spelling for spelling in spellings if spelling in rendered), None):
            rendered = rendered.replace(found, "\0", 1)
        elif not is_prefilled:
            missing.append(number)
    left = Counter(_WORDS.findall(rendered))
    size, places, is_everything = 0, [], len(missing) == len(pieces)
    for number in missing:
        piece, absent = pieces[number][0], []
        size += len(piece.encode())
        for place, word in enumerate(_WORDS.findall(piece)):
            if left[word]:
                left[word] -= 1
                size -= len(word.encode())
                is_everything = False
            else:
                absent.append(place)
        places.append((number, *absent))
    return HiddenText(size, tuple(places), is_everything)


def _pieces(response: Message) -> Iterator[tuple[str, ...]]:
    """Yields each part that a template must show, in every spelling that means the same."""
    text_alone = response | {"tool_calls": ()}
    for text in (counted_text(text_alone | {"content": ""}), response["content"]):
        yield from ((piece,) for piece in map(str.strip, _REASONING_TAGS.split(text)) if piece)
    for call in response.get("tool_calls", ()):
        for value in _leaves([call["function"]["name"], call["function"]["arguments"]]):
            if spellings := _spellings(value):
                yield spellings


def _leaves(value: Any) -> Iterator[Any]:
    """Yields the keys and values of a tool call. Each template has its own syntax around them."""
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            pending += [*value, *value.values()]
        elif isinstance(value, list):
            pending += value
        elif value is not None:  # Parquet fills in a null for each key that another record has.
            yield value


def _spellings(value: Any) -> tuple[str, ...]:
    """Returns a value as it stands, and as JSON and Python escape it."""
    if not isinstance(value, str):
        return str(value), json.dumps(value, default=str)
    if not (text := value.strip()):
        return ()
    quoted = (json.dumps(text, ensure_ascii=False), json.dumps(text), repr(text))
    return text, *(each[1:-1] for each in quoted)
