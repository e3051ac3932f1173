"""Imports onnxruntime with its telemetry off, and names the graph's file."""

import importlib
import os
from typing import Any

GRAPH = "model.onnx"


def import_onnxruntime(module: str = "onnxruntime") -> Any:
    """Switches onnxruntime's telemetry off, and then imports and returns `module`.

    This changes the environment, so call it in a worker process.
    """
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    return importlib.import_module(module)
