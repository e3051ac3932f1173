"""Notices that a training job was told to stop."""

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any


class SigtermWatch:
    """Notes a SIGTERM, and passes the signal on to the handler that the job has set.

    Slurm, Kubernetes and spot machines send SIGTERM shortly before they kill a job. A job that
    handles it, as the Trainer does under `enable_jit_checkpoint`, ends its training loop in the
    same way as early stopping. Only the signal tells the two apart. A job with no handler dies at
    once, so the watch leaves that job alone.
    """

    def __init__(self) -> None:
        self.has_come = False
        self._own: Callable[[int, FrameType | None], None] | None = None
        self._theirs: Any = None

    def start(self) -> None:
        """Puts the watch before the present handler. Call it again if that may have changed."""
        theirs = signal.getsignal(signal.SIGTERM)
        if not callable(theirs) or theirs is self._own or not _is_main_thread():
            return

        def own(number: int, frame: FrameType | None) -> None:
            self.has_come = True
            theirs(number, frame)

        self._own, self._theirs = own, theirs
        signal.signal(signal.SIGTERM, own)

    def stop(self) -> None:
        """Restores the job's handler, and forgets the signal."""
        if self._own and signal.getsignal(signal.SIGTERM) is self._own and _is_main_thread():
            signal.signal(signal.SIGTERM, self._theirs)
        self.has_come, self._own, self._theirs = False, None, None


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
