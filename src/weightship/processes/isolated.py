"""Runs a function in a Python process of its own.

What it prints is captured, a crash in native code ends only that process, libraries can be hidden
from it, and neither the caller's earlier work nor its thread count can change a byte.
"""

import contextlib
import contextvars
import logging
import os
import pickle
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import IO, Any, TypeVar

from weightship.cancelling import stop_check
from weightship.errors import Error
from weightship.processes.supervised import Child, exit_with_parent, start_module

Result = TypeVar("Result")

_THREAD_COUNTS = ("OMP_NUM", "OPENBLAS_NUM", "MKL_NUM", "VECLIB_MAXIMUM")
_POLL_SECONDS = 0.2

_log = logging.getLogger(__name__)
_sending = threading.Lock()


def run_isolated(
    function: Callable[..., Result],
    *arguments: Any,
    without: Sequence[str] = (),
    scratch: Path | None = None,
    meanwhile: Callable[[], object] | None = None,
) -> Result:
    """Calls a function in a new Python process, and returns its result.

    That process starts with one OpenMP or BLAS thread and a fixed hash seed, so that results
    repeat. The function's log messages are logged here as they come. An `Error` or `OSError` that
    it raises is raised here. Any other exception, or a crash, becomes an `Error` that quotes the
    process's last line of output.

    Args:
        function: A module-level function. It, its arguments and its result are pickled.
        without: Libraries that the process is kept from importing.
        scratch: Where the process puts its temporary files.
        meanwhile: Is called in this process while the other works. If it raises, the other is
            killed.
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
        ThreadPoolExecutor(1) as listener,  # It is left after the process, whose end it waits for.
        os.fdopen(writing, "wb") as child_end,
        start_module(__name__, str(writing), *without, env=env, pass_fds=[writing]) as child,
    ):
        child_end.close()
        assert child.process.stdin
        with contextlib.suppress(BrokenPipeError):
            # Pickled twice, so that the process empties the pipe before it imports anything.
            pickle.dump(pickle.dumps((function, arguments)), child.process.stdin)
            child.process.stdin.flush()
        # Prefect finds the run that a logged line belongs to in the context.
        outcome = listener.submit(contextvars.copy_context().run, _await_outcome, child, answers)
        if meanwhile:
            meanwhile()
        stop_if_cancelled = stop_check()
        while not wait([outcome], _POLL_SECONDS).done:
            stop_if_cancelled()
        return outcome.result()


def _await_outcome(child: Child, answers: IO[bytes]) -> Any:
    """Waits for the worker process `child`, and returns its result or raises its error.

    Reads pickled messages from the pipe `answers`, and logs those that report progress. Raises
    Error if the worker ends without an answer.
    """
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


class _LogForwarder(logging.Handler):
    """A log handler in the worker, which forwards each message to the parent process."""

    def __init__(self, channel: IO[bytes]) -> None:
        super().__init__()
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        """Sends the record's text to the parent process, as a "progress" message."""
        _send(self._channel, "progress", record.getMessage())


def _send(channel: IO[bytes], kind: str, content: object) -> None:
    """Sends the parent process one message, whose kind is "progress", "returned" or "raised"."""
    with _sending:
        # This protocol writes an array, such as a model's logits, without copying it.
        pickle.dump((kind, content), channel, protocol=5)
        channel.flush()


def _run_worker() -> None:
    """Calls the pickled function and arguments on standard input, as a worker process's main.

    The result, or an `Error` or `OSError`, goes to the parent through the file descriptor in
    `sys.argv[1]`, as do log messages. The further arguments name libraries whose import is blocked.
    """
    channel = os.fdopen(int(sys.argv[1]), "wb")
    os.set_inheritable(channel.fileno(), False)
    sys.modules.update(dict.fromkeys(sys.argv[2:]))  # type: ignore[arg-type]
    logging.getLogger("weightship").addHandler(_LogForwarder(channel))
    logging.getLogger("weightship").setLevel(logging.INFO)
    job = pickle.load(sys.stdin.buffer)
    exit_with_parent()  # An orphan would go on writing to a folder that the next run owns.
    # Unpickling opens each `LocalFile` again by its path. A file that has been deleted ends this
    # process, which is not reported as bad input, since the caller still has the file open.
    function, arguments = pickle.loads(job)
    try:
        _send(channel, "returned", function(*arguments))
    except (Error, OSError) as error:
        _send(channel, "raised", error)


if __name__ == "__main__":
    _run_worker()
