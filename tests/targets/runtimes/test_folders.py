"""What each target writes, as its runtime reads it."""

import pytest
import tiny
import torch
from architectures import tiny_model
from compressed_tensors.quantization import preset_name_to_scheme, quantize
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file

import weightship
from benchmarks.sweep import bases, judging, results
from tests.targets.gguf import kit

pytestmark = pytest.mark.slow

EVERY = {"compressed": {"schemes": ["FP8", "int8"]}, "mlx": True, "onnx": True}
FOLDERS = ("fp8", "int8", "mlx", "onnx")


def test_one_recipe_gives_every_form_and_leaves_the_earlier_release(light, tmp_path):
    recipe = {"name": "chat", "output": f"{tmp_path}/{{id}}", "latest": tmp_path / "latest"}
    before = weightship.run({"checkpoint": light, **recipe})
    release = weightship.run({"checkpoint": light, **recipe, **EVERY})

    assert release.path != before.path
    weightship.verify(before), weightship.verify(release)
    checks = [each for each in release.checks if each.name.startswith(FOLDERS)]
    assert [each.status for each in checks] == ["passed"] * 15
    for folder in FOLDERS:
        assert {f"{folder}/README.md", f"{folder}/tokenizer.json"} <= release.manifest.files.keys()
    assert "vllm serve . --served-model-name chat" in (release.path / "fp8/README.md").read_text()
    assert f"To serve it: `mlx_lm.server --model {tmp_path}/latest/mlx`" in release.notes
    for name in release.manifest.files:
        assert str(tmp_path).encode() not in (release.path / name).read_bytes(), name


@pytest.mark.usefixtures("quick")
def test_the_same_inputs_give_the_same_bytes(decoder, tmp_path):
    one, other = (tiny.release(decoder, tmp_path / n, name="m", **EVERY) for n in "ab")
    assert one.manifest.id == other.manifest.id


@pytest.mark.usefixtures("quick")
@pytest.mark.parametrize(("name", "preset"), [("fp8", "FP8_DYNAMIC"), ("int8", "W8A8")])
def test_codes_are_those_of_the_formats_own_library(name, preset, tmp_path):
    model = kit.save_model(tmp_path / "model", dtype=torch.float32)
    release = tiny.release(model, tmp_path / "out", compressed={"schemes": name})
    saved, found = (load_file(release.path / f / "model.safetensors") for f in ("", name))
    settings = preset_name_to_scheme(preset, ["Linear"]).weights
    names = [each for each in saved if each.endswith("proj.weight")]
    assert found.keys() - saved.keys() == {f"{each}_scale" for each in names}
    for each in names:
        weight = saved[each]
        scale, zero = calculate_qparams(weight.amin(1, True), weight.amax(1, True), settings)
        codes = quantize(weight, scale, zero, settings, dtype=found[each].dtype)
        assert torch.equal(found[f"{each}_scale"], scale)
        assert torch.equal(found[each].float(), codes.float())


@pytest.mark.usefixtures("quick")
def test_experts_are_quantised_and_routers_are_not(tmp_path):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    model = kit.save_model(tmp_path / "model", "qwen3_moe", head_dim=16, **experts)
    release = tiny.release(model, tmp_path / "out", compressed=True, mlx={"bits": 6})
    tensors = load_file(release.path / "fp8/model.safetensors")
    assert tensors["model.layers.0.mlp.experts.3.up_proj.weight"].dtype == torch.float8_e4m3fn
    for kept in ("model.layers.0.mlp.gate.weight", "lm_head.weight", "model.embed_tokens.weight"):
        assert tensors[kept].dtype == torch.bfloat16
    assert tiny.read_json(release.path / "mlx/config.json")["quantization"]["bits"] == 6


@pytest.mark.parametrize(
    ("family", "section", "message"),
    [
        ("bert", {"compressed": True}, "compressed is for text decoders"),
        ("bert", {"mlx": True}, "mlx-lm has no BertForMaskedLM"),
        ("t5", {"onnx": True}, "T5ForConditionalGeneration is one"),
        ("bloom", {"onnx": True}, "builder has no BloomForCausalLM"),
        ("llama", {"compressed": {"schemes": ["int4"]}}, "'fp8' or 'int8'"),
        ("llama", {"mlx": {"bits": 3}}, "4, 6, 8"),
    ],
)
def test_what_a_target_cannot_take_is_refused(family, section, message, tmp_path):
    tiny_model(family).save_pretrained(tmp_path / "model")
    with pytest.raises(weightship.InputError, match=message):
        weightship.run({"checkpoint": tmp_path / "model", "output": tmp_path / "out", **section})
    assert not (tmp_path / "out").exists()


@pytest.mark.usefixtures("quick")
@pytest.mark.parametrize(
    ("family", "target"), [("gemma3", "fp8"), ("qwen2", "mlx"), ("gemma2", "onnx"), ("vit", "onnx")]
)
def test_the_runtime_answers_like_the_live_model(family, target, tmp_path):
    base, case = tmp_path / "base", results.Case(family, "lora", target)
    result = judging.try_case(case, base, bases.save_base(family, base), tmp_path)
    assert result.outcome == "right", result.detail
