"""A Trainer's log as the identity of a training.

The log only grows, so each checkpoint's log is the start of every later one's. A *mark* stands
for a log in a release: it is `COUNT:DIGEST`, of the first COUNT entries.
"""

import functools
import hashlib
import json
from collections.abc import Collection, Mapping
from typing import Any

from weightship.checkpoints.training.origin import Origin

Log = list[Any]


def log_mark(log: Log | None) -> str | None:
    """Returns the mark of a whole log. Logs are compared by mark, as NaN differs from itself."""
    return None if log is None else _marks(log, {len(log)})[0]


def start_marks(log: Log) -> tuple[str, ...]:
    """Returns the marks of a log's beginnings: each of the first 16, then 8 for each doubling.

    Every log uses the same lengths, so two logs can be compared on at least eight ninths of the
    shorter one. A hundred thousand entries take 116 marks.
    """
    lengths = {digits << shift for digits in range(1, 16) for shift in range(len(log).bit_length())}
    return _marks(log, lengths)


def continues(log: Log | None, mark: str | None) -> bool | None:
    """Tells whether a log starts with the marked one. Returns None if either has no entries."""
    length = marked_length(mark)
    return log_mark(log[:length]) == mark if log and length else None


def share_a_log(one: Origin, other: Origin) -> bool | None:
    """Tells whether two checkpoints are of one training. Returns None if their marks cannot."""
    first, second = (_by_length(each.log, each.log_starts) for each in (one, other))
    longest = max(first.keys() & second.keys(), default=0)
    return first[longest] == second[longest] if longest else None


def marked_length(mark: str | None) -> int:
    """Returns the number of entries that a mark stands for: zero for none, or a damaged one."""
    count = (mark or "").partition(":")[0]
    return int(count) if count.isdecimal() and len(count) < 19 else 0


@functools.lru_cache(maxsize=4096)  # Sorting compares each release with many others.
def _by_length(mark: str | None, starts: tuple[str, ...]) -> Mapping[int, str | None]:
    return {marked_length(each): each for each in (*starts, mark)}


def _marks(log: Log, lengths: Collection[int]) -> tuple[str, ...]:
    """Hashes the JSON of each beginning, in one pass over the log."""
    digest, marks = hashlib.sha256(b"["), []
    for length in range(len(log) + 1):
        if length:
            entry = json.dumps(log[length - 1], sort_keys=True)
            digest.update(f"{', ' if length > 1 else ''}{entry}".encode())
        if length in lengths:
            closed = digest.copy()
            closed.update(b"]")
            marks.append(f"{length}:{closed.hexdigest()[:16]}")
    return tuple(marks)
