"""Predicts the size of results that can be far larger than their operands.

Most results are measured once they exist. `"a" * 10**12` or `center(10**12)` would exhaust the
memory first, inside one call to C that nothing can interrupt.
"""

import re
from collections.abc import Callable, Sequence, Sized
from typing import Any

# Filters and methods whose result is as large as a number that they are given.
_SIZED_BY_NUMBER = frozenset("batch center ljust rjust round slice to_bytes zfill".split())
# Those that insert an argument, or that many spaces, at many places.
_INSERTING = frozenset("expandtabs indent join replace tojson translate wordwrap".split())
# Those whose subject is a pattern, with fields that have widths.
_FORMATTING = frozenset("% format format_map".split())
GROWING = _SIZED_BY_NUMBER | _INSERTING | _FORMATTING | {"*"}

_FIELD = re.compile(r"%(?:\([^()]*\))?[-+ #\d.*]*|\{[^{}]*")


def predicted_size(name: str, operands: Sequence[Any], size_of: Callable[[Any], int]) -> int:
    """Estimates the result of an operator, filter or method in GROWING. Its subject comes first."""
    subject, *arguments = operands
    number = max((abs(each) for each in operands if isinstance(each, int)), default=0)
    if name == "*":
        return number * sum(size_of(each) for each in operands if isinstance(each, Sized))
    if name in _SIZED_BY_NUMBER:
        return max((abs(each) for each in arguments if isinstance(each, int)), default=0)
    if name in _FORMATTING:
        return _formatted_size(subject, arguments, size_of) if isinstance(subject, str) else 0
    if name == "join":
        # The filter joins its subject, and the method its argument.
        separator, items = (subject, arguments[0]) if arguments else ("", subject)
        return max(_joined_size(separator, items, size_of), _joined_size(items, separator, size_of))
    if name == "replace" and len(operands) > 2 and all(isinstance(e, str) for e in operands[:3]):
        return subject.count(arguments[0]) * len(arguments[1])
    inserted = max((n if isinstance(n, int) else size_of(n) for n in arguments), default=0)
    places = subject.count("\n") + 1 if name == "indent" and isinstance(subject, str) else None
    return (places or size_of(subject)) * inserted


def _joined_size(separator: Any, items: Any, size_of: Callable[[Any], int]) -> int:
    is_join = isinstance(separator, (str, bytes)) and isinstance(items, Sized)
    return size_of(separator) * len(items) if is_join else 0


def _formatted_size(pattern: str, arguments: list[Any], size_of: Callable[[Any], int]) -> int:
    fields = _FIELD.findall(pattern)
    widths = sum(int(digits[:20]) for field in fields for digits in re.findall(r"[1-9]\d*", field))
    if any(field.endswith((":", "*", ">", "<", "^", ".")) for field in fields):
        # The width is an argument, as in `%*s` and `{:{}}`.
        given = [n for each in arguments for n in (each if isinstance(each, tuple) else [each])]
        widths += len(fields) * max((abs(n) for n in given if isinstance(n, int)), default=0)
    return widths + len(fields) * size_of(arguments)
