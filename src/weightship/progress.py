"""Logs the progress of a long pass over bytes, and formats sizes and counts for messages.

Progress goes out as plain log lines, which suit a terminal and a flow's page alike.
"""

import logging
import threading
import time

from weightship.cancelling import stop_check

_INTERVAL_SECONDS = 3.0
_log = logging.getLogger(__name__)


def format_size(size: float) -> str:
    """Formats a number of bytes in decimal units, to three digits, as in "1.5 GB"."""
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


def counted(number: int, noun: str) -> str:
    """Formats a number with its noun, which gets an "s" unless the number is 1: "1,200 files"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


class Ticker:
    """Tells a loop when its next line of progress is due, which is every three seconds."""

    def __init__(self) -> None:
        self._ticked = time.monotonic()

    def is_due(self) -> bool:
        """Tells whether three seconds have passed since the start, or since it last said so."""
        now = time.monotonic()
        if now - self._ticked < _INTERVAL_SECONDS:
            return False
        self._ticked = now
        return True


class Progress:
    """Logs how far a pass over `total` bytes has come, at most once every three seconds.

    Call the instance with the size of each piece that is done, from any thread. `doing` starts each
    line, as in "Writing". A call raises Cancelled if the work is no longer wanted.
    """

    def __init__(self, doing: str, total: int) -> None:
        """Starts the clock, and logs `doing` with the `total` bytes, as in "Writing 1.5 GB"."""
        self._doing, self._total, self._done = doing, total, 0
        self._start, self._ticker = time.monotonic(), Ticker()
        self._lock, self._stop_if_cancelled = threading.Lock(), stop_check()
        _log.info("%s %s", doing, format_size(total))

    def __call__(self, size: int) -> None:
        """Counts `size` more bytes as done, and logs the percentage at most every three seconds."""
        self._stop_if_cancelled()
        with self._lock:
            self._done += size
            if self._total and self._ticker.is_due():
                speed = format_size(self._done / (time.monotonic() - self._start))
                _log.info("%s: %d%% at %s/s", self._doing, 100 * self._done / self._total, speed)
