"""FP8 and int8 are proven in little memory, and no later layer escapes the proof."""

import dataclasses
import json

import psutil
import pytest
import tiny
import torch

from tests.targets.gguf import kit
from weightship.inference.on_disk import OnDisk
from weightship.targets.compressed import selection, target

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick")]

LAST = "model.layers.3.mlp.up_proj"
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "head_dim": 16}


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return kit.save_model(tmp_path_factory.mktemp("deep") / "model", num_hidden_layers=4)


@pytest.mark.parametrize(
    ("scheme", "family", "settings", "whole_axes"),
    [
        ("fp8", "llama", {"dtype": torch.float16}, 2),
        ("int8", "llama", {}, 2),
        ("fp8", "qwen3_moe", EXPERTS, 3),
        ("int8", "qwen3_moe", EXPERTS, 3),
        ("fp8", "granitemoe", {"num_local_experts": 4}, 3),
    ],
)
def test_every_check_runs_without_holding_a_weight(
    scheme, family, settings, whole_axes, tmp_path, out, monkeypatch
):
    model, read = kit.save_model(tmp_path / "model", family, **settings), OnDisk.read

    def read_only_less(self):
        assert self.ndim < whole_axes or self.shape[-1] == 1, f"{self} was read whole"
        return read(self)

    memory = psutil.virtual_memory()._replace(available=1000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(OnDisk, "read", read_only_less)
    release = tiny.release(model, out, compressed={"schemes": scheme}, verify={"behaviour": False})
    checks = {each.name: each.status for each in release.checks if each.output == scheme}
    assert {*checks.values()} == {"passed"}
    assert {f"{scheme} in transformers", f"{scheme} quality"} <= checks.keys()


@pytest.mark.parametrize("name", ["fp8", "int8"])
@pytest.mark.parametrize(
    "change", [lambda code: code ^ 1, lambda code: code | 0x7F], ids=["1", "NaN"]
)
def test_one_wrong_code_in_the_last_layer(name, change, deep, stopped):
    def edit(tensors):
        codes = tensors[f"{LAST}.weight"].view(torch.uint8)
        codes[-1, -1] = change(codes[-1, -1])

    def plant(folder):
        tiny.edit_tensors(folder / "model.safetensors", edit)

    stopped(name, deep, f"values: {LAST}.weight", after=plant)


def test_a_last_layer_that_the_runtime_would_not_dequantise(deep, stopped):
    def plant(folder):
        settings = tiny.read_json(folder / "config.json")["quantization_config"]
        settings["ignore"].append(LAST)
        tiny.edit_json(folder / "config.json", quantization_config=settings)

    stopped("fp8", deep, f"unused: {LAST}.weight_scale", after=plant)


def test_a_last_router_that_is_quantised_by_mistake(tmp_path, stopped, monkeypatch):
    router, select = "model.layers.3.mlp.gate.weight", selection.select_weights

    def with_router(model, scheme):
        chosen = select(model, scheme)
        return dataclasses.replace(chosen, weights=chosen.weights | {router})

    monkeypatch.setattr(selection, "select_weights", with_router)
    model = kit.save_model(tmp_path / "model", "qwen3_moe", num_hidden_layers=4, **EXPERTS)
    stopped("fp8", model, f"unused: {router}_scale")


def test_an_index_that_transformers_cannot_read(deep, stopped, monkeypatch):
    def plant(folder):
        index = folder / "model.safetensors.index.json"
        index.write_text(json.dumps({"weight_map": tiny.read_json(index)["weight_map"]}))

    monkeypatch.setattr(target, "_SHARD_BYTES", 100_000)
    stopped("fp8", deep, "transformers cannot run fp8/: 'metadata'", after=plant)


def test_a_setting_that_mlx_reads_only_on_long_prompts(tmp_path, stopped):
    rope = {"rope_type": "linear", "factor": 1.0001, "rope_theta": 1e4}
    model = kit.save_model(tmp_path / "model", rope_parameters=rope)

    def plant(folder):
        tiny.edit_json(folder / "config.json", rope_parameters=None, rope_scaling=None)

    stopped("mlx", model, r"differs from the saved model's in:\s+rope_param", after=plant)


def test_a_setting_that_only_the_last_layer_reads(tmp_path, stopped):
    settings = {"num_hidden_layers": 4, "no_rope_layers": [1, 1, 1, 0]}
    model = kit.save_model(tmp_path / "model", "smollm3", **settings)

    def plant(folder):
        tiny.edit_json(folder / "config.json", no_rope_layers=[1] * 4)

    stopped("fp8", model, r"differs from the saved model's in:\s+no_rope_layers", before=plant)


def test_scales_stay_aligned_after_an_odd_number_of_codes(tmp_path, out):
    sizes = {"hidden_size": 33, "intermediate_size": 35, "head_dim": 16, "num_hidden_layers": 1}
    model = kit.save_model(tmp_path / "model", "qwen3", dtype=torch.float32, **sizes)
    content = (
        tiny.release(model, out, compressed=True).path / "fp8/model.safetensors"
    ).read_bytes()
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    starts = [each["data_offsets"][0] for each in header.values() if each.get("dtype") == "F32"]
    assert starts and not any(start % 4 for start in starts)
