"""mlx-lm answers like a fine-tune that differs from its published family, or refuses it at once."""

import families
import numpy as np
import pytest
import tiny
import torch

import weightship
from benchmarks.sweep import bases, formats, judging
from benchmarks.sweep.results import Case, Outcome
from tests.targets.gguf import kit
from weightship.targets.mlx.target import MlxTarget

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("family", "tuning"),
    [
        ("gpt_oss", "lora"),
        ("gemma4", "full"),
        ("deepseek_v3", "lora"),
        ("gemma3n_text", "full"),
        ("glm4_moe", "full"),
    ],
)
def test_it_answers_like_the_live_model(family, tuning, tmp_path):
    inputs = bases.save_base(family, tmp_path / "base")
    result = judging.try_case(Case(family, tuning, "mlx"), tmp_path / "base", inputs, tmp_path)
    assert result.outcome == Outcome.RIGHT, result.detail


@pytest.mark.parametrize(
    ("family", "key", "lack"),
    [
        ("phi4", "original_max_position_embeddings", "LongRoPE's long factors"),
        ("gemma2", "sliding_window", "lacks the attention window"),
    ],
)
def test_what_mlx_lm_gets_wrong_at_length_needs_a_promised_context(family, key, lack, tmp_path):
    model = families.save_base(tmp_path / "base", family)
    tiny.edit_json(model / "config.json", **{key: 80})
    recipe = {"checkpoint": model, "output": tmp_path / "out"}
    with pytest.raises(weightship.InputError, match=rf"(?s){lack}.*mlx\.context_length to 80"):
        weightship.run(recipe | {"mlx": True}, dry_run=True)

    folder = weightship.run(recipe | {"mlx": {"bits": "none", "context_length": 80}}).path / "mlx"
    assert "within 80 tokens" in (folder / "README.md").read_text()
    ids, live = torch.arange(40, 160)[None], families.load(model)

    def error(length):
        inputs = {"input_ids": ids[:, :length]}
        return np.abs(formats.in_mlx_lm(folder, inputs) - bases.answer(live, inputs).numpy()).max()

    # If the last figure falls, mlx-lm has learnt what it lacked, and the refusal can go.
    assert error(80) < 1e-3 and error(120) > 0.1


def test_gemma_4_with_an_untied_head(tmp_path):
    inputs = bases.save_base("gemma4", tmp_path / "base")
    live = families.save_lora(tmp_path / "lora", tmp_path / "base", target_modules=["lm_head"])
    recipe = {"checkpoint": tmp_path / "lora", "output": tmp_path / "out", "mlx": {"bits": "none"}}
    found = formats.in_mlx_lm(weightship.run(recipe).path / "mlx", inputs)
    np.testing.assert_allclose(found, bases.answer(live, inputs), atol=1e-3)


def test_rounding_norms_to_bfloat16_counts_as_a_loss_of_quality(tmp_path):
    model = families.save_base(tmp_path / "base", "qwen3_next", torch.bfloat16)
    recipe = {"checkpoint": model, "output": tmp_path / "out"}
    with pytest.raises(weightship.CheckFailed, match=r"serving\.dtype: float32"):
        weightship.run(recipe | {"mlx": {"bits": "none", "max_kl": 1e-7}})
    checks = kit.checks(weightship.run(recipe | {"mlx": True}))
    assert checks["mlx in mlx-lm"].status == checks["mlx quality"].status == "passed"


def test_an_export_with_the_long_factors_is_caught(tmp_path, monkeypatch):
    model = families.save_base(tmp_path / "base", "phi4")
    write = MlxTarget.write

    def with_saved_factors(self, saved, folder):
        written, config = write(self, saved, folder), tiny.read_json(saved.folder / "config.json")
        tiny.edit_json(folder / "config.json", rope_scaling=config["rope_scaling"])
        return written

    monkeypatch.setattr(MlxTarget, "write", with_saved_factors)
    mlx = {"context_length": 80}
    with pytest.raises(weightship.CheckFailed, match="saved weights do not answer"):
        weightship.run({"checkpoint": model, "output": tmp_path / "out", "mlx": mlx})


def test_a_tensor_that_mlx_lm_has_no_place_for_is_named_by_a_dry_run(tmp_path):
    sizes = {"head_dim": 16, "attention_bias": True}
    model = kit.save_model(tmp_path / "model", "qwen3", dtype=torch.float32, **sizes)
    with pytest.raises(weightship.InputError, match=r"mlx-lm cannot convert .*k_proj\.bias"):
        weightship.run({"checkpoint": model, "output": tmp_path / "out", "mlx": True}, dry_run=True)
