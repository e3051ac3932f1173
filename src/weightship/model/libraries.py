"""Calls into transformers and PEFT, without their chatter and with their failures explained."""

import contextlib
import importlib
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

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


def index_models_once() -> None:
    """transformers reads the source of all its models twice, at 0.6 s a time, to list their names.

    Its cache is too small to spare the second time. Call this before a config class is loaded.
    """
    if "transformers.models" in sys.modules:
        return
    from transformers.utils import import_utils

    read_names = import_utils.create_import_structure_from_path
    folder = Path(import_utils.__file__).parents[1] / "models"

    def with_first_reading(path: str) -> Any:
        return read_names(folder if Path(path) == folder / "__init__.py" else path)

    vars(import_utils)["create_import_structure_from_path"] = with_first_reading
    try:
        importlib.import_module("transformers.models")
    finally:
        import_utils.create_import_structure_from_path = read_names


def put_off_scipy() -> None:
    """transformers imports scipy, for 0.6 s and 35 MB, with the losses of object detectors.

    Those get a function that imports it when called. Call this before a model class is loaded.
    """
    name = "scipy.optimize"
    if name in sys.modules:
        return

    def linear_sum_assignment(*arguments: Any, **options: Any) -> Any:
        return importlib.import_module(name).linear_sum_assignment(*arguments, **options)

    stand_in = sys.modules[name] = ModuleType(name)
    vars(stand_in)["linear_sum_assignment"] = linear_sum_assignment
    try:
        importlib.import_module("transformers.loss.loss_utils")
    finally:
        del sys.modules[name]
