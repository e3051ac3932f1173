"""A release is finite in its own dtype. The judge is the model as transformers loads it."""

import peft
import pytest
import tiny
import torch
import transformers
from architectures import tiny_model

import weightship

CHECK = "finite in float16"
MLP = "model.layers.1.mlp"
# The two projections stay far below 65,504, and only their product does not.
LOUD_MLP = {f"{MLP}.gate_proj.weight": 1000, f"{MLP}.up_proj.weight": 1000}


def scaled(model, factors):
    with torch.no_grad():
        for name, factor in factors.items():
            model.get_parameter(name).mul_(factor)
    return model


def is_finite(model):
    inputs = {"decoder_input_ids": tiny.IDS % 100} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return bool(model(input_ids=tiny.IDS % 100, **inputs).logits.isfinite().all())


def as_served(folder):
    kind = getattr(transformers, tiny.read_json(folder / "config.json")["architectures"][0])
    return kind.from_pretrained(folder)


def names(release):
    return [check.name for check in release.checks]


def refusal(checkpoint, out, **recipe):
    latest = out.with_name("latest")
    with pytest.raises(weightship.CheckFailed, match="NaN or infinity") as refused:
        tiny.release(checkpoint, out, latest=latest, **recipe)
    assert not out.exists()
    assert not latest.is_symlink()
    return str(refused.value)


def save_loud_adapter(root, dtype):
    """Trains, as it were, in `dtype` on a float16 base. Returns the live model."""
    base = tiny.save_base(root / "base", tiny.llama(torch.float16))
    model = transformers.LlamaForCausalLM.from_pretrained(base, dtype=dtype)
    live = tiny.adapt(model, size=0.01)
    factors = [f"{MLP}.{name}_proj.lora_B.default.weight" for name in ("gate", "up")]
    scaled(live.base_model.model, dict.fromkeys(factors, 5e4))
    live.save_pretrained(root / "adapter")
    assert is_finite(live)
    assert not is_finite(peft.PeftModel.from_pretrained(as_served(base), root / "adapter"))
    return live


def test_a_bfloat16_lora_on_a_float16_base_is_refused_until_it_is_served_in_bfloat16(tmp_path, out):
    save_loud_adapter(tmp_path, torch.bfloat16)
    message = refusal(tmp_path / "adapter", out)
    assert f"first overflows in {MLP}.\nSet serving.dtype: bfloat16" in message

    release = tiny.release(tmp_path / "adapter", out, serving={"dtype": "bfloat16"})
    assert is_finite(as_served(out))
    assert CHECK not in names(release)


@pytest.mark.parametrize("dtype", ["keep", "bfloat16"])
def test_an_unmerged_adapter_is_run_in_the_dtype_of_its_base(dtype, tmp_path, out):
    save_loud_adapter(tmp_path, torch.bfloat16)
    message = refusal(tmp_path / "adapter", out, lora={"merge": False}, serving={"dtype": dtype})
    assert f"first overflows in {MLP}.\n" in message
    assert "Remove lora.merge: false and set serving.dtype: bfloat16" in message


def test_an_unmerged_adapter_that_is_finite_is_released(tmp_path, out):
    base = tiny.save_base(tmp_path / "base", tiny.llama(torch.float16))
    tiny.save_adapter(tmp_path / "adapter", base)
    assert CHECK in names(tiny.release(tmp_path / "adapter", out, lora={"merge": False}))


def test_a_witness_that_spares_the_end_to_end_check_does_not_spare_this_one(tmp_path, out):
    live = save_loud_adapter(tmp_path, torch.float32)
    assert weightship.record_witness(live, tiny.tokenizer(), tmp_path / "adapter")
    assert f"first overflows in {MLP}." in refusal(tmp_path / "adapter", out)

    quiet = tiny.adapt(tiny.load(tmp_path / "base"), size=0.01)
    quiet.save_pretrained(tmp_path / "quiet")
    assert weightship.record_witness(quiet, tiny.tokenizer(), tmp_path / "quiet")
    checks = names(tiny.release(tmp_path / "quiet", out))
    assert CHECK in checks
    assert "behaviour end to end" not in checks


def test_a_conversion_to_float16_that_overflows_is_refused(tmp_path, out):
    model = tiny.save_base(tmp_path / "model", scaled(tiny.llama(torch.bfloat16), LOUD_MLP))
    assert f"first overflows in {MLP}." in refusal(model, out, serving={"dtype": "float16"})
    tiny.release(model, out)
    assert is_finite(as_served(out))


