"""Where a checkpoint stands in training."""

import functools
import hashlib
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

TrainerLog = list[Any]


@dataclass(frozen=True, kw_only=True)
class Origin:
    """The checkpoint that a release was made from.

    Attributes:
        witnessed_at: When its witness was recorded, which no copy changes.
        training: A digest of the training folder's path, which release.json does not spell out.
        log: How many entries the Trainer had logged, and their digest. A later checkpoint of the
            same training starts with the same ones.
        log_starts: The same for some of that log's beginnings. They identify an earlier
            checkpoint of the same training, wherever it lies and after this one is gone.
        arguments: A digest of the Trainer's arguments. Until the first entry is logged, only this
            shows a checkpoint in another folder to be of the same training.
        averaged: The steps of the earlier checkpoints with which it was averaged.
    """

    location: str
    name: str
    step: int | None = None
    written_at: float = 0.0
    witnessed_at: float | None = None
    state_key: str | None = None
    training: str | None = None
    log: str | None = None
    log_starts: tuple[str, ...] = ()
    arguments: str | None = None
    averaged: tuple[int | None, ...] = ()

    @property
    def saved_at(self) -> float:
        """The time by which it is ordered. A copy can make `written_at` later, but not earlier."""
        return min(self.written_at, self.witnessed_at or self.written_at)


def log_fingerprint(log: TrainerLog | None) -> str | None:
    """Returns the mark of a whole log. Logs are compared by mark, as NaN differs from itself."""
    return None if log is None else _fingerprint_prefixes(log, {len(log)})[0]


def prefix_fingerprints(log: TrainerLog) -> tuple[str, ...]:
    """Returns the marks of a log's beginnings: each of the first 16, then 8 for each doubling.

    Every log uses the same lengths, so two logs can be compared on at least eight ninths of the
    shorter one. A hundred thousand entries take 116 marks.
    """
    lengths = {digits << shift for digits in range(1, 16) for shift in range(len(log).bit_length())}
    return _fingerprint_prefixes(log, lengths)


def has_log_prefix(log: TrainerLog | None, fingerprint: str | None) -> bool | None:
    """Tells whether a log starts with the marked one. Returns None if either has no entries."""
    length = fingerprinted_length(fingerprint)
    return log_fingerprint(log[:length]) == fingerprint if log and length else None


def have_common_log(one: Origin, other: Origin) -> bool | None:
    """Tells whether two checkpoints are of one training. Returns None if their marks cannot."""
    first, second = (_by_length(each.log, each.log_starts) for each in (one, other))
    longest = max(first.keys() & second.keys(), default=0)
    return first[longest] == second[longest] if longest else None


def fingerprinted_length(fingerprint: str | None) -> int:
    """Returns the number of entries that a mark stands for: zero for none, or a damaged one."""
    count = (fingerprint or "").partition(":")[0]
    return int(count) if count.isdecimal() and len(count) < 19 else 0


@functools.lru_cache(maxsize=4096)  # Sorting compares each release with many others.
def _by_length(fingerprint: str | None, prefixes: tuple[str, ...]) -> Mapping[int, str | None]:
    return {fingerprinted_length(each): each for each in (*prefixes, fingerprint)}


def _fingerprint_prefixes(log: TrainerLog, lengths: Collection[int]) -> tuple[str, ...]:
    """Hashes the JSON of each beginning, in one pass over the log."""
    digest, fingerprints = hashlib.sha256(b"["), []
    for length in range(len(log) + 1):
        if length:
            entry = json.dumps(log[length - 1], sort_keys=True)
            digest.update(f"{', ' if length > 1 else ''}{entry}".encode())
        if length in lengths:
            closed = digest.copy()
            closed.update(b"]")
            fingerprints.append(f"{length}:{closed.hexdigest()[:16]}")
    return tuple(fingerprints)
