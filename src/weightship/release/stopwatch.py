"""`Stopwatch`, which collects the times of one run's steps for its manifest."""

import contextlib
import time
from collections.abc import Iterator

from weightship.release.manifest import StepTime

_DIGITS = 2


class Stopwatch:
    """Times the steps of one run, on whichever threads they run. It starts when it is made."""

    def __init__(self) -> None:
        self._zero = time.monotonic()
        self._ended: list[tuple[float, float, str]] = []

    @contextlib.contextmanager
    def timing(self, name: str) -> Iterator[None]:
        """Times the block as the step `name`. An attempt that fails took its time, and counts."""
        start = time.monotonic()
        try:
            yield
        finally:
            self._ended.append((start - self._zero, time.monotonic() - start, name))

    def steps(self) -> tuple[StepTime, ...]:
        """Returns the steps that have ended so far, in the order in which they started."""
        return tuple(
            StepTime(name=name, start=round(start, _DIGITS), seconds=round(seconds, _DIGITS))
            for start, seconds, name in sorted(self._ended)
        )
