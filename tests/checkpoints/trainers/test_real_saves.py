"""The folders that trainers really wrote, released with every check."""

import json
import shutil

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints.trainers.judging import assert_as_trained, refusal, released


@pytest.mark.parametrize(
    "folder",
    [
        *("mlx-lora", "mlx-lora/0000004_adapters.safetensors", "mlx-dora", "mlx-full"),
        *("torchtune/epoch_0", "swift/checkpoint-*", "trl-policy", "trl-lora-policy"),
        *("llama-factory-sft", "llama-factory-reward", "llama-factory-lora-reward"),
    ],
)
def test_the_release_is_what_was_trained(folder, saves):
    release = released(folder)
    assert_as_trained(release, folder.partition("/")[0])
    heads = [name for name in load_file(release / "model.safetensors") if "_head" in name]
    assert heads == ([] if "reward" in folder else ["lm_head.weight"])
    assert not list(release.glob("*adapter*")) + list(release.glob("value_head*"))


def test_a_pattern_takes_the_last_of_mlx_lms_saves(saves):
    for step in (4, 2):  # As a copy may leave them.
        (saves / f"mlx-lora/000000{step}_adapters.safetensors").touch()
    release = released("mlx-lora/*_adapters.safetensors")
    assert tiny.read_json(release / "release.json")["origin"]["step"] == 4


def test_mlx_lms_factors_on_experts_or_embeddings_are_refused(saves):
    factors = {"model.embed_tokens.lora_a": torch.ones(260, 8)}
    tiny.edit_tensors(saves / "mlx-lora/adapters.safetensors", lambda tensors: tensors | factors)
    assert "mlx_lm.fuse" in refusal("mlx-lora")


@pytest.mark.parametrize(
    "name",
    [
        *("gptq-2", "gptq-3", "gptq-4", "gptq-8", "awq", "compressed-W4A16", "compressed-W8A16"),
        *("compressed-W4A16_ASYM", "compressed-W8A8", "compressed-NVFP4A16", "compressed-MXFP4A16"),
    ],
)
def test_a_quantised_model_is_what_its_library_computes(name, saves):
    folder = quantised_base(saves, name)
    release = released(folder, verify={"behaviour": name in ("gptq-4", "awq")})
    # Their libraries compute these two in 16 bits.
    assert_as_trained(release, name, {"compressed-NVFP4A16": 0.05, "awq": 0.01}.get(name, 2e-4))
    assert load_file(release / "model.safetensors").keys() == load_file(BASE).keys()
    assert "quantization_config" not in tiny.read_json(release / "config.json")


BASE = "base/model.safetensors"


def quantised_base(saves, name):
    folder, own = shutil.copytree(saves / "base", saves / "quantised"), saves / name
    others = {key: tensor for key, tensor in load_file(BASE).items() if "_proj." not in key}
    save_file(others | load_file(own / "quantised.safetensors"), folder / "model.safetensors")
    settings = json.loads((own / "quantization_config.json").read_text())
    tiny.edit_json(folder / "config.json", quantization_config=settings)
    return folder


def test_an_adapter_merges_into_the_quantised_base_that_it_was_trained_on(saves):
    folder = quantised_base(saves, "gptq-4")
    plain = released(folder)
    assert_as_trained(plain, "gptq-4")
    live = tiny.save_adapter(saves / "adapter", plain)
    tiny.edit_json(saves / "adapter/adapter_config.json", base_model_name_or_path=str(folder))
    tiny.assert_same_logits(released("adapter"), live)


def test_gptqs_second_format_has_true_zero_points(saves):
    folder = quantised_base(saves, "gptq-4")
    settings = {"quant_method": "gptq", "group_size": 16, "checkpoint_format": "gptq_v2"}
    tiny.edit_json(folder / "config.json", quantization_config=settings)
    # As GPTQModel converts them.
    tiny.edit_tensors(
        folder / "model.safetensors",
        lambda tensors: {k: t + 0x11111111 if "qzeros" in k else t for k, t in tensors.items()},
    )
    assert_as_trained(released(folder), "gptq-4")


@pytest.mark.parametrize(
    ("name", "leaf", "change", "words"),
    [
        ("gptq-4", "qzeros", None, "qzeros is missing"),
        ("gptq-4", "g_idx", lambda order: order + 1, "do not fit"),
        ("gptq-4", "qweight", lambda words: words[:-1], "do not fit"),
        ("awq", "scales", lambda scales: scales[:1], "do not fit"),
        ("awq", "qweight", torch.Tensor.float, "no row of"),
        ("compressed-W4A16_ASYM", "weight_zero_point", None, "weight_zero_point is missing"),
        ("compressed-W4A16", "weight_shape", lambda shape: 3 * shape, "fits no one scheme"),
    ],
)
def test_a_damaged_quantised_layer_is_refused(name, leaf, change, words, saves):
    def spoil(tensors):
        tensor = tensors.pop(key := f"model.layers.1.mlp.down_proj.{leaf}")
        return tensors | ({key: change(tensor).contiguous()} if change else {})

    tiny.edit_tensors(quantised_base(saves, name) / "model.safetensors", spoil)
    assert words in refusal("quantised")
