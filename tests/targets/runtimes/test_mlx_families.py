"""mlx-lm answers like a fine-tune that differs from its published family, or refuses it at once."""

import families
import pytest
import torch

import weightship
from benchmarks.sweep import bases, judging
from benchmarks.sweep.results import Case, Outcome
from tests.targets.gguf import kit

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("family", "tuning"), [("gpt_oss", "lora"), ("gemma4", "full"), ("deepseek_v3", "lora")]
)
def test_it_answers_like_the_live_model(family, tuning, tmp_path):
    inputs = bases.save_base(family, tmp_path / "base")
    result = judging.try_case(Case(family, tuning, "mlx"), tmp_path / "base", inputs, tmp_path)
    assert result.outcome == Outcome.RIGHT, result.detail


def test_long_rope_is_refused_by_a_dry_run(tmp_path):
    recipe = {"checkpoint": families.save_base(tmp_path / "base", "phi4"), "mlx": True}
    with pytest.raises(weightship.InputError, match="LongRoPE's factors for long texts"):
        weightship.run(recipe | {"output": tmp_path / "out"}, dry_run=True)


def test_a_tensor_that_mlx_lm_has_no_place_for_is_named_by_a_dry_run(tmp_path):
    sizes = {"head_dim": 16, "attention_bias": True}
    model = kit.save_model(tmp_path / "model", "qwen3", dtype=torch.float32, **sizes)
    with pytest.raises(weightship.InputError, match=r"mlx-lm cannot convert .*k_proj\.bias"):
        weightship.run({"checkpoint": model, "output": tmp_path / "out", "mlx": True}, dry_run=True)
