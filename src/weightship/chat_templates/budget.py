"""The time and size that one rendering of a chat template may use."""

import time
from collections.abc import Iterator, Mapping, Set, ValuesView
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


class TemplateOverLimit(InputError):
    """A chat template that does not end, or builds far more than it is given."""

    @classmethod
    def because(cls, reason: str) -> "TemplateOverLimit":
        return cls(
            f"The chat template {reason}.\nMend the template, or name another with "
            "vocab.chat_template. `stats --no-chat-template` measures a dataset without one."
        )


class Budget:
    """Counts what one rendering uses, and raises TemplateOverLimit at a limit."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        # The variables outlive the rendering, so their ids stay theirs. Templates gather messages
        # in lists over and over, and each message is then measured once.
        self._given_sizes: dict[int, int] = {}
        self._max_size = BASE_SIZE + SIZE_FACTOR * self._measure_given(variables)
        self._written = 0
        turns = len(variables.get("messages", ()))
        self._max_seconds = MAX_SECONDS * (1 + (turns / LONG_CHAT_TURNS) ** 2)
        self._started = time.thread_time()
        self._next_look = time.monotonic() + MAX_SECONDS

    def check_time(self) -> None:
        """Counts this thread's processor time, so that a busy machine fails no template."""
        if time.monotonic() < self._next_look:  # This clock is the cheaper one to read.
            return
        left = self._max_seconds - (time.thread_time() - self._started)
        if left <= 0:
            raise TemplateOverLimit.because(
                f"did not finish one conversation in {self._max_seconds:.0f} seconds, "
                "so it probably loops"
            )
        self._next_look = time.monotonic() + left

    def check_size(self, size: int) -> None:
        if size > self._max_size:
            raise TemplateOverLimit.because(
                f"builds more than {self._max_size:,} characters for one conversation"
            )

    def check_bits(self, bits: int) -> None:
        if bits > MAX_NUMBER_BITS:
            raise TemplateOverLimit.because(f"computes a number of over {MAX_NUMBER_BITS:,} bits")

    def built(self, value: Any) -> Any:
        """Checks a value that the template has computed, and returns the value."""
        self.check_time()
        if isinstance(value, str):
            self.check_size(len(value))
        elif isinstance(value, int):
            self.check_bits(value.bit_length())
        else:
            self.check_size(self.size_of(value))
        return value

    def built_lazily(self, items: Iterator[Any]) -> Iterator[Any]:
        """Checks the items of a filter such as `map` as they come."""
        size = 0
        for item in items:
            size += 1 + self.size_of(item)
            self.check_size(size)
            self.check_time()
            yield item

    def written(self, value: Any) -> Any:
        """Adds a value to the size of the output, and returns the value."""
        self._written += self.size_of(value)
        self.check_size(self._written)
        return value

    def size_of(self, value: Any) -> int:
        """Estimates a value's length when printed. An item counts as often as it occurs."""
        if isinstance(value, (str, bytes)):
            return len(value)
        if known := self._given_sizes.get(id(value)):
            return known
        if not (items := _items(value)):
            return 1
        self.check_time()
        return len(items) + sum(map(self.size_of, items))

    def _measure_given(self, value: Any) -> int:
        if isinstance(value, str):
            return len(value)
        if not (items := _items(value)):
            return 1
        size = self._given_sizes[id(value)] = len(items) + sum(map(self._measure_given, items))
        return size


def _items(value: Any) -> list[Any] | tuple[Any, ...]:
    if isinstance(value, (list, tuple)):
        return value
    if isinstance(value, dict):
        return [*value, *value.values()]
    return list(value) if isinstance(value, (Set, ValuesView)) else ()
