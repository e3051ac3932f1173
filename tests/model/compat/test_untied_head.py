"""No export, and no printed command, leads to a runtime that would drop the trained head."""

import families
import pytest
import tiny

import weightship
from weightship.recipe.targets import Gguf
from weightship.targets.gguf.target import GgufTarget
from weightship.tasks import extend_vocab, load_checkpoint


def save_lora(tmp_path, family, *modules):
    base = families.save_base(tmp_path / "base", family)
    families.save_lora(tmp_path / "adapter", base, target_modules=list(modules))
    return tmp_path / "adapter"


def test_vllm_is_told_to_run_transformers_code(tmp_path, out):
    pytest.importorskip("compressed_tensors")
    adapter = save_lora(tmp_path, "gemma2", "q_proj", "lm_head")
    release = tiny.release(adapter, out, compressed={"schemes": ["fp8"]})
    (note,) = [note for note in release.notes if "vllm serve" in note]
    assert "--model-impl transformers" in note
    assert "--model-impl transformers" in (out / "fp8/README.md").read_text()


@pytest.mark.parametrize("family", ["gemma2", "lfm2"])
def test_mlx_is_refused_before_any_weight_is_written(family, tmp_path, refused):
    pytest.importorskip("mlx_lm")
    refused(save_lora(tmp_path, family, "lm_head"), "mlx-lm has no separate head", mlx=True)


def test_gguf_is_refused_before_any_weight_is_written(tmp_path):
    plan = extend_vocab(load_checkpoint(save_lora(tmp_path, "gemma2", "lm_head")), {})
    (target,) = GgufTarget.from_settings(Gguf())
    with pytest.raises(weightship.InputError, match=r"llama\.cpp has no separate head"):
        target.describe(plan)
