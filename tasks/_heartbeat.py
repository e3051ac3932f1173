"""Logs that a step is still at work whenever it has been silent for five seconds."""

import contextlib
import contextvars
import logging
import threading
import time
from collections.abc import Iterator

SILENT_SECONDS = 5.0

_log = logging.getLogger(__name__)
_own_heartbeat: contextvars.ContextVar["_Heartbeat"] = contextvars.ContextVar("own_heartbeat")


@contextlib.contextmanager
def heartbeat(name: str) -> Iterator[None]:
    """Logs the step's `name`, its time so far and its last line after each silence in this block.

    It does nothing unless weightship's progress is being logged. Any handler, even this one, would
    otherwise keep Python from printing warnings by itself.
    """
    if not _log.isEnabledFor(logging.INFO):
        yield
        return
    beat, package = _Heartbeat(name), logging.getLogger("weightship")
    with contextlib.ExitStack() as stack:
        stack.callback(_own_heartbeat.reset, _own_heartbeat.set(beat))
        package.addHandler(beat)
        stack.callback(package.removeHandler, beat)
        # Prefect finds the task run that a line belongs to in the thread's context.
        context = contextvars.copy_context()
        thread = threading.Thread(target=context.run, args=(beat.run,), name=name, daemon=True)
        thread.start()
        stack.callback(thread.join)
        stack.callback(beat.ended.set)
        yield


class _Heartbeat(logging.Handler):
    """Listens to one step's log lines, and fills the silences between them."""

    def __init__(self, step: str) -> None:
        super().__init__(logging.INFO)
        self.ended = threading.Event()
        self._step, self._last_line = step, ""
        self._start = self._heard = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        """Notes a line, unless it is a heartbeat or from another step.

        A worker thread has no context that names its step, so its lines count for all that run.
        """
        if record.name != _log.name and _own_heartbeat.get(self) is self:
            self._heard, self._last_line = time.monotonic(), record.getMessage().partition("\n")[0]

    def run(self) -> None:
        """Logs a line after each `SILENT_SECONDS` without one, until `ended` is set."""
        while not self.ended.wait(self._heard + SILENT_SECONDS - time.monotonic()):
            now = time.monotonic()
            if now - self._heard >= SILENT_SECONDS:
                self._heard = now
                phase = f" (last: {self._last_line})" if self._last_line else ""
                _log.info("%s: %.0f s so far%s", self._step, now - self._start, phase)
