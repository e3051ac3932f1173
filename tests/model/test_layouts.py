"""Models whose tensors lie on disk under other names, or in other pieces, than at run time."""

import json

import families
import peft
import pytest
import tiny
import torch
from architectures import tiny_model
from families import adapt_everything
from safetensors.torch import load_file, save_file

import weightship
from benchmarks.sweep import bases, judging
from benchmarks.sweep.results import Case, Outcome

RENAMED = ["gemma3", "llava", "qwen2_vl"]
CONVERTED = ["mixtral", "qwen3_moe", "qwen3_vl_moe", "nomic_bert"]
OTHERS = ["gpt_oss", "bert", "t5", "bart", "whisper", "wav2vec2", "parakeet_ctc"]


def names(folder):
    return set(load_file(folder / "model.safetensors"))


def as_published(saved, model_type):
    """transformers 5 saves a CLIP or SigLIP tower without a level that vLLM needs."""
    level = "vision_model." * (model_type in ("gemma3", "llava"))
    return {name.replace("vision_tower.", f"vision_tower.{level}") for name in saved}


def outputs(model):
    """The logits, on inputs that reach every tower."""
    generator = torch.Generator().manual_seed(3)
    ids, config = torch.randint(3, 100, (2, 12), generator=generator), model.config

    def noise(*shape):
        return torch.randn(*shape, generator=generator)

    inputs = {
        "input_ids": ids,
        "input_values": noise(2, 4000),
        "input_features": noise(2, 80, 40) if config.is_encoder_decoder else noise(2, 40, 80),
        "pixel_values": noise(2, 3, 16, 16),
    }
    arguments = {model.main_input_name: inputs[model.main_input_name]}
    if config.is_encoder_decoder:
        arguments["decoder_input_ids"] = ids
    with torch.no_grad():
        results = [model(**arguments).logits]
        if hasattr(config, "vision_config"):
            image = (inputs["pixel_values"],)
            if "qwen" in config.model_type:
                image = (noise(16, 3 * 2 * 4 * 4), torch.tensor([[1, 4, 4]]))
            results += model.get_image_features(*image).pooler_output
    return torch.cat([result.flatten() for result in results])


