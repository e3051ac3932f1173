"""Runs functions in forks of this process, which has imported the libraries once for all.

A fork hangs if MLX or several of torch's threads have run before it. So models run only in forks.
"""

import contextlib
import gc
import multiprocessing
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any

import psutil

import weightship
from weightship.processes import isolated

MEMORY_LIMIT = 6 << 30


class Died(weightship.Error):
    """A fork raised a foreign exception, was killed, or went over its time or memory."""


def forked(
    function: Callable[..., Any],
    *arguments: Any,
    seconds: float = float("inf"),
    meanwhile: Callable[[], object] | None = None,
) -> Any:
    """Calls a function in a fork, and returns its result or raises its own error or an OSError.

    Raises Died for any other end. No process that the fork started outlives the call.
    """
    reading, writing = multiprocessing.Pipe(duplex=False)

    def work() -> None:
        """Sends the function's result and its error to the parent."""
        try:
            writing.send((function(*arguments), None))
        except (weightship.Error, OSError) as error:
            writing.send((None, error))
        except Exception as error:
            traceback.print_exc()
            writing.send((None, Died(describe(error))))

    process = multiprocessing.get_context("fork").Process(target=work)
    # The fork must not collect this process's garbage: a session of onnxruntime would wait there
    # for threads that the fork lacks.
    gc.freeze()
    process.start()
    gc.unfreeze()
    writing.close()
    fork, deadline = psutil.Process(process.pid), time.monotonic() + seconds
    try:
        if meanwhile:
            meanwhile()
        while not reading.poll(1):
            if time.monotonic() > deadline:
                raise Died(f"It took more than {seconds:.0f} seconds.")
            if fork.memory_info().rss > MEMORY_LIMIT:
                raise Died(f"It took more than {MEMORY_LIMIT >> 30} GiB of memory.")
        result, error = reading.recv()
    except EOFError:
        process.join()
        raise Died(f"The process ended with status {process.exitcode}.") from None
    finally:
        _kill(fork)
        process.join()
        reading.close()
    if error:
        raise error
    return result


def describe(error: BaseException) -> str:
    """Returns an exception's type and text, and the function that raised it."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} in {place.name}: {error}"


def fork_workers() -> None:
    """Makes weightship fork its workers, each of which would spend seconds on imports."""
    real = isolated.run_isolated
    for name, module in list(sys.modules.items()):
        if name.startswith("weightship.") and vars(module).get("run_isolated") is real:
            module.run_isolated = in_a_fork


def in_a_fork(
    function: Callable[..., Any],
    *arguments: Any,
    meanwhile: Callable[[], object] | None = None,
    **_: object,
) -> Any:
    """Does what `run_isolated` does, in a fork."""

    def work() -> Any:
        """Calls the function without the installed `gguf`, as the converter brings its own."""
        for name in [name for name in sys.modules if name.partition(".")[0] == "gguf"]:
            del sys.modules[name]
        return function(*arguments)

    return forked(work, meanwhile=meanwhile)


def _kill(process: psutil.Process) -> None:
    """Kills a process and its descendants."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for each in (*process.children(recursive=True), process):
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
