"""A new task, with its metric, is one module in `model_tasks`, and no other edit."""

import subprocess
import sys
from pathlib import Path

import pytest
import task_models
import tiny
import transformers

import weightship
from weightship import model_tasks
from weightship.model_tasks.registry import all_tasks


@pytest.fixture
def toy_module(monkeypatch):
    """Makes `toy/fill_mask.py` a module of the package."""
    folders = [*model_tasks.__path__, str(Path(__file__).with_name("toy"))]
    monkeypatch.setattr(model_tasks, "__path__", folders)
    all_tasks.cache_clear()
    yield
    all_tasks.cache_clear()


def release(folder, letter):
    """Releases a model that always guesses `letter`."""
    checkpoint = task_models.save_bert(folder / letter, transformers.BertForMaskedLM)

    def favour_the_letter(tensors):
        tensors["cls.predictions.bias"][task_models.word_pieces().vocab[letter]] = 20

    tiny.edit_tensors(checkpoint / "model.safetensors", favour_the_letter)
    (folder / "gaps.csv").write_text("masked,letter\na [MASK],b\nc [MASK],b\n[MASK] d,c\n")
    keys = {"evaluate": {"dataset": str(folder / "gaps.csv")}, "latest": folder / "out/latest"}
    return tiny.release(checkpoint, folder / "out/{id}", **keys)


def test_a_toy_task_is_recognised_proven_gated_and_on_the_card(toy_module, tmp_path):
    first = release(tmp_path, "b")
    assert first.promoted and first.manifest.model.task == "fill-mask"
    assert any("fill-mask" in str(check) for check in first.manifest.checks)
    card = (first.path / "README.md").read_text()
    assert "pipeline_tag: fill-mask" in card and 'fill("a [MASK] c")' in card

    second = release(tmp_path, "c")
    (found,) = second.evaluation.comparisons
    assert (second.state, found.metric) == ("held", "hits")
    assert (found.value, found.baseline) == pytest.approx((1 / 3, 2 / 3))


def test_without_its_module_the_toys_records_are_refused(tmp_path):
    with pytest.raises(weightship.InputError, match="no record to evaluate on"):
        release(tmp_path, "b")


def test_stored_scores_are_compared_without_the_libraries_that_run_a_model():
    heavy = "torch", "transformers", "sentence_transformers", "soundfile", "PIL"
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({heavy}));"
        "import weightship.evaluation.gate; weightship.evaluation.metric_choice.all_metrics()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
