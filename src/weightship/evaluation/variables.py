"""Keeps the values of a recipe's `${NAME}` variables out of what the gate reports and stores."""

import contextlib
import itertools
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from weightship.errors import Error
from weightship.recipe.loading import VARIABLE
from weightship.redaction import redacted

# A program may wrap, cut or escape a value, so any run of this many of its characters is hidden.
_RUN_LENGTH = 6
# A shorter value is hidden only where it stands alone, or a value of 1 would spoil every number.
_MIN_LENGTH_WITHIN_A_WORD = 4

Variables = Mapping[str, str]
Spans = Iterator[tuple[int, int]]


def variables_in(written: Any) -> Variables:
    """Returns the name and value of each variable in a recipe as written, or in a part of one."""
    found = VARIABLE.findall(json.dumps(written, default=str))
    return {name: value for escaped, name in found if not escaped and (value := os.getenv(name))}


def unexpanded(text: str, variables: Variables) -> str:
    """Returns our own text with `${NAME}` in place of each variable's value."""
    return _replaced(text, variables, _whole_occurrences)


def quotable(text: str, variables: Variables) -> str:
    """Returns another program's text without any part of a value, or the password of a URL."""
    return redacted(_replaced(text, variables, _partial_occurrences))


@contextlib.contextmanager
def unexpanded_in_errors(variables: Variables) -> Iterator[None]:
    """Makes the errors of the block name the variables, and not their values."""
    # A value such as 1 would hide an exit status. What an error quotes has been through `quotable`.
    variables = {k: v for k, v in variables.items() if len(v) >= _MIN_LENGTH_WITHIN_A_WORD}
    try:
        yield
    except Error as error:
        if (message := unexpanded(str(error), variables)) == str(error):
            raise
        # Without the cause, which a traceback would print with the values in it.
        raise type(error)(message) from None


def _replaced(text: str, variables: Variables, occurrences: Callable[[str, str], Spans]) -> str:
    owners: list[str | None] = [None] * len(text)
    for name, value in sorted(variables.items(), key=lambda item: len(item[1])):
        for start, end in occurrences(value, text):
            owners[start:end] = [name] * (end - start)
    runs = itertools.groupby(zip(owners, text, strict=True), key=lambda pair: pair[0])
    return "".join(
        f"${{{name}}}" if name else "".join(character for _, character in run) for name, run in runs
    )


def _whole_occurrences(value: str, text: str) -> Spans:
    value = value.rstrip("/") or value  # A path has been normalised since.
    pattern = re.escape(value)
    if len(value) < _MIN_LENGTH_WITHIN_A_WORD:
        pattern = rf"(?<![^\W_]){pattern}(?![^\W_])"
    return (found.span() for found in re.finditer(pattern, text))


def _partial_occurrences(value: str, text: str) -> Spans:
    # A command that is one string is split into words after its variables are expanded.
    for word in {value, *re.findall(r"""[^\s'"\\]+""", value)}:
        yield from _whole_occurrences(word, text)
    runs = {value[start : start + _RUN_LENGTH] for start in range(len(value) - _RUN_LENGTH + 1)}
    for start in range(len(text)):
        if text[start : start + _RUN_LENGTH] in runs:
            yield start, start + _RUN_LENGTH
