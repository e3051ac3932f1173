"""Qwen3-VL's experts are released with a row for each input, as they are published."""

import tiny
import torch
from architectures import tiny_model
from safetensors.torch import load_file

import weightship

EXPERTS = "model.language_model.layers.1.mlp.experts"


def test_experts_that_transformers_5_saved_are_turned(tmp_path, out):
    live = tiny_model("qwen3_vl_moe")
    live.save_pretrained(tmp_path / "model")
    assert weightship.record_witness(live, None, tmp_path / "model")
    tiny.release(tmp_path / "model", out, verify={"witness": "required"})
    stored, loaded = load_file(out / "model.safetensors"), tiny.load(out)
    for name in (f"{EXPERTS}.gate_up_proj", f"{EXPERTS}.down_proj"):
        assert torch.equal(stored[name], live.get_parameter(name).transpose(1, 2))
        assert torch.equal(loaded.get_parameter(name), live.get_parameter(name))


def test_square_experts_stay_as_transformers_reads_them(tmp_path, out):
    usual = tiny_model("qwen3_vl_moe")
    usual.config.text_config.moe_intermediate_size = usual.config.text_config.hidden_size
    live = type(usual)(usual.config)
    live.save_pretrained(tmp_path / "model")
    release = tiny.release(tmp_path / "model", out)
    assert any("experts, which are square" in each for each in release.manifest.changes)
    name = f"{EXPERTS}.down_proj"
    assert torch.equal(tiny.load(out).get_parameter(name), live.get_parameter(name))
