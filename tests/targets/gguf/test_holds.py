"""A Modelfile that Ollama has not proven is left out, or holds the release."""

import pytest

from tests.targets.gguf import kit, vision_kit
from weightship.release.proof import unproven_checks
from weightship.targets.gguf import ollama, ollama_answers, ollama_needs, ollama_pictures

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("with_ollama")]


@pytest.fixture
def with_ollama(quick, monkeypatch):
    for module in (ollama, ollama_answers, ollama_pictures):
        monkeypatch.setattr(module, "find_ollama", kit.ollama)


def test_too_little_memory_holds_it_until_a_run_has_enough(tmp_path, out, monkeypatch):
    base, latest = vision_kit.save_model(tmp_path / "base", vision_kit.idefics3), tmp_path / "live"
    with monkeypatch.context() as small:
        small.setattr(ollama_needs, "available_memory", lambda: 1000)
        held = kit.release(base, out, latest=str(latest))
    lacking = {check.name for check in unproven_checks(held.manifest)}
    assert lacking == {"Ollama answers", "Ollama picture"} and not latest.exists()
    kit.release(base, out, latest=str(latest))
    assert (latest / "gguf/Modelfile").exists()


def test_answers_without_probabilities_prove_nothing(base, out, monkeypatch):
    read = ollama_answers._read_answer
    monkeypatch.setattr(ollama_answers, "_read_answer", lambda body: read(body | {"logprobs": []}))
    assert "no probabilities" in kit.checks(kit.release(base, out))["Ollama Modelfile"].detail
    assert not (out / "gguf/Modelfile").exists()
