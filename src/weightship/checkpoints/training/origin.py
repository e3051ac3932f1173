"""`Origin`, which identifies a checkpoint and its training, and the log fingerprints that it holds.

A Trainer's log only grows, so each checkpoint's log is a prefix of every later one's. That
identifies a training wherever its folder is moved. A release stores no log, only *fingerprints*:
each is `COUNT:DIGEST`, of the log's first COUNT entries.
"""

import functools
import hashlib
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

TrainerLog = list[Any]


@dataclass(frozen=True, kw_only=True)
class Origin:
    """The checkpoint that a release was made from, and its position in its training.

    The field names are keys of release.json.

    Attributes:
        location: The checkpoint's path, URL or Hub id.
        name: The last component of the location, such as `checkpoint-500`.
        step: The training step, if a name shows one.
        written_at: When the newest of its weight files was modified, in seconds since the epoch.
        witnessed_at: When its witness was recorded, which no copy changes.
        state_key: The set of weights that was taken, where the checkpoint holds several.
        training: A digest of the training folder's path, which release.json does not spell out.
        log: The fingerprint of the Trainer's log at this checkpoint. A later checkpoint of the same
            training starts with the same entries.
        log_starts: The fingerprints of some prefixes of that log. They identify an earlier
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
        """The earlier of the checkpoint's file time and its witness's time, used for ordering.

        A copy can make `written_at` later, but not earlier, and leaves the witness's time alone.
        """
        return min(self.written_at, self.witnessed_at or self.written_at)


def log_fingerprint(log: TrainerLog | None) -> str | None:
    """Returns `COUNT:DIGEST` for a Trainer's log of COUNT entries, or None if `log` is None.

    Logs are compared by this fingerprint and never directly, because a logged NaN differs from
    itself.
    """
    return None if log is None else _fingerprint_prefixes(log, {len(log)})[0]


def prefix_fingerprints(log: TrainerLog) -> tuple[str, ...]:
    """Returns `COUNT:DIGEST` fingerprints of the prefixes of a Trainer's log, at fixed lengths.

    The lengths are 1 to 16, and then 8 for each doubling: 18, 20, ..., 32, 36 and so on. Every log
    uses the same lengths, so two logs can be compared on at least eight ninths of the shorter one.
    A hundred thousand entries take 116 fingerprints.
    """
    lengths = {digits << shift for digits in range(1, 16) for shift in range(len(log).bit_length())}
    return _fingerprint_prefixes(log, lengths)


def has_log_prefix(log: TrainerLog | None, fingerprint: str | None) -> bool | None:
    """Tells whether a Trainer's `log` starts with the entries that `fingerprint` was made from.

    Returns None if `log` is missing or empty, or if `fingerprint` covers no entries.
    """
    length = fingerprinted_length(fingerprint)
    return log_fingerprint(log[:length]) == fingerprint if log and length else None


def have_common_log(one: Origin, other: Origin) -> bool | None:
    """Tells whether two checkpoints' Trainer logs begin with the same entries, as in one training.

    It compares the digests of the longest prefix of the Trainer's log that both origins record.
    Returns None if they record no prefix of equal length, as when one has no log.
    """
    first, second = (_by_length(each.log, each.log_starts) for each in (one, other))
    longest = max(first.keys() & second.keys(), default=0)
    return first[longest] == second[longest] if longest else None


def fingerprinted_length(fingerprint: str | None) -> int:
    """Returns the COUNT of log entries in a `COUNT:DIGEST` fingerprint, or 0 if None or damaged."""
    count = (fingerprint or "").partition(":")[0]
    return int(count) if count.isdecimal() and len(count) < 19 else 0


@functools.lru_cache(maxsize=4096)  # Sorting compares each release with many others.
def _by_length(fingerprint: str | None, prefixes: tuple[str, ...]) -> Mapping[int, str | None]:
    """Maps the COUNT of each `COUNT:DIGEST` log fingerprint given to the fingerprint itself."""
    return {fingerprinted_length(each): each for each in (*prefixes, fingerprint)}


def _fingerprint_prefixes(log: TrainerLog, lengths: Collection[int]) -> tuple[str, ...]:
    """Returns `COUNT:DIGEST` for each prefix of `log` whose length is in `lengths`, shortest first.

    Each digest is that of the prefix as a JSON list. All are computed in one pass over the log.
    """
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
