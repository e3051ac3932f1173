"""Keeps the values of a recipe's `${NAME}` variables out of what is reported and stored."""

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
    """Returns the environment's value of each `${NAME}` that occurs in `written`, by name.

    `written` is a recipe's parsed YAML before expansion, or a part of it. Variables that are
    escaped, unset or empty are left out.
    """
    found = VARIABLE.findall(json.dumps(written, default=str))
    return {name: value for escaped, name in found if not escaped and (value := os.getenv(name))}


def hide_values(text: str, variables: Variables) -> str:
    """Returns `text` with `${NAME}` in place of each whole occurrence of a variable's value.

    A value of fewer than four characters is replaced only where it stands alone. This is meant for
    weightship's own messages. For another program's output, which may cut or wrap a value, use
    `make_quotable`.
    """
    return _replace_occurrences(text, variables, _whole_occurrences)


def make_quotable(text: str, variables: Variables) -> str:
    """Removes secrets from another program's output, so that an error message may quote it.

    The value of each of `variables` becomes `${NAME}`, as does any word or six consecutive
    characters of it. The passwords of URLs are hidden.
    """
    return redacted(_replace_occurrences(text, variables, _partial_occurrences))


@contextlib.contextmanager
def hiding_values_in_errors(variables: Variables) -> Iterator[None]:
    """Replaces the variables' values by `${NAME}` in any weightship error that leaves the block.

    Values of fewer than four characters are left alone, since hiding a 1 would hide an exit status
    too.
    """
    # A value such as 1 would hide an exit status. Quoted output is already cleaned.
    variables = {k: v for k, v in variables.items() if len(v) >= _MIN_LENGTH_WITHIN_A_WORD}
    try:
        yield
    except Error as error:
        if (message := hide_values(str(error), variables)) == str(error):
            raise
        # Without the cause, which a traceback would print with the values in it.
        raise type(error)(message) from None


def _replace_occurrences(
    text: str, variables: Variables, occurrences: Callable[[str, str], Spans]
) -> str:
    """Returns `text` with `${NAME}` in place of the value of each of `variables`.

    `occurrences(value, text)` yields the spans to replace. Where two variables' spans overlap, the
    variable with the longer value wins.
    """
    owners: list[str | None] = [None] * len(text)
    for name, value in sorted(variables.items(), key=lambda item: len(item[1])):
        for start, end in occurrences(value, text):
            owners[start:end] = [name] * (end - start)
    runs = itertools.groupby(zip(owners, text, strict=True), key=lambda pair: pair[0])
    return "".join(
        f"${{{name}}}" if name else "".join(character for _, character in run) for name, run in runs
    )


def _whole_occurrences(value: str, text: str) -> Spans:
    """Yields the start and end of each occurrence of `value` in `text`.

    A value of fewer than four characters counts only where no letter or digit touches it. A
    trailing slash of `value` is ignored.
    """
    value = value.rstrip("/") or value  # A path may have lost its trailing slash by now.
    pattern = re.escape(value)
    if len(value) < _MIN_LENGTH_WITHIN_A_WORD:
        pattern = rf"(?<![^\W_]){pattern}(?![^\W_])"
    return (found.span() for found in re.finditer(pattern, text))


def _partial_occurrences(value: str, text: str) -> Spans:
    """Yields the spans of `text` that show `value`, a word of it, or six consecutive characters."""
    # A command that is one string is split into words after its variables are expanded.
    for word in {value, *re.findall(r"""[^\s'"\\]+""", value)}:
        yield from _whole_occurrences(word, text)
    runs = {value[start : start + _RUN_LENGTH] for start in range(len(value) - _RUN_LENGTH + 1)}
    for start in range(len(text)):
        if text[start : start + _RUN_LENGTH] in runs:
            yield start, start + _RUN_LENGTH
