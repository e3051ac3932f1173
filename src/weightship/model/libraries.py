"""Calls into transformers and PEFT, without their chatter and with their failures explained."""

import contextlib
import warnings
from collections.abc import Iterator

from weightship.errors import Error, InputError, first_line


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Their warnings concern things that we check ourselves, and treat as errors."""
    from transformers.utils import logging

    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    with warnings.catch_warnings(action="ignore"):
        logging.set_verbosity(logging.CRITICAL)
        logging.disable_progress_bar()
        try:
            yield
        finally:
            logging.set_verbosity(verbosity)
            if had_bars:
                logging.enable_progress_bar()


@contextlib.contextmanager
def explained(what_failed: str, way_out: str = "") -> Iterator[None]:
    """Turns whatever a library raises about the user's files into an InputError."""
    try:
        with quietly():
            yield
    except Error:
        raise
    except Exception as error:
        raise InputError(f"{what_failed}: {first_line(error)}\n{way_out}".strip()) from error
