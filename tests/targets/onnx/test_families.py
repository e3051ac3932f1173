"""Today's decoders answer in onnxruntime-genai as they were trained, or are refused at once."""

import copy
import dataclasses
import importlib

import families
import numpy as np
import pytest
import torch
import transformers

import weightship
from benchmarks.sweep import bases, judging
from benchmarks.sweep.results import Case, Outcome
from tests.support.forks import in_a_fork
from tests.targets.onnx import kit
from weightship.targets.onnx import target
from weightship.targets.onnx.runtime import import_onnxruntime

pytestmark = pytest.mark.slow

_ROPE = families.FAMILIES["ministral3"].config["text_config"]["rope_parameters"]
SHORT_ROPE = {"rope_parameters": _ROPE | {"original_max_position_embeddings": 32}}
GEMMA_4_31B = {
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
}
GEMMA_4_EXPERTS = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}


@pytest.fixture
def save(monkeypatch, tmp_path):
    """Returns a function that saves a family, with other settings for its text model."""

    def save(name, **settings):
        config = copy.deepcopy((family := families.FAMILIES[name]).config)
        config.get("text_config", config).update(settings)
        monkeypatch.setitem(families.FAMILIES, name, dataclasses.replace(family, config=config))
        return families.save_base(tmp_path / "base", name)

    return save


@pytest.fixture(autouse=True)
def forked_workers(monkeypatch):
    for module in ("onnx_ir", "torch._dynamo"):  # Once here, so that no fork has to.
        importlib.import_module(module)
    monkeypatch.setattr(target, "run_isolated", in_a_fork)


def assert_answers_alike(checkpoint):
    """Compares a prompt, a further turn and single tokens, which go through the caches."""
    genai = import_onnxruntime("onnxruntime_genai")
    model = genai.Model(str(kit.release(checkpoint).path / "onnx"))
    generator, ids = genai.Generator(model, genai.GeneratorParams(model)), np.arange(40, 140)
    ids[5] = transformers.AutoTokenizer.from_pretrained(checkpoint).pad_token_id
    expected = bases.answer(families.load(checkpoint), {"input_ids": torch.tensor(ids)[None]})[0]
    for part in (slice(0, 60), slice(60, 98), slice(98, 99), slice(99, 100)):
        generator.append_tokens(ids[part].astype(np.int32))
        np.testing.assert_allclose(generator.get_output("logits")[0], expected[part], atol=2e-4)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_5_moe", {}),
        ("qwen3_vl", {}),
        ("smollm3", {}),
        ("gemma4", {"sliding_window": 16}),
        ("gemma4", GEMMA_4_31B),
        ("ministral3", SHORT_ROPE),  # Its queries grow beyond that length, and its YaRN rounds.
    ],
)
def test_it_answers_like_transformers(family, settings, save):
    assert_answers_alike(save(family, **settings))


@pytest.mark.parametrize(("family", "kind"), [("qwen3_5", "Qwen3_5"), ("gemma4", "Gemma4")])
def test_a_text_model_that_was_trained_alone_in_bfloat16(family, kind, save, tmp_path):
    whole = families.load(base := save(family))
    text = getattr(transformers, f"{kind}ForCausalLM")(whole.config.text_config)
    text.model.load_state_dict(whole.get_decoder().state_dict())
    text.to(torch.bfloat16).save_pretrained(tmp_path / "text")
    transformers.AutoTokenizer.from_pretrained(base).save_pretrained(tmp_path / "text")
    assert_answers_alike(tmp_path / "text")


@pytest.mark.parametrize(
    ("family", "outcome"), [("gemma3", Outcome.RIGHT), ("olmo3", Outcome.NOT_IN_RUNTIME)]
)
def test_the_sweep_judges_a_lora(family, outcome, tmp_path):
    inputs = bases.save_base(family, tmp_path / "base")
    result = judging.try_case(Case(family, "lora", "onnx"), tmp_path / "base", inputs, tmp_path)
    assert result.outcome == outcome, result.detail


def test_the_sweep_does_not_blame_the_runtime_for_a_refusal_of_ours(monkeypatch, tmp_path):
    monkeypatch.setattr(target.builder, "is_supported", lambda name: False)
    inputs = bases.save_base("qwen3", tmp_path / "base")
    result = judging.try_case(Case("qwen3", "full", "onnx"), tmp_path / "base", inputs, tmp_path)
    assert result.outcome == Outcome.REFUSED


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("qwen3", {"head_dim": 24}, "cannot run this model's graph on a CPU.*head_size"),
        ("qwen3", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic RoPE"),
        ("gemma4", GEMMA_4_EXPERTS | {"enable_moe_block": True}, "on a CPU.*geglu"),
    ],
)
def test_what_the_runtime_lacks_is_named_by_a_dry_run(family, settings, cause, save, tmp_path):
    recipe = {"checkpoint": save(family, **settings), "output": tmp_path / "out", "onnx": True}
    with pytest.raises(weightship.InputError, match=cause):
        weightship.run(recipe, dry_run=True)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_a_trained_tower_is_refused_by_a_dry_run(family, save, tmp_path):
    families.save_lora(tmp_path / "adapter", save(family))
    recipe = {"checkpoint": tmp_path / "adapter", "output": tmp_path / "out", "onnx": True}
    with pytest.raises(weightship.InputError, match="onnx would lose part of the training"):
        weightship.run(recipe, dry_run=True)
