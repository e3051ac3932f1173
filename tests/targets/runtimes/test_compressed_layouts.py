"""8-bit folders name their experts, and the layers that stay as they are, as servers need."""

import re

import pytest
import tiny
import torch
import transformers
from architectures import tiny_model
from safetensors.torch import load_file

import weightship
from tests.targets.gguf import kit

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick")]

IDS = torch.arange(3, 40)[None]
# With every expert chosen, rounding cannot send a token to another one.
QWEN = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 48, "head_dim": 16}
GEMMA = {
    "num_experts": 4,
    "top_k_experts": 4,
    "moe_intermediate_size": 48,
    "enable_moe_block": True,
    "hidden_size_per_layer_input": 0,
    "head_dim": 16,
    "global_head_dim": 16,
}
GRANITE = {"num_local_experts": 4, "num_experts_per_tok": 4}


def save_stacked(folder, family, **settings):
    kit.save_model(folder, family, **settings)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.save_pretrained(folder, save_original_format=False)
    assert any(tensor.ndim == 3 for tensor in load_file(folder / "model.safetensors").values())
    return folder


def release(model, out, scheme="fp8"):
    return tiny.release(model, out, compressed={"schemes": scheme}, verify={"behaviour": False})


def ignored(folder):
    return tiny.read_json(folder / "config.json")["quantization_config"]["ignore"]


def is_ignored(module, entries):
    patterns = [entry.removeprefix("re:") for entry in entries if entry.startswith("re:")]
    return module in entries or any(re.match(pattern, module) for pattern in patterns)


def stacks_as_a_server_reads_them(folder, prefix):
    tensors = load_file(folder / "model.safetensors")

    def matrix(number, projection):
        name = f"{prefix}.experts.{number}.{projection}_proj.weight"
        assert tensors[name].element_size() == 1
        return tensors[name].float() * tensors[f"{name}_scale"].float()

    return {
        "gate_up_proj": torch.stack(
            [torch.cat([matrix(n, "gate"), matrix(n, "up")]) for n in range(4)]
        ),
        "down_proj": torch.stack([matrix(n, "down") for n in range(4)]),
    }


def test_transformers_reads_experts_that_were_stored_stacked(tmp_path, out):
    model = save_stacked(tmp_path / "model", "qwen3_moe", **QWEN)
    made = release(model, out)
    load = transformers.AutoModelForCausalLM.from_pretrained
    with torch.no_grad():
        expected, found = (
            load(f, dtype=torch.float32)(IDS).logits for f in (model, made.path / "fp8")
        )
    assert (found - expected).norm() < 0.15 * expected.norm()
    assert "transformers cannot" not in (made.path / "fp8/README.md").read_text()


@pytest.mark.parametrize(
    ("scheme", "family", "settings", "prefix"),
    [
        ("fp8", "gemma4_text", GEMMA, "model.layers.1"),
        ("fp8", "granitemoe", GRANITE, "model.layers.1.block_sparse_moe"),
        ("int8", "qwen3_moe", QWEN, "model.layers.1.mlp"),
    ],
)
def test_experts_that_only_servers_read(scheme, family, settings, prefix, tmp_path, out):
    model = kit.save_model(tmp_path / "model", family, **settings)
    folder = release(model, out, scheme).path / scheme
    live = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    for name, found in stacks_as_a_server_reads_them(folder, prefix).items():
        expected = live.get_parameter(f"{prefix}.experts.{name}")
        assert (found - expected).norm() < 0.04 * expected.norm()
    assert "transformers cannot load them" in (folder / "README.md").read_text()


def test_experts_that_were_stored_transposed(tmp_path, out):
    def transpose(tensors):
        for name in (name for name in tensors if ".experts." in name):
            tensors[name] = live.get_parameter(name).detach().transpose(1, 2).contiguous()

    live = tiny_model("qwen3_vl_moe")
    live.save_pretrained(tmp_path / "model")
    tiny.edit_tensors(tmp_path / "model/model.safetensors", transpose)
    folder, prefix = (
        release(tmp_path / "model", out).path / "fp8",
        "model.language_model.layers.1.mlp",
    )
    for name, found in stacks_as_a_server_reads_them(folder, prefix).items():
        expected = live.get_parameter(f"{prefix}.experts.{name}")
        assert (found - expected).norm() < 0.04 * expected.norm()


def test_two_experts_that_changed_places_are_stopped(tmp_path, stopped):
    def swap(tensors):
        stack = tensors["model.layers.1.block_sparse_moe.output_linear.weight"]
        stack[[0, 1]] = stack[[1, 0]]

    def plant(folder):
        tiny.edit_tensors(folder / "model.safetensors", swap)

    model = kit.save_model(tmp_path / "model", "granitemoe", **GRANITE)
    stopped("fp8", model, r"values: .*experts\.0\.down_proj", before=plant)


def test_experts_with_biases_are_refused_before_anything_is_written(tmp_path, out):
    tiny_model("gpt_oss").save_pretrained(tmp_path / "model")
    with pytest.raises(weightship.InputError, match="GptOssForCausalLM have biases"):
        release(tmp_path / "model", out)
    assert not out.exists()


def test_a_tower_stays_plain_whatever_a_server_calls_its_layers(tmp_path, out):
    tiny_model("gemma3").save_pretrained(tmp_path / "model")
    entries = ignored(release(tmp_path / "model", out).path / "fp8")
    assert is_ignored("vision_tower.vision_model.encoder.layers.0.self_attn.proj", entries)
    assert is_ignored("model.vision_tower.encoder.layers.0.self_attn.qkv_proj", entries)
    assert not is_ignored("language_model.model.layers.0.self_attn.q_proj", entries)


def test_layers_of_multi_token_prediction_are_listed_as_plain(tmp_path, out):
    def add(tensors):
        tensors["mtp.fc.weight"] = torch.ones(64, 128, dtype=torch.bfloat16)
        tensors["mtp.layers.0.mlp.up_proj.weight"] = torch.ones(256, 64, dtype=torch.bfloat16)

    kinds = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
    model = kit.save_model(tmp_path / "model", "qwen3_5_text", **kinds)
    tiny.edit_tensors(model / "model.safetensors", add)
    entries = ignored(release(model, out).path / "fp8")
    for module in ("mtp.fc", "mtp.layers.0.mlp.gate_up_proj", "model.layers.0.linear_attn.in_proj"):
        assert is_ignored(module, entries)
    assert not is_ignored("model.layers.0.mlp.up_proj", entries)
