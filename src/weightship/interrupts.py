"""Sees to it that Ctrl-C and SIGTERM stop a run, wherever they land, until it is too late.

Python raises an interrupt in whichever code is running. A finalizer drops it, and the run would
go on to publish. An import may drop it too, or pass it on as another error, or abort in C++.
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

# Those of the main thread's open `interruptible` blocks. One signal may have two, in a flow.
_stand_ins: list["_StandIn"] = []
_last_call: contextvars.ContextVar[Callable[[], None]] = contextvars.ContextVar("last_call")


@contextlib.contextmanager
def interruptible(
    number: signal.Signals,
    handler: Handler = signal.default_int_handler,
    *,
    drop_late: bool = False,
) -> Iterator[Handler]:
    """Once the signal has come, the block ends with what `handler` raises, and in no other way.

    A first signal waits for the import in progress; a second does not. Nothing changes unless
    `handler` is the signal's present one, so a caller's own handler is left alone.

    Args:
        drop_late: Forget a signal that came after the commit point. Else it is raised at the end.

    Yields:
        The handler that stands in for `handler`.
    """
    if not _is_main_thread() or signal.getsignal(number) is not handler:
        yield handler
        return
    stand_in = _StandIn(number, handler)
    try:
        _stand_ins.append(stand_in)
        signal.signal(number, stand_in)
        yield stand_in
    except Exception:
        if not stand_in.is_owed(drop_late):
            raise
    finally:
        stand_in.is_held_back = False
        _stand_ins.remove(stand_in)
        signal.signal(number, handler)
    if stand_in.is_owed(drop_late):
        handler(number, None)


def stop_if_interrupted() -> None:
    """Raises a signal that came in an `interruptible` block, and was dropped or is held back."""
    for number in (signal.SIGINT, signal.SIGTERM):
        if isinstance(handler := signal.getsignal(number), _StandIn):
            handler.raise_if_come()


def pass_commit_point() -> None:
    """Call it just before a release is put in place, or `latest` is moved.

    It raises a signal that has come. From then on the first of each signal stops nothing, so that
    what goes live is also promoted, announced and reported. A second one stops the run as ever.
    Signals reach only the main thread, so a run in another one changes nothing.
    """
    stop_if_interrupted()
    if not _is_main_thread() or is_too_late():
        return
    if last_call := _last_call.get(None):
        last_call()
        stop_if_interrupted()
    for stand_in in _stand_ins:
        stand_in.is_too_late = True


@contextlib.contextmanager
def before_commit_point(last_call: Callable[[], None]) -> Iterator[None]:
    """Has `last_call` called at the last moment at which a signal stops the run."""
    token = _last_call.set(last_call)
    try:
        yield
    finally:
        _last_call.reset(token)


def is_too_late() -> bool:
    """Whether the run is past `pass_commit_point`, and no second signal has stopped it."""
    return _is_main_thread() and any(stand_in.is_too_late for stand_in in _stand_ins)


def came_too_late() -> bool:
    """Whether a signal has come, and the run goes on all the same."""
    return is_too_late() and any(stand_in.came_late for stand_in in _stand_ins)


class _StandIn:
    """A signal handler that remembers its signal, and holds it back during imports."""

    def __init__(self, number: signal.Signals, handler: Handler) -> None:
        self.has_come = False
        self.is_held_back = False
        self.is_too_late = False
        self.came_late = False
        self.number = number
        self._handler = handler
        self._is_resent = False
        # A script that is itself being imported may be the caller.
        self._callers_imports = _import_depth(inspect.currentframe())

    def __call__(self, _: int, frame: FrameType | None) -> None:
        if self.is_too_late and not self.came_late:
            for stand_in in _stand_ins:
                stand_in.came_late |= stand_in.number == self.number
            return
        for stand_in in _stand_ins:
            stand_in.is_too_late = False
        is_first, is_resent = not (self.has_come or self.came_late), self._is_resent
        self.has_come, self._is_resent = True, False
        if is_resent and not self.is_held_back:
            return  # It was raised meanwhile. Raising again would break off the clean-up.
        if (is_first or is_resent) and _import_depth(frame) > self._callers_imports:
            self.is_held_back = True
            threading.Timer(_RETRY_SECONDS, self._resend, [threading.get_ident()]).start()
        else:
            self.raise_if_come()

    def is_owed(self, drop_late: bool) -> bool:
        return self.has_come or (self.came_late and not drop_late)

    def raise_if_come(self) -> None:
        if self.has_come:
            self.is_held_back = False
            self._handler(self.number, None)

    def _resend(self, main_thread: int) -> None:
        if self.is_held_back:
            self._is_resent = True
            signal.pthread_kill(main_thread, self.number)  # This ends a wait in the kernel too.


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _import_depth(frame: FrameType | None) -> int:
    files = [caller.f_code.co_filename for caller, _ in traceback.walk_stack(frame)]
    return files.count(_IMPORT_MACHINERY)
