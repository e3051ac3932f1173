"""QLoRA trains on a base that no file holds: bitsandbytes makes it while loading."""

import re

import architectures
import pytest
import tiny
import torch
import transformers
from click.testing import CliRunner

import weightship
from benchmarks.witness import faults
from tests.checks.witness.witnessing import checks_of, proven, refusal, save, witnessed_adapter
from weightship.cli import commands

NF4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
FP4 = {"bnb_4bit_quant_type": "fp4"}
WITNESS = "witness.safetensors"
STORED = {"merge_into": "stored"}
QUANTISED = {"merge_into": "quantised"}
# With AVX-512, bitsandbytes 0.50 decodes a row wrongly if its length is a multiple of 16 but not
# of the 64 weights that share a scale. The witness then rightly finds another base.
WIDE = {"hidden_size": 128, "intermediate_size": 200}  # The latter ends in the middle of a block.


def quantised(folder, **settings):
    config = transformers.BitsAndBytesConfig(**settings)
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map="cpu"
    )


def train_qlora(root, scheme=NF4, base=None, **settings):
    tiny.save_base(root / "base", base or tiny.llama(**WIDE))
    model = quantised(root / "base", load_in_4bit=True, **scheme)
    live = tiny.adapt(model, 0.01, **settings).train()
    save(live, root / "adapter")
    return live


def error_of(release, live):
    expected = tiny.logits(live)
    return float((tiny.logits(tiny.load(release)) - expected).norm() / expected.norm())


@pytest.mark.parametrize(
    ("scheme", "use_dora"), [(NF4, False), (FP4, True)], ids=["nf4 twice", "fp4 with DoRA"]
)
def test_the_trained_model_is_released_unless_the_recipe_chooses_the_stored_base(
    scheme, use_dora, tmp_path
):
    live = train_qlora(tmp_path, scheme, use_dora=use_dora)
    for recipe in ({}, {"lora": QUANTISED, "base": tmp_path / "base"}):
        detail, release = proven(tmp_path / "adapter", **recipe)
        assert error_of(release, live) < 1e-3
        assert "apart from" not in detail

    apart = f"apart from the base, which training saw in {scheme['bnb_4bit_quant_type']}"
    for recipe in ({"lora": STORED}, {"base": tmp_path / "base"}):
        detail, release = proven(tmp_path / "adapter", **recipe)
        assert apart in detail
        assert float(re.search(r"the release has a KL of ([\d.e+-]+)", detail)[1]) > 1e-3
        assert error_of(release, live) > 0.05
    assert apart in proven(tmp_path / "adapter", lora={"merge": False})[0]


def test_a_witness_that_comes_or_goes_makes_another_release(tmp_path):
    live = train_qlora(tmp_path)
    adapter, output = tmp_path / "adapter", tmp_path / "releases/{id}"
    (adapter / WITNESS).rename(tmp_path / WITNESS)
    stored = tiny.release(adapter, output)
    (tmp_path / WITNESS).rename(adapter / WITNESS)
    trained = tiny.release(adapter, output)
    assert error_of(trained.path, live) < 1e-3 < error_of(stored.path, live)
    assert tiny.release(adapter, output).status == "up to date"
    assert tiny.release(adapter, output, lora=QUANTISED).id == trained.id
    assert tiny.release(adapter, output, verify={"witness": "off"}).id == stored.id
    (adapter / WITNESS).unlink()
    assert tiny.release(adapter, output).id == stored.id


def test_the_recipe_that_init_writes_releases_the_trained_model(tmp_path):
    live, recipe = train_qlora(tmp_path), tmp_path / "release.yaml"
    CliRunner().invoke(commands, ["init", str(tmp_path / "adapter"), "--out", str(recipe)])
    assert error_of(weightship.run(recipe).path, live) < 1e-3


def test_the_trained_model_is_released_without_the_behaviour_check_too(tmp_path):
    live = train_qlora(tmp_path)
    for status in ("published", "up to date"):
        release = tiny.release(tmp_path / "adapter", tmp_path / "out", verify={"behaviour": False})
        assert release.status == status
    assert error_of(release.path, live) < 1e-3


def test_an_average_has_one_base_whichever_checkpoints_have_a_witness(tmp_path):
    live = train_qlora(tmp_path)
    live.save_pretrained(tmp_path / "run/checkpoint-1")
    newest = save(live, tmp_path / "run/checkpoint-2")
    assert error_of(proven(newest, average=2)[1], live) < 1e-3


def test_gpt2_whose_weights_are_quantised_transposed(tmp_path):
    sizes = {"vocab_size": tiny.VOCABULARY, "n_embd": 128, "n_inner": 200}
    base = architectures.tiny_model("gpt2", **sizes, attn_pdrop=0, embd_pdrop=0)
    base.config.resid_pdrop = 0.0
    live = train_qlora(tmp_path, base=base, target_modules=["c_attn"])
    assert error_of(proven(tmp_path / "adapter")[1], live) < 1e-3


def test_a_base_that_is_stored_in_4_bits_is_what_training_saw(tmp_path):
    tiny.save_base(tmp_path / "whole", tiny.llama(**WIDE))
    tiny.save_base(tmp_path / "base", quantised(tmp_path / "whole", load_in_4bit=True, **NF4))
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base", device_map="cpu")
    save(tiny.adapt(model).train(), tmp_path / "adapter")
    for lora in ({}, QUANTISED):
        assert "apart from" not in proven(tmp_path / "adapter", lora=lora)[0]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (faults.base_1_percent_off, "another base"),
        (faults.alpha_10_percent_off, "another scale"),
        (faults.wrong_norm_epsilon, "rms_norm_eps"),
    ],
    ids=["base", "alpha", "epsilon"],
)
def test_quantisation_hides_no_fault(fault, cause, tmp_path):
    train_qlora(tmp_path)
    fault(tmp_path / "base", tmp_path / "adapter")
    assert cause in refusal(tmp_path / "adapter")
    assert cause in refusal(tmp_path / "adapter", lora=STORED)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_8_bits_release_the_trained_weights_and_say_that_the_outputs_were_not_run(dtype, tmp_path):
    tiny.save_base(tmp_path / "base", tiny.llama(dtype))
    model = quantised(tmp_path / "base", load_in_8bit=True)
    codes = model.model.layers[0].mlp.up_proj.weight
    trained = codes.data * codes.SCB[:, None] / 127
    save(tiny.adapt(model, target_modules=["q_proj"]), tmp_path / "adapter")

    errors = {}
    for base, lora in (("trained", {}), ("stored", STORED)):
        release = tiny.release(tmp_path / "adapter", tmp_path / base, lora=lora)
        released = tiny.load(release.path).model.layers[0].mlp.up_proj.weight
        errors[base] = (released - trained).norm()
        checks = checks_of(release)
        assert ("which training saw in int8" in checks["witness"].detail) == (base == "stored")
        assert checks["witness, the rest"].status == "not run"
    assert errors["trained"] < errors["stored"] / 2
    faults.alpha_10_percent_off(tmp_path / "base", tmp_path / "adapter")
    assert "another scale" in refusal(tmp_path / "adapter")


def test_the_quantised_base_needs_a_witness_of_a_qlora(tmp_path):
    witnessed_adapter(tmp_path)
    adapter = tmp_path / "adapter"
    assert "no weight in 4 bits" in refusal(adapter, weightship.InputError, lora=QUANTISED)
    (adapter / WITNESS).unlink()
    assert "needs a witness" in refusal(adapter, weightship.InputError, lora=QUANTISED)
