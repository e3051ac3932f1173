"""Runs a function in a Python process of its own.

What it prints is captured, a crash in native code ends only that process, libraries can be hidden
from it, and neither the caller's earlier work nor its thread count can change a byte.
"""

import contextlib
import logging
import os
import pickle
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any, TypeVar

from weightship.errors import Error
from weightship.processes.supervised import Child, exit_with_parent, start_module

Result = TypeVar("Result")

_THREAD_COUNTS = ("OMP_NUM", "OPENBLAS_NUM", "MKL_NUM", "VECLIB_MAXIMUM")

_log = logging.getLogger(__name__)


def run_isolated(
    function: Callable[..., Result],
    *arguments: Any,
    without: Sequence[str] = (),
    scratch: Path | None = None,
) -> Result:
    """Returns or raises what the function does, and passes on its progress messages.

    Args:
        function: A module-level function. It, its arguments and its result are pickled.
        without: Libraries that the process is kept from importing.
        scratch: Where the process puts its temporary files.
    """
    env = {
        **os.environ,
        **{f"{library}_THREADS": "1" for library in _THREAD_COUNTS},
        **({"TMPDIR": str(scratch)} if scratch else {}),
        "PYTHONHASHSEED": "0",
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
    }
    # Answers get a pipe of their own, because a site's start-up code may print.
    reading, writing = os.pipe()
    with (
        os.fdopen(reading, "rb") as answers,
        os.fdopen(writing, "wb") as their_end,
        start_module(__name__, str(writing), *without, env=env, pass_fds=[writing]) as child,
    ):
        their_end.close()
        assert child.process.stdin
        with contextlib.suppress(BrokenPipeError):
            # Pickled twice, so that the process empties the pipe before it imports anything.
            pickle.dump(pickle.dumps((function, arguments)), child.process.stdin)
            child.process.stdin.flush()
        return _outcome(child, answers)


def _outcome(child: Child, answers: IO[bytes]) -> Any:
    """Logs the worker's progress until it answers, then returns its result or raises its error."""
    try:
        while (message := pickle.load(answers))[0] == "progress":
            _log.info("%s", message[1])
    except (EOFError, pickle.UnpicklingError):
        status = child.wait()
        raise Error(
            f"A worker process ended early, with status {status}. {''.join(child.tail(1))}\n"
            "It may have run out of memory."
        ) from None
    kind, content = message
    if kind == "raised":
        raise content
    return content


class _Progress(logging.Handler):
    def __init__(self, channel: IO[bytes]) -> None:
        super().__init__()
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        _send(self._channel, "progress", record.getMessage())


def _send(channel: IO[bytes], kind: str, content: object) -> None:
    channel.write(pickle.dumps((kind, content)))
    channel.flush()


def _serve() -> None:
    """Runs in the worker: reads one job from standard input, and sends back its outcome."""
    channel = os.fdopen(int(sys.argv[1]), "wb")
    os.set_inheritable(channel.fileno(), False)
    sys.modules.update(dict.fromkeys(sys.argv[2:]))  # type: ignore[arg-type]
    logging.getLogger("weightship").addHandler(_Progress(channel))
    logging.getLogger("weightship").setLevel(logging.INFO)
    job = pickle.load(sys.stdin.buffer)
    exit_with_parent()  # Left alone, it would go on writing to a folder that the next run owns.
    # Files are opened again here. One that is gone by now ends the process; the caller has it open.
    function, arguments = pickle.loads(job)
    try:
        _send(channel, "returned", function(*arguments))
    except (Error, OSError) as error:
        _send(channel, "raised", error)


if __name__ == "__main__":
    _serve()
