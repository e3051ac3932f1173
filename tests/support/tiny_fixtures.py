import contextlib
import shutil

import psutil
import pytest
import tiny

from weightship.checks.logits import not_run_if_too_large
from weightship.targets.compressed.target import CompressedTarget


@pytest.fixture(scope="session")
def _trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    return folder, tiny.save_adapter(folder / "adapter", tiny.save_base(folder / "base"))


@pytest.fixture
def base(_trained, tmp_path):
    """A Llama's folder that the test may damage."""
    return shutil.copytree(_trained[0] / "base", tmp_path / "base")


@pytest.fixture
def adapter(_trained, base, tmp_path):
    """A LoRA on `base`."""
    folder = shutil.copytree(_trained[0] / "adapter", tmp_path / "adapter")
    tiny.edit_json(folder / "adapter_config.json", base_model_name_or_path=str(base))
    return folder


@pytest.fixture
def live(_trained):
    """`adapter` on `base`, unmerged."""
    return _trained[1]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "releases" / "out"


@pytest.fixture
def no_recorded_answers(monkeypatch):
    """For tests that count the comparison's reads. A chat model's answers take further passes."""
    monkeypatch.setattr("weightship.checks.server.recording.probes_for", lambda *_: None)


@pytest.fixture
def refused(out):
    """Asserts that a recipe is bad input, that the message has these words, and no output."""
    import weightship

    def check(checkpoint, *words, **recipe):
        with pytest.raises(weightship.InputError) as caught:
            tiny.release(checkpoint, out, **recipe)
        for word in words:
            assert str(word) in str(caught.value)
        assert not out.parent.exists()

    return check


@pytest.fixture
def little_memory(monkeypatch):
    """Gives a block in which FP8's check lacks memory, as that of a user's own target may."""
    check = CompressedTarget.check

    def if_it_fits(self, folder, reference):
        skipped = not_run_if_too_large(reference.model, "fp8 in transformers")
        return skipped or check(self, folder, reference)

    monkeypatch.setattr(CompressedTarget, "check", if_it_fits)

    @contextlib.contextmanager
    def limited():
        memory = psutil.virtual_memory()._replace(available=1000)
        with monkeypatch.context() as patch:
            patch.setattr(psutil, "virtual_memory", lambda: memory)
            yield

    return limited
