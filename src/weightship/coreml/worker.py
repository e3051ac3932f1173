"""Runs coremltools in a process of its own.

It prints to the terminal, imports every framework that it finds, and numbers ops with global
counters.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from weightship.errors import Error
from weightship.worker import Result, WorkerEnded, started

_NEVER_NEEDED = ("tensorflow", "sklearn", "xgboost", "torchvision", "torchaudio", "torchao")


def in_worker(
    function: Callable[..., Result],
    *arguments: Any,
    without: Sequence[str] = (),
    scratch: Path | None = None,
) -> Result:
    """Returns or raises what the function does. The arguments are those of `started`."""
    hidden = (*_NEVER_NEEDED, *without)
    with started(function, *arguments, without=hidden, scratch=scratch) as wait:
        try:
            return wait()
        except WorkerEnded as ending:
            raise Error(
                f"The Core ML process {ending}\n"
                "If it ran out of memory, free some or use shorter windows."
            ) from None
