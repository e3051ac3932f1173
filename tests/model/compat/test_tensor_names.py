"""However a full fine-tune was saved, its release has the names that the base is published with."""

import families
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file


def shapes(folder):
    tensors = load_file(folder / "model.safetensors")
    return {name: each.shape for name, each in tensors.items() if not name.startswith("mtp.")}


def tuned(tmp_path, family):
    """Returns a family's base, a full fine-tune's folder, and the live fine-tune."""
    base, checkpoint = families.save_base(tmp_path / "base", family), tmp_path / "checkpoint"
    return base, checkpoint, families.save_full(checkpoint, base)


@pytest.mark.parametrize("family", ["gemma3", "mixtral", "nemotron_h", "qwen2_5_vl"])
def test_checkpoint_with_the_loaded_models_names(family, tmp_path, out):
    base, checkpoint, live = tuned(tmp_path, family)
    live.save_pretrained(checkpoint, save_original_format=False)
    assert shapes(checkpoint) != shapes(base)
    tiny.release(checkpoint, out)
    assert shapes(out) == shapes(base)
    tiny.assert_same_logits(out, live)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5_moe"])
def test_checkpoint_of_a_model_that_was_built_from_its_config(family, tmp_path, out):
    base, checkpoint, live = tuned(tmp_path, family)
    rebuilt = type(live)._from_config(live.config)
    rebuilt.load_state_dict(live.state_dict())
    rebuilt.save_pretrained(checkpoint)
    assert shapes(checkpoint) != shapes(base)
    tiny.release(checkpoint, out, base=base)
    assert shapes(out) == shapes(base)
    tiny.assert_same_logits(out, live)


def test_state_dict_without_a_base_keeps_experts_fused(tmp_path, out):
    base, checkpoint, live = tuned(tmp_path, "qwen3_5_moe")
    (checkpoint / "model.safetensors").unlink()
    torch.save(live.state_dict(), checkpoint / "state.pt")
    tiny.release(checkpoint / "state.pt", out)
    assert shapes(out) == shapes(base)


@pytest.mark.parametrize("family", ["gemma3n_text", "gemma4"])
def test_layers_that_share_keys_and_values_get_their_tensors_back(family, tmp_path, out):
    base, checkpoint, live = tuned(tmp_path, family)
    assert shapes(checkpoint).keys() < shapes(base).keys()
    tiny.release(checkpoint, out)
    assert shapes(out) == shapes(base)
    tiny.assert_same_logits(out, live)


def test_text_part_of_a_multimodal_model_is_named_as_a_text_model(tmp_path, out):
    base = families.save_base(tmp_path / "base", "qwen3_5")
    live = transformers.AutoModelForCausalLM.from_pretrained(base).eval()
    live.save_pretrained(tmp_path / "checkpoint")
    assert all("language_model" in name for name in shapes(tmp_path / "checkpoint"))
    tiny.release(tmp_path / "checkpoint", out)
    assert shapes(out).keys() <= live.state_dict().keys()
    tiny.assert_same_logits(out, live)
