import shutil

import pytest
import tiny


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
    monkeypatch.setattr("weightship.checks.server.recording._prompts", lambda *_: {})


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
