"""Runs a function in a Python process of its own.

There it has an interpreter lock to itself, what it prints is captured, libraries can be hidden
from it, and neither the caller's earlier work nor its thread count can change a byte.
"""

import contextlib
import logging
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, TypeVar

from weightship.cores import allow_all_cores, spare_one_core
from weightship.errors import Error

Result = TypeVar("Result")

_THREAD_COUNTS = ("OMP_NUM", "OPENBLAS_NUM", "MKL_NUM", "VECLIB_MAXIMUM")

_log = logging.getLogger(__name__)


class WorkerEnded(Error):
    """The process ended with neither a result nor an expected error."""


@contextlib.contextmanager
def started(
    function: Callable[..., Result],
    *arguments: Any,
    without: Sequence[str] = (),
    scratch: Path | None = None,
) -> Iterator[Callable[[], Result]]:
    """Starts the function. Leaving the block ends its process, finished or not.

    Until the caller waits for it, the process leaves one core to the caller.

    Args:
        function: A module-level function. It, its arguments and its result are pickled.
        without: Libraries that the process is kept from importing.
        scratch: Where the process puts its temporary files.

    Yields:
        A function that waits, passes on progress messages, and returns or raises the outcome.
    """
    environment = {
        **os.environ,
        **{f"{library}_THREADS": "1" for library in _THREAD_COUNTS},
        **({"TMPDIR": str(scratch)} if scratch else {}),
        "PYTHONHASHSEED": "0",
        # A young glibc process hands each freed tile back to the kernel, and faults it in again.
        "MALLOC_MMAP_THRESHOLD_": str(4 << 20),
        "MALLOC_TRIM_THRESHOLD_": str(32 << 20),
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
    }
    # Answers get a pipe of their own, because a site's start-up code may print.
    reading, writing = os.pipe()
    # -P: the working folder may be a model's, and its Python files must not be imported.
    command = [sys.executable, "-P", "-m", __name__, str(writing), *without]
    with (
        os.fdopen(reading, "rb") as answers,
        os.fdopen(writing, "wb") as their_end,
        tempfile.TemporaryFile() as noise,
    ):
        process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=noise,
            stderr=noise,
            pass_fds=[writing],
            env=environment,
        )
        their_end.close()
        try:
            spare_one_core(process.pid)
            assert process.stdin
            with contextlib.suppress(BrokenPipeError):
                # Pickled twice, so that the process empties the pipe before it imports anything.
                pickle.dump(pickle.dumps((function, arguments)), process.stdin)
                process.stdin.flush()
            yield lambda: _outcome(process, answers, noise)
        finally:
            process.kill()
            process.communicate()


def _outcome(process: subprocess.Popen[bytes], answers: IO[bytes], noise: IO[bytes]) -> Any:
    allow_all_cores(process.pid)
    waiting_since, is_first = time.time(), True
    try:
        while (message := pickle.load(answers))[0] == "progress":
            text, sent_at = message[1]
            if is_first or sent_at >= waiting_since:  # The first says what; the rest go stale.
                _log.info("%s", text)
            is_first = False
    except (EOFError, pickle.UnpicklingError):
        status = process.wait()
        noise.seek(0)
        last_words = noise.read()[-2000:].decode(errors="replace").strip().rpartition("\n")[2]
        raise WorkerEnded(f"ended early, with status {status}. {last_words}") from None
    kind, content = message
    if kind == "raised":
        raise content
    return content


class _Progress(logging.Handler):
    def __init__(self, channel: IO[bytes]) -> None:
        super().__init__()
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        _send(self._channel, "progress", (record.getMessage(), record.created))


def _send(channel: IO[bytes], kind: str, content: object) -> None:
    channel.write(pickle.dumps((kind, content)))
    channel.flush()


def _end_with_parent() -> None:
    """Left alone, the process would go on writing to a folder that the next run owns."""
    os.read(0, 1)
    os._exit(1)


def _serve() -> None:
    channel = os.fdopen(int(sys.argv[1]), "wb")
    os.set_inheritable(channel.fileno(), False)
    sys.modules.update(dict.fromkeys(sys.argv[2:]))  # type: ignore[arg-type]
    logging.getLogger("weightship").addHandler(_Progress(channel))
    logging.getLogger("weightship").setLevel(logging.INFO)
    job = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    # Files are opened again here. One that is gone by now ends the process; the caller has it open.
    function, arguments = pickle.loads(job)
    try:
        _send(channel, "returned", function(*arguments))
    except (Error, OSError) as error:
        _send(channel, "raised", error)


if __name__ == "__main__":
    _serve()
