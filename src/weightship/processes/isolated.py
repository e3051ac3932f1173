"""Runs a function in a Python process of its own.

What it prints is captured, a crash in native code ends only that process, libraries can be hidden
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
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any, TypeVar

from weightship.errors import Error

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
    environment = {
        **os.environ,
        **{f"{library}_THREADS": "1" for library in _THREAD_COUNTS},
        **({"TMPDIR": str(scratch)} if scratch else {}),
        "PYTHONHASHSEED": "0",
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
            assert process.stdin
            with contextlib.suppress(BrokenPipeError):
                # Pickled twice, so that the process empties the pipe before it imports anything.
                pickle.dump(pickle.dumps((function, arguments)), process.stdin)
                process.stdin.flush()
            return _outcome(process, answers, noise)
        finally:
            process.kill()
            process.communicate()


def _outcome(process: subprocess.Popen[bytes], answers: IO[bytes], noise: IO[bytes]) -> Any:
    try:
        while (message := pickle.load(answers))[0] == "progress":
            _log.info("%s", message[1])
    except (EOFError, pickle.UnpicklingError):
        status = process.wait()
        noise.seek(0)
        last_words = noise.read()[-2000:].decode(errors="replace").strip().rpartition("\n")[2]
        raise Error(
            f"A worker process ended early, with status {status}. {last_words}\n"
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