def assert_same_outputs(folder, live):
    torch.testing.assert_close(outputs(tiny.load(folder)), outputs(live), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("model_type", RENAMED + CONVERTED + OTHERS)
def test_every_tower_is_merged_checked_and_keeps_its_names(model_type, tmp_path):
    tiny_model(model_type).save_pretrained(tmp_path / "base")
    live = adapt_everything(tiny.load(tmp_path / "base"))
    live.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    checks = tiny.release(tmp_path / "adapter", tmp_path / "out").checks
    expected = outputs(live)
    effect = (expected - outputs(tiny.load(tmp_path / "base"))).abs().max()
    assert (outputs(tiny.load(tmp_path / "out")) - expected).abs().max() < 1e-3 * effect
    assert {check.status for check in checks if check.name.startswith("behaviour")} == {"passed"}
    assert not [check for check in checks if "loaded whole" in check.detail]
    assert names(tmp_path / "out") == as_published(names(tmp_path / "base"), model_type)


@pytest.mark.parametrize("model_type", ["gemma3", "mixtral", "nomic_bert", "gpt2"])
def test_state_dict_gets_the_bases_names(model_type, tmp_path):
    tiny_model(model_type).save_pretrained(tmp_path / "base")
    live = adapt_everything(tiny.load(tmp_path / "base"))
    torch.save(live.state_dict(), tmp_path / "state.pt")
    live.peft_config["default"].save_pretrained(tmp_path)
    tiny.release(tmp_path / "state.pt", tmp_path / "out", base=tmp_path / "base")
    assert_same_outputs(tmp_path / "out", live)
    assert names(tmp_path / "out") == as_published(names(tmp_path / "base"), model_type)


@pytest.mark.parametrize("family", ["gemma3", "qwen2_5_vl"])
def test_untying_the_head_renames_no_tower(family, tmp_path):
    base = families.save_base(tmp_path / "base", family)
    live = families.save_lora(tmp_path / "adapter", base, target_modules=["lm_head"])
    tiny.release(tmp_path / "adapter", tmp_path / "out")
    (head,) = names(tmp_path / "out") ^ names(base)
    assert head.endswith("lm_head.weight")
    tiny.assert_same_logits(tmp_path / "out", live)


def test_experts_that_are_dealt_out_to_two_stacks(tmp_path):
    inputs = bases.save_base("ernie4_5_vl_moe", tmp_path / "base")
    case = Case("ernie4_5_vl_moe", "lora", "folder")
    result = judging.try_case(case, tmp_path / "base", inputs, tmp_path)
    assert result.outcome == Outcome.RIGHT, result.detail


@pytest.mark.parametrize("width", [8, 16, 32], ids=["narrow", "gate_up square", "down square"])
def test_expert_orientation(width, tmp_path):
    tiny_model("mixtral", intermediate_size=width).save_pretrained(tmp_path / "base")
    live = adapt_everything(tiny.load(tmp_path / "base"))
    live.save_pretrained(tmp_path / "adapter")
    tiny.release(tmp_path / "adapter", tmp_path / "out")
    assert_same_outputs(tmp_path / "out", live)
    if width > 8:
        tiny.edit_json(tmp_path / "adapter/adapter_config.json", peft_version=None)
        with pytest.raises(weightship.InputError, match="which way its update lies"):
            tiny.release(tmp_path / "adapter", tmp_path / "unknown")


@pytest.mark.parametrize(
    ("model_type", "targets"),
    [("mixtral", ["w1", "w2", "w3"]), ("qwen3_moe", ["gate_proj", "up_proj", "down_proj"])],
)
def test_older_adapter_that_names_each_expert(model_type, targets, tmp_path):
    tiny_model(model_type).save_pretrained(tmp_path / "base")
    factors = {}
    for name, weight in load_file(tmp_path / "base/model.safetensors").items():
        if name.split(".")[-2] in targets:
            module = "base_model.model." + name.removesuffix(".weight")
            factors[f"{module}.lora_A.weight"] = 0.1 * torch.randn(2, weight.shape[1])
            factors[f"{module}.lora_B.weight"] = 0.1 * torch.randn(weight.shape[0], 2)
    peft.LoraConfig(r=2, lora_alpha=6, target_modules=targets).save_pretrained(tmp_path / "old")
    save_file(factors, tmp_path / "old/adapter_model.safetensors")
    live = peft.PeftModel.from_pretrained(tiny.load(tmp_path / "base"), tmp_path / "old")
    assert not torch.allclose(outputs(live), outputs(tiny.load(tmp_path / "base")), atol=1e-4)
    tiny.release(tmp_path / "old", tmp_path / "out", base=tmp_path / "base")
    assert_same_outputs(tmp_path / "out", live)


def test_experts_targeted_by_their_older_names(tmp_path):
    tiny_model("qwen3_moe").save_pretrained(tmp_path / "base")
    live = tiny.save_adapter(tmp_path / "adapter", tmp_path / "base")
    tiny.release(tmp_path / "adapter", tmp_path / "out")
    assert_same_outputs(tmp_path / "out", live)


def test_older_names_in_a_vision_language_adapter(tmp_path):
    tiny_model("gemma3").save_pretrained(tmp_path / "base")
    live = tiny.save_adapter(tmp_path / "adapter", tmp_path / "base", target_modules=["q_proj"])

    def older(name):
        name = name.replace("model.model.language_model.", "model.language_model.model.")
        return name.replace("model.model.vision_tower.", "model.vision_tower.vision_model.")

    path = tmp_path / "adapter/adapter_model.safetensors"
    tiny.edit_tensors(path, lambda tensors: {older(name): t for name, t in tensors.items()})
    tiny.release(tmp_path / "adapter", tmp_path / "out")
    assert_same_outputs(tmp_path / "out", live)


@pytest.mark.parametrize("model_type", ["gemma3", "bert", "bart", "whisper", "gemma2"])
def test_adapted_embedding_and_head_untie_in_nested_and_shared_models(model_type, tmp_path):
    model = tiny_model(model_type)
    model.save_pretrained(tmp_path / "base")
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    targets = [
        name for name, layer in model.named_modules() if layer in ends and "shared" not in name
    ]
    live = tiny.save_adapter(tmp_path / "adapter", tmp_path / "base", target_modules=targets)
    tiny.release(tmp_path / "adapter", tmp_path / "out")
    assert_same_outputs(tmp_path / "out", live)
    config = tiny.read_json(tmp_path / "out/config.json")
    assert config.get("text_config", config)["tie_word_embeddings"] is False


def test_t5_whose_head_is_scaled_only_while_tied_is_refused(tmp_path):
    tiny_model("t5").save_pretrained(tmp_path / "base")
    config = tiny.read_json(tmp_path / "base/config.json")
    del config["scale_decoder_outputs"]  # As in the configs on the Hub.
    (tmp_path / "base/config.json").write_text(json.dumps(config))
    tiny.save_adapter(tmp_path / "adapter", tmp_path / "base", target_modules=["lm_head"])
    with pytest.raises(weightship.InputError, match="scale_decoder_outputs"):
        tiny.release(tmp_path / "adapter", tmp_path / "out", verify={"behaviour": False})


@pytest.mark.parametrize("model_type", ["llava", "bert", "bart", "marian", "t5"])
def test_tokens_are_added_to_any_family(model_type, tmp_path):
    model = tiny_model(model_type)
    model.resize_token_embeddings(tiny.VOCABULARY)
    base = tiny.save_base(tmp_path / "base", model)
    tiny.edit_json(base / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    tiny.release(base, tmp_path / "out", vocab={"add_tokens": ["<a>"], "pad_to_multiple": 8})
    assert tiny.load(tmp_path / "out").get_output_embeddings().out_features == 264
