"""Context managers that make calls into torch, transformers and PEFT safe and quiet.

Each imports its library only when it is entered, since runs that load no torch import this module.
"""

import contextlib
import logging
import random
import threading
import warnings
from collections.abc import Iterator

from weightship.errors import Error, InputError, first_line

_QUIET_SECONDS = 3  # Exports that run side by side wait for each other often, and briefly.

_lock = threading.RLock()
_log = logging.getLogger(__name__)


@contextlib.contextmanager
def torch_lock() -> Iterator[None]:
    """Lets only one run in this process at a time import and use torch, transformers and PEFT.

    These libraries patch process-wide state for a moment (`tie_weights`, `torch.nn.init`, the
    default dtype) and then restore what they found, as we do with warnings and thread counts. If
    two threads overlapped, the second would find the first one's patch, and restore that for good.
    The lock is re-entrant.
    """
    if not _lock.acquire(timeout=_QUIET_SECONDS):
        _log.info(
            "Waiting for another run in this process, or another export, to finish with torch"
        )
        _lock.acquire()
    try:
        yield
    finally:
        _lock.release()


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Silences Python's warnings, and transformers' log and progress bars, within the block.

    What transformers and PEFT warn about, we check ourselves and treat as errors.
    """
    from transformers.utils.logging import EmptyTqdm, get_logger, set_tqdm_hook

    logger = get_logger()
    with warnings.catch_warnings(action="ignore"), contextlib.ExitStack() as stack:
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
        # Not `disable_progress_bar`, which also erases the settings of huggingface_hub's bars.
        hook = set_tqdm_hook(lambda _, arguments, options: EmptyTqdm(*arguments, **options))
        stack.callback(set_tqdm_hook, hook)
        yield


@contextlib.contextmanager
def explained(what_failed: str, hint: str = "") -> Iterator[None]:
    """Turns any exception that a library raises within the block into an InputError.

    Warnings and transformers' log are silenced meanwhile. Use it around calls that read the user's
    files. weightship's own errors pass unchanged.

    Args:
        what_failed: The start of the message. The first line of the library's error follows.
        hint: A second line that tells the user what to do.
    """
    try:
        with quietly():
            yield
    except Error:
        raise
    except Exception as error:
        raise InputError(f"{what_failed}: {first_line(error)}\n{hint}".strip()) from error


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Keeps a model's code and the caller's torch settings from affecting each other.

    Within the block, torch defaults to float32 on the CPU, with no autocast. Afterwards the random
    states of Python, NumPy and torch are restored: PEFT draws initial values, wav2vec2 draws even
    on the meta device, and BigBird seeds NumPy. Use it to build or run a model.
    """
    import numpy as np
    import torch

    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state(legacy=False))
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        stack.enter_context(torch.autocast("cpu", enabled=False))
        if torch.get_default_device().type != "cpu":  # A device context slows every torch call.
            stack.enter_context(torch.device("cpu"))
        yield
