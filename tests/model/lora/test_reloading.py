"""An adapter that PEFT saves and cannot load again is merged and proven all the same."""

import pytest

from benchmarks.sweep import bases, judging
from benchmarks.sweep.results import Case, Outcome


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_next", "laguna"], ids=["rank doubled", "renamed twice"])
def test_it_answers_like_the_live_model(family, tmp_path):
    inputs = bases.save_base(family, tmp_path / "base")
    result = judging.try_case(Case(family, "lora", "folder"), tmp_path / "base", inputs, tmp_path)
    assert result.outcome == Outcome.RIGHT, result.detail
