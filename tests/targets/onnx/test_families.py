"""The text model of a vision-language model is exported, unless its tower was trained."""

import families
import pytest

import weightship
from benchmarks.sweep import bases, judging
from benchmarks.sweep.results import Case, Outcome

pytestmark = pytest.mark.slow


def test_gemma_3_answers_like_the_live_model(tmp_path):
    inputs = bases.save_base("gemma3", tmp_path / "base")
    result = judging.try_case(Case("gemma3", "lora", "onnx"), tmp_path / "base", inputs, tmp_path)
    assert result.outcome == Outcome.RIGHT, result.detail


def test_a_trained_tower_is_refused_by_a_dry_run(tmp_path):
    families.save_lora(tmp_path / "adapter", families.save_base(tmp_path / "base", "gemma3"))
    recipe = {"checkpoint": tmp_path / "adapter", "output": tmp_path / "out", "onnx": True}
    with pytest.raises(weightship.InputError, match="onnx would lose part of the training"):
        weightship.run(recipe, dry_run=True)
