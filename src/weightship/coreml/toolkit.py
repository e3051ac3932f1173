"""Imports coremltools without its warnings about this platform and other libraries' versions."""

import functools
import logging
import warnings
from typing import Any


@functools.cache
def load_coremltools() -> Any:
    logging.getLogger("coremltools").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import coremltools

    return coremltools
