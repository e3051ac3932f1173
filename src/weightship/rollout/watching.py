"""Ends the waits of a rollout early: on Ctrl-C or SIGTERM, or once `latest` has moved on."""

import contextvars
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from weightship.errors import Error
from weightship.interrupts import has_late_signal, stop_if_interrupted
from weightship.release.destinations.lookup import history_at
from weightship.release.promotion.reverting import LiveMove

POLL_SECONDS = 0.05

Result = TypeVar("Result")


class RolloutStopped(Error):
    """A signal ended a rollout after `latest` had moved."""

    exit_status = 130


def stop_if_signalled(live: LiveMove) -> None:
    """Raises if Ctrl-C or SIGTERM has arrived, even after the run's commit point.

    A run otherwise finishes once `latest` has moved. But a rollout may take many minutes, and the
    next run can take it up.
    """
    stop_if_interrupted()
    if has_late_signal():
        raise RolloutStopped(
            f"The rollout was interrupted. `{live.link}` points at release {live.manifest.id}, "
            "which the server may not run yet.\nThe recipe's next run finishes the rollout."
        )


def pause(seconds: float, live: LiveMove) -> None:
    """Sleeps for `seconds` during the rollout of `live`, or raises as soon as a signal arrives."""
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        stop_if_signalled(live)
        time.sleep(POLL_SECONDS)


def result_within(seconds: float, work: Callable[[], Result], live: LiveMove) -> Result | None:
    """Returns the result of `work`, or None after `seconds`. Raises as soon as a signal arrives.

    A server may accept a request and never answer it, so the work gets a thread that can be left.
    """
    outcome: Future[Result] = Future()

    def run() -> None:
        """Does the work, and hands its result or its error to the waiting thread."""
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=[run], daemon=True).start()
    end = time.monotonic() + seconds
    while not wait([outcome], POLL_SECONDS).done:
        stop_if_signalled(live)
        if time.monotonic() > end:
            return None
    return outcome.result()


def has_moved_on(live: LiveMove) -> bool:
    """Tells whether another run, or a person, has moved `latest` since the move `live`."""
    return not live.is_last_in(history_at(live.link))
