"""Makes Ctrl-C and SIGTERM stop a run reliably before its commit point, and not after it.

Python raises an interrupt in whichever code is running. A finalizer drops it, and the run would go
on to publish. An import may drop it too, or pass it on as another error, or abort in C++. So
`interruptible` installs a handler that remembers the signal, and the run raises it again at safe
points, by calling `stop_if_interrupted`.

The commit point is the moment just before a release goes live (see `pass_commit_point`). After it,
a first signal lets the run finish.
"""

import contextlib
import contextvars
import inspect
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

Handler = Callable[[int, FrameType | None], Any]

_RETRY_SECONDS = 0.02
_IMPORT_MACHINERY = "<frozen importlib._bootstrap>"

# The handlers of the main thread's open `interruptible` blocks. In a flow, a signal may have two.
_guards: list["_SignalGuard"] = []
_commit_callback: contextvars.ContextVar[Callable[[], None]] = contextvars.ContextVar(
    "commit_callback"
)


@contextlib.contextmanager
def interruptible(
    number: signal.Signals,
    handler: Handler = signal.default_int_handler,
    *,
    drop_late: bool = False,
) -> Iterator[Handler]:
    """Makes the signal `number` end the `with` block, even if some code swallows its exception.

    Once the signal has arrived, the block ends with what `handler` raises; for a late signal, see
    `drop_late`. If a module is being imported, a first signal is delayed until that import ends; a
    second one is not. This does nothing off the main thread, or if `handler` is not the signal's
    current handler, so a caller's own handler is left alone.

    Args:
        handler: The signal's current handler, which raises the exception that stops the run.
        drop_late: Whether to forget a signal that arrived after `pass_commit_point`, when the
            release was already going live. Otherwise that signal is raised once the block has
            finished.

    Yields:
        The handler that wraps `handler` during the block, or `handler` itself if none does.
    """
    if not _is_main_thread() or signal.getsignal(number) is not handler:
        yield handler
        return
    guard = _SignalGuard(number, handler)
    try:
        _guards.append(guard)
        signal.signal(number, guard)
        yield guard
    except Exception:
        if not guard.must_raise(drop_late):
            raise
    finally:
        guard.is_delayed = False
        _guards.remove(guard)
        signal.signal(number, handler)
    if guard.must_raise(drop_late):
        handler(number, None)


def stop_if_interrupted() -> None:
    """Raises the exception of a Ctrl-C or SIGTERM that arrived earlier in an `interruptible` block.

    Other code may have swallowed that exception, or it may have been delayed because a module was
    being imported. Does nothing if no signal has arrived that must stop the run.
    """
    for number in (signal.SIGINT, signal.SIGTERM):
        if isinstance(handler := signal.getsignal(number), _SignalGuard):
            handler.raise_if_arrived()


def pass_commit_point() -> None:
    """Stops the run if Ctrl-C or SIGTERM has arrived, and otherwise commits it to finishing.

    Call it just before a release is put in place, or `latest` is repointed. It first runs any
    callback from `before_commit_point`. From then on a first Ctrl-C or SIGTERM does not stop the
    run, so that what goes live is also promoted, announced and reported. Sending that signal again
    still stops it. Signals reach only the main thread, so a run in another thread is not marked as
    committed.
    """
    stop_if_interrupted()
    if not _is_main_thread() or is_past_commit_point():
        return
    if callback := _commit_callback.get(None):
        callback()
        stop_if_interrupted()
    for guard in _guards:
        guard.is_past_commit_point = True


@contextlib.contextmanager
def before_commit_point(callback: Callable[[], None]) -> Iterator[None]:
    """Registers `callback`, during the `with` block, to run just before a release goes live.

    `pass_commit_point` calls it, at the last moment at which a single Ctrl-C or SIGTERM still stops
    the run.
    """
    token = _commit_callback.set(callback)
    try:
        yield
    finally:
        _commit_callback.reset(token)


def is_past_commit_point() -> bool:
    """Tells whether the run has begun to put a release live, so that one Ctrl-C cannot stop it.

    It is True from `pass_commit_point` on, until a repeated signal stops the run after all. Off the
    main thread it is False.
    """
    return _is_main_thread() and any(guard.is_past_commit_point for guard in _guards)


def has_late_signal() -> bool:
    """Tells whether Ctrl-C or SIGTERM came too late to stop the run, which is therefore finishing.

    Too late means after `pass_commit_point`, when the run had begun to put a release live.
    """
    return is_past_commit_point() and any(guard.has_arrived_late for guard in _guards)


class _SignalGuard:
    """Wraps a signal's handler, to remember the signal and to delay it during imports.

    Attributes:
        has_arrived: Whether a signal has arrived that must stop the run.
        is_delayed: Whether that signal is waiting for an import to end.
        is_past_commit_point: Whether the run has committed, so that a first signal stops nothing.
        has_arrived_late: Whether a signal has arrived after the commit point.
    """

    def __init__(self, number: signal.Signals, handler: Handler) -> None:
        self.has_arrived = False
        self.is_delayed = False
        self.is_past_commit_point = False
        self.has_arrived_late = False
        self.number = number
        self._handler = handler
        self._is_resent = False
        # The caller may be a script that is itself being imported. Only deeper imports delay.
        self._callers_imports = _import_depth(inspect.currentframe())

    def __call__(self, _: int, frame: FrameType | None) -> None:
        """Handles Ctrl-C or SIGTERM: calls the original handler, which raises, or defers that.

        A first signal is only noted if the release is already going live. If a module is being
        imported, a first signal is delayed until that import ends.
        """
        if self.is_past_commit_point and not self.has_arrived_late:
            for guard in _guards:
                guard.has_arrived_late |= guard.number == self.number
            return
        for guard in _guards:
            guard.is_past_commit_point = False
        is_first, is_resent = not (self.has_arrived or self.has_arrived_late), self._is_resent
        self.has_arrived, self._is_resent = True, False
        if is_resent and not self.is_delayed:
            return  # It was raised meanwhile. Raising again would break off the clean-up.
        if (is_first or is_resent) and _import_depth(frame) > self._callers_imports:
            self.is_delayed = True
            threading.Timer(_RETRY_SECONDS, self._resend, [threading.get_ident()]).start()
        else:
            self.raise_if_arrived()

    def must_raise(self, drop_late: bool) -> bool:
        """Tells whether a signal has arrived whose exception must end the `interruptible` block.

        With `drop_late`, one that came after `pass_commit_point`, too late to stop the run, does
        not count.
        """
        return self.has_arrived or (self.has_arrived_late and not drop_late)

    def raise_if_arrived(self) -> None:
        """Calls the original handler, which raises, if a signal has come that stops the run."""
        if self.has_arrived:
            self.is_delayed = False
            self._handler(self.number, None)

    def _resend(self, main_thread: int) -> None:
        """Sends the signal to the main thread again, if its exception has still not been raised.

        A signal that arrives while Python is importing a module is delayed, because an import may
        swallow the exception. A timer then calls this, so that the handler can try again.
        """
        if self.is_delayed:
            self._is_resent = True
            signal.pthread_kill(main_thread, self.number)  # This ends a wait in the kernel too.


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _import_depth(frame: FrameType | None) -> int:
    """Counts the frames of Python's import machinery in the stack that ends at `frame`."""
    files = [caller.f_code.co_filename for caller, _ in traceback.walk_stack(frame)]
    return files.count(_IMPORT_MACHINERY)
