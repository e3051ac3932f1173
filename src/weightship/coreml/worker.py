"""Runs a function in a Python process of its own.

coremltools prints to the terminal, imports every framework that it finds, and numbers ops with
global counters. In a fresh process its output is captured, frameworks can be hidden from it, and
neither the caller's earlier work nor its thread count can change a byte.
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

_NEVER_NEEDED = ("tensorflow", "sklearn", "xgboost", "torchvision", "torchaudio", "torchao")
_THREAD_COUNTS = ("OMP_NUM", "OPENBLAS_NUM", "MKL_NUM", "VECLIB_MAXIMUM")

_log = logging.getLogger(__name__)


def in_worker(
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
    # -P: the working folder may be a model's, and its Python files must not be imported.
    command = [sys.executable, "-P", "-m", __name__, *_NEVER_NEEDED, *without]
    with tempfile.TemporaryFile() as noise:
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=noise, env=environment
        )
        try:
            outcome = _converse(process, (function, arguments))
        finally:
            process.kill()
            process.communicate()
        if outcome is None:
            noise.seek(0)
            last_words = noise.read()[-2000:].decode(errors="replace").strip().rpartition("\n")[2]
            raise Error(
                f"The Core ML process ended early, with status {process.returncode}. {last_words}\n"
                "If it ran out of memory, free some or use shorter windows."
            )
    kind, content = outcome
    if kind == "raised":
        raise content
    return content


def _converse(process: subprocess.Popen[bytes], job: object) -> tuple[str, Any] | None:
    assert process.stdin and process.stdout
    with contextlib.suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        pickle.dump(job, process.stdin)
        process.stdin.flush()
        while (message := pickle.load(process.stdout))[0] == "progress":
            _log.info("%s", message[1])
        return message
    process.wait()
    return None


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
    """Left alone, the process would go on writing to a staging folder that the next run owns."""
    os.read(0, 1)
    os._exit(1)


def _serve() -> None:
    channel = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    sys.modules.update(dict.fromkeys(sys.argv[1:]))  # type: ignore[arg-type]
    logging.getLogger("weightship").addHandler(_Progress(channel))
    logging.getLogger("weightship").setLevel(logging.INFO)
    try:
        function, arguments = pickle.load(sys.stdin.buffer)
        threading.Thread(target=_end_with_parent, daemon=True).start()
        _send(channel, "returned", function(*arguments))
    except (Error, OSError) as error:
        _send(channel, "raised", error)


if __name__ == "__main__":
    _serve()
