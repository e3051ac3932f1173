import importlib

import pytest
import tiny

from tests.targets.gguf import kit
from weightship.targets.compressed import target as compressed
from weightship.targets.onnx import target as onnx


@pytest.fixture
def quick(monkeypatch):
    """For tests that are not about the worker processes."""
    # Once here, so that no fork has to.
    for module in ("compressed_tensors", "onnxscript", "torch._dynamo"):
        importlib.import_module(module)
    # Not MLX: once anything in this process has used it, a fork waits for its threads for ever.
    for target in (compressed, onnx):
        monkeypatch.setattr(target, "run_isolated", kit.in_a_fork)


@pytest.fixture(scope="session")
def decoder(tmp_path_factory):
    return kit.save_model(tmp_path_factory.mktemp("runtimes") / "base")


@pytest.fixture(scope="session")
def light(decoder):
    """An adapter that moves the logits less than 8-bit quantisation does."""
    tiny.save_adapter(decoder.with_name("light"), decoder, size=0.003)
    return decoder.with_name("light")
