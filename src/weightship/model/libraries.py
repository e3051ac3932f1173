"""Calls into transformers and PEFT, without their chatter and with their failures explained."""

import contextlib
import logging
import threading
import warnings
from collections.abc import Iterator

from weightship.errors import Error, InputError, first_line

_turn = threading.RLock()
_log = logging.getLogger(__name__)


@contextlib.contextmanager
def torch_lock() -> Iterator[None]:
    """Lets one run of this process at a time import and use torch, transformers and PEFT.

    They change the whole process for a moment (`tie_weights`, `torch.nn.init`, the default dtype)
    and then put back what they found, as we do with warnings and thread counts. Where two threads
    overlap, the second finds the first one's stand-in, and puts that back for good.
    """
    if not _turn.acquire(blocking=False):
        _log.info("Waiting for another run in this process")
        _turn.acquire()
    try:
        yield
    finally:
        _turn.release()


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Their warnings concern things that we check ourselves, and treat as errors."""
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
    """Turns whatever a library raises about the user's files into an InputError."""
    try:
        with quietly():
            yield
    except Error:
        raise
    except Exception as error:
        raise InputError(f"{what_failed}: {first_line(error)}\n{hint}".strip()) from error