def test_a_config_that_names_no_dtype_is_judged_by_the_tensors(tmp_path, out):
    model = tiny.save_base(tmp_path / "model", scaled(tiny.llama(torch.float16), LOUD_MLP))
    tiny.edit_json(model / "config.json", dtype=None)
    assert not is_finite(as_served(model))
    assert f"first overflows in {MLP}." in refusal(model, out)


def both(module, first, second, factor):
    return {f"{module}.{first}.weight": factor, f"{module}.{second}.weight": factor}


ATTENTION, T5_MLP = "model.layers.0.self_attn", "encoder.block.0.layer.1.DenseReluDense"
GPT2_MLP = "transformer.h.1.mlp"


@pytest.mark.parametrize(
    ("family", "factors", "module"),
    [
        ("llama", both(MLP, "gate_proj", "up_proj", 1e4), MLP),
        ("llama", both(MLP, "up_proj", "down_proj", 1e5), f"{MLP}.down_proj"),
        ("gpt2", both(GPT2_MLP, "c_fc", "c_proj", 1e4), f"{GPT2_MLP}.c_proj"),
        ("mixtral", {f"{MLP}.experts.gate_up_proj": 1e4}, f"{MLP}.experts"),
        # XGLM has eager attention only, whose scores are float16.
        ("xglm", both(ATTENTION, "q_proj", "k_proj", 3e4), ATTENTION),
        # These are finite. SDPA keeps scores in float32, RMSNorm its squares, and T5 its `wo`.
        ("llama", both(ATTENTION, "q_proj", "k_proj", 3e4), None),
        ("llama", {"model.embed_tokens.weight": 1e5}, None),
        ("t5", both(T5_MLP, "wi", "wo", 1e3), None),
    ],
)
def test_a_checkpoint_is_refused_just_if_transformers_gives_nan(
    family, factors, module, tmp_path, out
):
    model = scaled(tiny_model(family), factors)
    assert is_finite(model)
    model.half().save_pretrained(tmp_path / "model")
    assert is_finite(as_served(tmp_path / "model")) == (module is None)
    if module:
        assert f"first overflows in {module}.\n" in refusal(tmp_path / "model", out)
    else:
        assert CHECK in names(tiny.release(tmp_path / "model", out))


def test_an_overflow_at_a_special_token_of_the_chat_is_found(tmp_path, out):
    """Only `<s>` has a first coordinate, and the first MLP answers to that alone."""
    model, mlp = tiny.llama(), "model.layers.0.mlp"
    with torch.no_grad():
        model.get_parameter("model.embed_tokens.weight")[:, 0] = torch.eye(tiny.VOCABULARY)[1]
        model.get_parameter(f"{ATTENTION}.o_proj.weight")[0] = 0
        for name in ("gate", "up"):
            model.get_parameter(f"{mlp}.{name}_proj.weight")[:, 0] = 500
    folder = tiny.save_base(tmp_path / "model", model.half())
    assert tiny.logits(as_served(folder)).isfinite().all()
    assert not tiny.logits(as_served(folder), torch.tensor([[1, 9]])).isfinite().all()
    assert f"first overflows in {mlp}." in refusal(folder, out)


def test_an_overflow_in_an_image_tower_is_found(tmp_path, out):
    projector = "model.multi_modal_projector"
    model = scaled(tiny_model("llava"), both(projector, "linear_1", "linear_2", 1e5))
    model.half().save_pretrained(tmp_path / "model")
    features = as_served(tmp_path / "model").get_image_features(torch.randn(1, 3, 16, 16).half())
    assert not features.pooler_output[0].isfinite().all()
    assert f"first overflows in {projector}.linear_2." in refusal(tmp_path / "model", out)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_model_that_no_dtype_holds_is_not_sent_to_bfloat16(dtype, tmp_path, out):
    model = scaled(tiny.llama(dtype), dict.fromkeys(LOUD_MLP, 1e25))
    assert not is_finite(model)
    message = refusal(tiny.save_base(tmp_path / "model", model), out)
    assert f"even in float32, first in {MLP}.\n" in message
    assert "serving.dtype" not in message


def test_the_check_asks_nothing_new_of_a_release_that_is_already_there(tmp_path, out):
    """The checks that a release must have had are the same for every dtype."""
    model = tiny.save_base(tmp_path / "model", tiny.llama(torch.float16))
    assert tiny.release(model, out).manifest.assurances == ("behaviour",)
