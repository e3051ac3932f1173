"""Imports coremltools on demand, and lists the libraries to hide from it in a worker process."""

import functools
import logging
import warnings
from typing import Any

# coremltools imports each of these that it finds, which takes seconds.
OTHER_FRAMEWORKS = ("tensorflow", "sklearn", "xgboost", "torchvision", "torchaudio", "torchao")


@functools.cache
def load_coremltools() -> Any:
    """Imports coremltools without its warnings about the platform and library versions."""
    logging.getLogger("coremltools").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import coremltools

    return coremltools
