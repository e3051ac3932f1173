import dataclasses
import shutil

import pytest
import tiny

from tests.targets.gguf import kit
from weightship.targets.gguf import ollama, ollama_answers, ollama_pictures, target


@pytest.fixture
def quick(monkeypatch):
    """For tests that are about neither the worker processes nor Ollama."""
    kit.llama_cpp()
    kit.fork_workers(monkeypatch)
    for module in (ollama, ollama_answers, ollama_pictures):
        monkeypatch.setattr(module, "find_ollama", lambda: None)


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return kit.save_model(tmp_path_factory.mktemp("gguf") / "base")


@pytest.fixture(scope="session")
def light_adapter(base):
    """It moves the logits less than 8-bit quantisation does."""
    tiny.save_adapter(base.with_name("light"), base, size=0.003)
    return base.with_name("light")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "releases" / "out"


@pytest.fixture
def misled(monkeypatch, tmp_path):
    """Gives the converter a copy of the saved model, after an edit."""

    def install(edit):
        write = target.GgufTarget.write

        def write_from_a_copy(self, model, folder):
            copy = shutil.copytree(model.folder, tmp_path / "misleading")
            edit(copy)
            return write(self, dataclasses.replace(model, folder=copy), folder)

        monkeypatch.setattr(target.GgufTarget, "write", write_from_a_copy)

    return install
