import dataclasses
import importlib
import shutil

import pytest
import tiny

import weightship
from tests.targets.gguf import kit
from weightship.checkpoints.checkpoint import open_checkpoint
from weightship.targets.compressed import outputs_check
from weightship.targets.compressed import target as compressed
from weightship.targets.mlx.target import MlxTarget
from weightship.targets.onnx import target as onnx

TARGETS = {
    "fp8": (compressed.CompressedTarget, {"compressed": {"schemes": "fp8"}}),
    "int8": (compressed.CompressedTarget, {"compressed": {"schemes": "int8"}}),
    "mlx": (MlxTarget, {"mlx": {"bits": 4}}),
    "onnx": (onnx.OnnxTarget, {"onnx": True}),
}


@pytest.fixture
def quick(monkeypatch):
    """For tests that are not about the worker processes."""
    # Once here, so that no fork has to.
    for module in ("compressed_tensors", "onnxscript", "torch._dynamo"):
        importlib.import_module(module)
    # Not MLX: once anything in this process has used it, a fork waits for its threads for ever.
    for target in (outputs_check, onnx):
        monkeypatch.setattr(target, "run_isolated", kit.in_a_fork)


@pytest.fixture(scope="session")
def decoder(tmp_path_factory):
    return kit.save_model(tmp_path_factory.mktemp("runtimes") / "base")


@pytest.fixture(scope="session")
def light(decoder):
    """An adapter that moves the logits less than 8-bit quantisation does."""
    tiny.save_adapter(decoder.with_name("light"), decoder, size=0.003)
    return decoder.with_name("light")


@pytest.fixture
def stopped(monkeypatch, tmp_path):
    """`before` edits what the writer reads, and `after` what it wrote."""

    def check(name, checkpoint, message, before=lambda _: None, after=lambda _: None):
        kind, recipe = TARGETS[name]
        write = kind.write

        def faulty(self, model, folder):
            copy = shutil.copytree(model.folder, tmp_path / "misleading")
            before(copy)
            tensors = open_checkpoint(str(copy)).weights.tensors
            written = write(self, dataclasses.replace(model, folder=copy, tensors=tensors), folder)
            after(folder)
            return written

        monkeypatch.setattr(kind, "write", faulty)
        with pytest.raises(weightship.CheckFailed, match=message):
            tiny.release(checkpoint, tmp_path / "releases/out", **recipe)
        assert not (tmp_path / "releases").exists()

    return check
