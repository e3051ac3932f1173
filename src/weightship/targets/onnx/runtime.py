"""Imports onnxruntime with its telemetry off, and reports its errors as failed checks."""

import contextlib
import importlib
import os
from collections.abc import Iterator
from typing import Any

from weightship.errors import CheckFailed, Error, first_line

GRAPH = "model.onnx"


def import_onnxruntime(module: str = "onnxruntime") -> Any:
    """Switches onnxruntime's telemetry off, and then imports and returns `module`.

    This changes the environment, so call it in a worker process.
    """
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    return importlib.import_module(module)


def import_builder(module: str) -> Any:
    """Imports a module of onnxruntime-genai's builder, by the name that the builder itself uses."""
    import_onnxruntime("onnxruntime_genai.models")  # That puts its folder on the path.
    return importlib.import_module(module)


@contextlib.contextmanager
def running_in(runtime: str) -> Iterator[None]:
    """Turns any library's error within the block into CheckFailed, which names the `runtime`."""
    try:
        yield
    except Error:
        raise
    except Exception as error:  # onnxruntime's errors share no class.
        reason = f"{type(error).__name__}: {first_line(error)}"
        raise CheckFailed(f"{runtime} cannot run onnx/: {reason}") from None
