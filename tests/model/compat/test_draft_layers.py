"""A release holds the layers for multi-token prediction that its config counts."""

import families
import pytest
import tiny
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

import weightship
from weightship import record_witness

COUNTS = {"qwen3_5": "mtp_num_hidden_layers", "deepseek_v3": "num_nextn_predict_layers"}


def weights(folder):
    return load_file(folder / "model.safetensors")


def count_in(folder, family):
    config = tiny.read_json(folder / "config.json")
    return config.get("text_config", config)[COUNTS[family]]


def assert_answers_like(release, live):
    tiny.assert_same_logits(release, live)
    weightship.verify(release)


@pytest.mark.parametrize("family", COUNTS)
def test_full_fine_tune_counts_no_layer_that_it_lacks(family, tmp_path, out):
    checkpoint = tmp_path / "checkpoint"
    live = families.save_full(checkpoint, families.save_base(tmp_path / "base", family))
    record_witness(live, AutoTokenizer.from_pretrained(checkpoint), checkpoint)
    assert count_in(checkpoint, family) == 1
    release = tiny.release(checkpoint, out)
    assert count_in(out, family) == 0
    assert any(check.name.startswith("witness") for check in release.manifest.checks)
    assert_answers_like(out, live)


@pytest.mark.parametrize("family", ["qwen3_next", "deepseek_v3"])
def test_full_fine_tune_takes_the_layers_of_its_base(family, tmp_path, out):
    base = families.save_base(tmp_path / "base", family, torch.bfloat16)
    live = families.save_full(tmp_path / "checkpoint", base)
    tiny.release(tmp_path / "checkpoint", out, base=base)
    dropped = weights(base).keys() - weights(tmp_path / "checkpoint").keys()
    released, published = weights(out), weights(base)
    assert dropped
    assert all(released[name].equal(published[name].float()) for name in dropped)
    assert {tensor.dtype for tensor in released.values()} == {torch.float32}
    assert family not in COUNTS or count_in(out, family) == 1
    assert_answers_like(out, live)


def test_layers_of_another_size_are_not_taken(tmp_path, out):
    families.save_full(tmp_path / "tuned", families.save_base(tmp_path / "base", "glm4_moe"))
    other = families.save_base(tmp_path / "other", "glm4_moe", moe_intermediate_size=32)
    tiny.release(tmp_path / "tuned", out, base=other)
    assert weights(out).keys() == weights(tmp_path / "tuned").keys()
    assert tiny.read_json(out / "config.json")["num_nextn_predict_layers"] == 0


def test_added_tokens_get_rows_in_the_draft_layers_copies(tmp_path, out):
    base = families.save_base(tmp_path / "base", "deepseek_v3")
    families.save_lora(tmp_path / "adapter", base)
    tiny.release(tmp_path / "adapter", out, vocab={"add_tokens": ["<a>"], "pad_to_multiple": 512})
    released = weights(out)
    draft = f"model.layers.{tiny.read_json(out / 'config.json')['num_hidden_layers']}"
    assert len(released["lm_head.weight"]) > len(weights(base)["lm_head.weight"])
    assert released[f"{draft}.shared_head.head.weight"].equal(released["lm_head.weight"])
    assert released[f"{draft}.embed_tokens.weight"].equal(released["model.embed_tokens.weight"])
