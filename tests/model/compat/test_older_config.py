"""transformers 4.57 computes the live model's logits from a release that 5 trained."""

import copy

import pytest
import tiny
import torch
import transformers
from architectures import tiny_model

from tests.model.compat import reading

QUICK = {"verify": {"behaviour": False}}
THETA = {"rope_type": "default", "rope_theta": 50.0}
LONG = {"factor": 4.0, "original_max_position_embeddings": 16}
LINEAR = THETA | {"rope_type": "linear", "factor": 4.0}
YARN = THETA | LONG | {"rope_type": "yarn"}
LLAMA3 = THETA | LONG | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = THETA | {"rope_type": "longrope", "short_factor": [1.5] * 4, "long_factor": [3.0] * 4}
BY_LAYER = {"full_attention": LINEAR, "sliding_attention": THETA | {"rope_theta": 7.0}}
LAYERS = ["full_attention", "sliding_attention"]


def rope(parameters, **settings):
    return {"rope_parameters": parameters, **settings}


CASES = {
    "base": ("llama", rope(THETA)),
    "linear": ("mistral", rope(LINEAR)),
    "dynamic": ("llama", rope(LINEAR | {"rope_type": "dynamic"}, max_position_embeddings=16)),
    "yarn": ("qwen2", rope(YARN, max_position_embeddings=64)),
    "llama3": ("llama", rope(LLAMA3)),
    "longrope": (
        "phi3",
        rope(LONGROPE, original_max_position_embeddings=16, max_position_embeddings=64),
    ),
    "counted keys": ("olmo2", rope(LINEAR)),
    "partial": ("stablelm", rope(LINEAR | {"partial_rotary_factor": 0.5})),
    "neox": ("gpt_neox", rope(LINEAR | {"partial_rotary_factor": 0.5})),
    "by layer type": ("gemma3_text", rope(BY_LAYER, layer_types=LAYERS)),
    "modernbert": (
        "modernbert",
        rope(dict.fromkeys(LAYERS, THETA), layer_types=LAYERS[:1] * 2, local_attention=4),
    ),
    "nested": ("gemma3", {"text_config": rope(BY_LAYER, layer_types=LAYERS)}),
    "nested untied": ("gemma3", {"tie_word_embeddings": False}),
    "nested tied": ("llava", {"tie_word_embeddings": True}),
    "mrope": ("qwen2_5_vl", {"text_config": rope(THETA | {"mrope_section": [2, 1, 1]})}),
    "experts": ("qwen3_moe", {}),
    "layer names": (
        "granitemoehybrid",
        {"layer_types": ["linear_attention", "full_attention"], "mamba_n_heads": 4}
        | {"mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 8},
    ),
    "unscaled": ("t5", {"scale_decoder_outputs": False}),
    "mt5": ("mt5", {}),
}


def trained(folder, model_type, **settings):
    """Saves a model with weights so large that every setting shows in its logits."""
    model = tiny_model(model_type, **copy.deepcopy(settings))
    model.set_attn_implementation("eager")
    for parameter in model.parameters():
        if parameter.ndim > 1:
            torch.nn.init.normal_(parameter, std=0.2)
    model.save_pretrained(folder)
    return model


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    root, live = tmp_path_factory.mktemp("configs"), {}
    for case, (model_type, settings) in CASES.items():
        live[case] = reading.logits_of(trained(root / case / "trained", model_type, **settings))
        tiny.release(root / case / "trained", root / case / "out", **QUICK)
    folders = [root / case / "out" for case in CASES]
    older = reading.in_transformers_4(reading.read_logits, folders, root)
    return {f.parent.name: (f, live[f.parent.name], older[f]) for f in folders}


@pytest.mark.slow
@pytest.mark.xdist_group("older configs")
@pytest.mark.parametrize("case", CASES)
def test_both_generations_give_the_live_logits(case, answers):
    folder, live, older = answers[case]
    assert not isinstance(older, str), older
    for found in (older, reading.read_logits(folder)):
        torch.testing.assert_close(found, live, atol=2e-4, rtol=0)


def test_config_that_both_read_keeps_its_bytes(tmp_path):
    base = tiny.save_base(tmp_path / "base")
    older = {"rope_theta": 50.0, "rope_scaling": {"type": "linear", "factor": 2.0}}
    tiny.edit_json(base / "config.json", **rope(None), **older, transformers_version="4.57.1")
    out = tiny.release(base, tmp_path / "out", **QUICK).path
    assert (out / "config.json").read_bytes() == (base / "config.json").read_bytes()


def test_stale_older_keys_are_overwritten_once(tmp_path):
    live = tiny.llama(**rope(dict(LINEAR)))
    base = tiny.save_base(tmp_path / "base", live)
    tiny.edit_json(base / "config.json", rope_theta=1e4, rope_scaling=None, torch_dtype="float32")
    out = tiny.release(base, tmp_path / "out").path
    config = tiny.read_json(out / "config.json")
    assert (config["rope_theta"], config["rope_scaling"]["factor"]) == (50.0, 4.0)
    tiny.assert_same_logits(out, live)
    again = tiny.release(out, tmp_path / "again", **QUICK).path
    for name in ("config.json", "tokenizer_config.json"):
        assert (again / name).read_bytes() == (out / name).read_bytes()


def test_rope_that_the_older_keys_cannot_say_is_named(tmp_path):
    trained(tmp_path / "in", "gemma3_text", **rope(dict.fromkeys(LAYERS, LINEAR)))
    changes = tiny.release(tmp_path / "in", tmp_path / "out", **QUICK).manifest.changes
    assert any("Only transformers 5" in change for change in changes)


def test_a_merged_tower_gets_its_published_names_though_its_base_has_newer_ones(tmp_path):
    trained(tmp_path / "base", "llava")
    live = tiny.adapt(tiny.load(tmp_path / "base", transformers.AutoModelForImageTextToText))
    live.save_pretrained(tmp_path / "lora")
    out = tiny.release(tmp_path / "lora", tmp_path / "out").path
    assert b"vision_tower.vision_model.embeddings" in (out / "model.safetensors").read_bytes()
    found = tiny.load(out, transformers.AutoModelForImageTextToText).state_dict()
    torch.testing.assert_close(found, live.merge_and_unload().state_dict())


@pytest.mark.parametrize("model_type", ["gemma", "gemma2", "gemma3_text", "gemma3", "cohere"])
def test_head_that_equals_the_embeddings_is_tied(model_type, tmp_path):
    live = tiny_model(model_type, tie_word_embeddings=False)
    live.lm_head.weight.data = live.get_input_embeddings().weight.data.clone()
    live.save_pretrained(tmp_path / "in")
    out = tiny.release(tmp_path / "in", tmp_path / "out").path
    config = transformers.AutoConfig.from_pretrained(out)
    assert config.tie_word_embeddings and config.get_text_config().tie_word_embeddings
    assert b"lm_head" not in (out / "model.safetensors").read_bytes()
    torch.testing.assert_close(reading.read_logits(out), reading.logits_of(live), atol=2e-4, rtol=0)


@pytest.mark.parametrize(("model_type", "is_named"), [("gemma2", True), ("llama", False)])
def test_runtimes_without_a_separate_head_are_named(model_type, is_named, tmp_path):
    trained(tmp_path / "base", model_type, tie_word_embeddings=True)
    live = tiny.save_adapter(tmp_path / "lora", tmp_path / "base", target_modules=["lm_head"])
    release = tiny.release(tmp_path / "lora", tmp_path / "out")
    said = " ".join(release.manifest.changes)
    assert ("--model-impl" in said, "llama.cpp" in said) == (is_named, is_named)
    torch.testing.assert_close(
        reading.read_logits(release.path), reading.logits_of(live), atol=2e-4, rtol=0
    )
