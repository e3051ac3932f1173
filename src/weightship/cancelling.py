"""Lets work on other threads be stopped, as when one of several exports has failed.

A signal reaches only the main thread. So a thread's long loops ask `stop_check` whether to go on.
"""

import threading
from collections.abc import Callable
from contextvars import ContextVar

from weightship.errors import Cancelled

# Set in the context of threads whose work ends once the event is set.
stop_event: ContextVar[threading.Event] = ContextVar("stop_event")


def stop_check() -> Callable[[], None]:
    """Returns a function that raises Cancelled once this thread's work is no longer wanted.

    Any thread may call the result, such as one of a pool that has no context of its own.
    """
    event = stop_event.get(None)

    def stop_if_cancelled() -> None:
        """Raises Cancelled if the work is to end."""
        if event and event.is_set():
            raise Cancelled("The run is ending.")

    return stop_if_cancelled
