"""The time and size that one rendering of a chat template may use.

`Budget` measures most values once they exist. But `"a" * 10**12` or `center(10**12)` would exhaust
the memory first, inside one call to C that nothing can interrupt. So `predicted_size` estimates
beforehand the results that can be far larger than their operands.
"""

import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence, Set, Sized, ValuesView
from typing import Any

from ..errors import InputError

MAX_SECONDS = 5
# Published templates scan the whole chat at each turn. So the time is doubled at this many turns,
# and grows with their square.
LONG_CHAT_TURNS = 500
# A template may build this many characters, and SIZE_FACTOR more for each one that it is given.
BASE_SIZE = 1 << 22
SIZE_FACTOR = 32
MAX_NUMBER_BITS = 4096

# Filters and methods whose result is as large as a number that they are given.
_SIZED_BY_NUMBER = frozenset("batch center ljust rjust round slice to_bytes zfill".split())
# Those that insert an argument, or that many spaces, at many positions.
_INSERTING = frozenset("expandtabs indent join replace tojson translate wordwrap".split())
# Those whose subject is a pattern, with fields that have widths.
_FORMATTING = frozenset("% format format_map".split())
GROWING = _SIZED_BY_NUMBER | _INSERTING | _FORMATTING | {"*"}

_FIELD = re.compile(r"%(?:\([^()]*\))?[-+ #\d.*]*|\{[^{}]*")


class TemplateOverLimit(InputError):
    """A chat template that does not end, or builds far more than it is given."""

    @classmethod
    def because(cls, reason: str) -> "TemplateOverLimit":
        """Returns the error for a `reason` that completes "The chat template", as in "loops"."""
        return cls(
            f"The chat template {reason}.\nMend the template, or name another with "
            "vocab.chat_template. `stats --no-chat-template` measures a dataset without one."
        )


class Budget:
    """Counts what one rendering uses, and raises TemplateOverLimit at a limit."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        """Sets one rendering's time and size limits, which grow with the template's `variables`."""
        # Sizes by id(), so that a message is measured once however often a template gathers it in
        # lists. The variables outlive the rendering, so no id is used again.
        self._given_sizes: dict[int, int] = {}
        self._max_size = BASE_SIZE + SIZE_FACTOR * self._measure_given(variables)
        self._written = 0
        turns = len(variables.get("messages", ()))
        self._max_seconds = MAX_SECONDS * (1 + (turns / LONG_CHAT_TURNS) ** 2)
        self._started = time.thread_time()
        self._next_check = time.monotonic() + MAX_SECONDS

    def check_time(self) -> None:
        """Raises TemplateOverLimit if the rendering has used up its time.

        It counts this thread's processor time, so that a busy machine fails no template.
        """
        if time.monotonic() < self._next_check:  # This clock is the cheaper one to read.
            return
        left = self._max_seconds - (time.thread_time() - self._started)
        if left <= 0:
            raise TemplateOverLimit.because(
                f"did not finish one conversation in {self._max_seconds:.0f} seconds, "
                "so it probably loops"
            )
        self._next_check = time.monotonic() + left

    def check_size(self, size: int) -> None:
        """Raises TemplateOverLimit if `size` characters are more than this rendering may build."""
        if size > self._max_size:
            raise TemplateOverLimit.because(
                f"builds more than {self._max_size:,} characters for one conversation"
            )

    def check_bits(self, bits: int) -> None:
        """Raises TemplateOverLimit if `bits`, the size of a template's integer, is over 4,096."""
        if bits > MAX_NUMBER_BITS:
            raise TemplateOverLimit.because(f"computes a number of over {MAX_NUMBER_BITS:,} bits")

    def check_value(self, value: Any) -> Any:
        """Returns a value that a template computed, after checking the limits on size and time.

        Raises TemplateOverLimit if `value` is too large, or if the rendering has taken too long.
        """
        self.check_time()
        if isinstance(value, str):
            self.check_size(len(value))
        elif isinstance(value, int):
            self.check_bits(value.bit_length())
        else:
            self.check_size(self.size_of(value))
        return value

    def check_items(self, items: Iterator[Any]) -> Iterator[Any]:
        """Yields the items of a lazy Jinja filter such as `map`, within the template's limits.

        Raises TemplateOverLimit once they are too large in total, or the time is used up.
        """
        size = 0
        for item in items:
            size += 1 + self.size_of(item)
            self.check_size(size)
            self.check_time()
            yield item

    def count_output(self, value: Any) -> Any:
        """Returns `value`, after adding its size to the total that the template has printed.

        Raises TemplateOverLimit if the total is over the limit.
        """
        self._written += self.size_of(value)
        self.check_size(self._written)
        return value

    def size_of(self, value: Any) -> int:
        """Estimates how many characters `value` would take if it were printed.

        An item that a container holds several times is counted each time. A number, or any other
        value that is neither text nor a container, counts as 1.
        """
        if isinstance(value, (str, bytes)):
            return len(value)
        if known := self._given_sizes.get(id(value)):
            return known
        if not (items := _items(value)):
            return 1
        self.check_time()
        return len(items) + sum(map(self.size_of, items))

    def _measure_given(self, value: Any) -> int:
        """Returns the rough size in characters of a variable that was passed to the template.

        The size of each list or dict inside it is cached, for `size_of`.
        """
        if isinstance(value, str):
            return len(value)
        if not (items := _items(value)):
            return 1
        size = self._given_sizes[id(value)] = len(items) + sum(map(self._measure_given, items))
        return size


def predicted_size(name: str, operands: Sequence[Any], size_of: Callable[[Any], int]) -> int:
    """Estimates how large a Jinja operation's result will be, in characters or items, in advance.

    Args:
        name: An operator, filter or method whose result can far outgrow its operands, such as `*`,
            `center` or `join`. GROWING lists them.
        operands: The value that it applies to, and then its arguments.
        size_of: Measures an operand.
    """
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
    positions = subject.count("\n") + 1 if name == "indent" and isinstance(subject, str) else None
    return (positions or size_of(subject)) * inserted


def _items(value: Any) -> list[Any] | tuple[Any, ...]:
    """Returns the items of a list, tuple, set or dict view, or a dict's keys and values.

    Any other value gives an empty tuple.
    """
    if isinstance(value, (list, tuple)):
        return value
    if isinstance(value, dict):
        return [*value, *value.values()]
    return list(value) if isinstance(value, (Set, ValuesView)) else ()


def _joined_size(separator: Any, items: Any, size_of: Callable[[Any], int]) -> int:
    """Estimates how many characters `separator` adds when it joins `items`.

    Returns 0 unless `separator` is a string or bytes, and `items` has a length.
    """
    is_join = isinstance(separator, (str, bytes)) and isinstance(items, Sized)
    return size_of(separator) * len(items) if is_join else 0


def _formatted_size(pattern: str, arguments: list[Any], size_of: Callable[[Any], int]) -> int:
    """Estimates how many characters `%` or `str.format` will put into the fields of `pattern`."""
    fields = _FIELD.findall(pattern)
    widths = sum(int(digits[:20]) for field in fields for digits in re.findall(r"[1-9]\d*", field))
    if any(field.endswith((":", "*", ">", "<", "^", ".")) for field in fields):
        # The width is an argument, as in `%*s` and `{:{}}`.
        given = [n for each in arguments for n in (each if isinstance(each, tuple) else [each])]
        widths += len(fields) * max((abs(n) for n in given if isinstance(n, int)), default=0)
    return widths + len(fields) * size_of(arguments)
