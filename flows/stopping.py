"""Sees to it that a flow run stops when it is cancelled or interrupted."""

import contextlib
import signal
import threading
from collections.abc import Iterator

from prefect.utilities import engine

from weightship.interrupts import insisting

_HANDLER = "_prefect_sigterm_handler"


@contextlib.contextmanager
def stoppable() -> Iterator[None]:
    """For a flow's body, where SIGTERM has Prefect's handler."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(insisting(signal.SIGINT))
        handler = getattr(engine, _HANDLER, None)
        if handler and threading.current_thread() is threading.main_thread():
            stack.callback(setattr, engine, _HANDLER, handler)
            # Prefect acknowledges a cancellation only if the present handler goes by this name.
            setattr(engine, _HANDLER, stack.enter_context(insisting(signal.SIGTERM, handler)))
        yield
