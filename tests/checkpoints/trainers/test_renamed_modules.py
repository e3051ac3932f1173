"""Adapters whose modules are not those that transformers builds today."""

import re

import pytest
import tiny
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from peft.utils.other import get_pattern_key

from tests.checkpoints.trainers.judging import refusal, released
from weightship.model.lora.adapter import PatternIndex, joined_by_value

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
TEXT = {"vocab_size": tiny.VOCABULARY, "hidden_size": 32, "intermediate_size": 48}
TEXT |= {"num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.1}


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rename(folder, new, old):
    """Gives an adapter the names that it would have been trained under."""
    tiny.edit_tensors(folder / WEIGHTS, lambda ts: {k.replace(new, old): t for k, t in ts.items()})
    (folder / CONFIG).write_text((folder / CONFIG).read_text().replace(new, old))


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["lm_head", "dense"], "alpha_pattern": {"lm_head": 20}},
        {"target_modules": ["dense"], "modules_to_save": ["lm_head"]},
    ],
)
def test_gpt_neox_once_called_its_head_embed_out(options, tmp_path):
    model = transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(**TEXT))
    live = tiny.save_adapter(tmp_path / "lora", tiny.save_base(tmp_path / "base", model), **options)
    rename(tmp_path / "lora", "lm_head", "embed_out")
    tiny.assert_same_logits(released("lora"), live)


def vision_language_base(folder):
    text = TEXT | {"model_type": "llama"}
    vision = {"model_type": "clip_vision_model", "hidden_size": 16, "intermediate_size": 16}
    vision |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=text, image_token_index=3, vision_feature_layer=-1
    )
    return tiny.save_base(folder, transformers.LlavaForConditionalGeneration(config))


@pytest.mark.parametrize("old", ["language_model.model", "model"], ids=["older", "text alone"])
def test_an_adapter_of_the_language_model_goes_into_the_whole(old, tmp_path):
    options = {"target_modules": ".*model.language_model.layers.*[qv]_proj"}
    options["rank_pattern"] = {"model.language_model.layers.1.self_attn.q_proj": 2}
    live = tiny.save_adapter(tmp_path / "lora", vision_language_base(tmp_path / "base"), **options)
    rename(tmp_path / "lora", "model.language_model", old)
    tiny.assert_same_logits(released("lora"), live)

    tiny.edit_tensors(
        tmp_path / "lora" / WEIGHTS,
        lambda tensors: {k: t for k, t in tensors.items() if "0.self_attn.v_proj" not in k},
    )
    assert "lacks lora_A and lora_B for model.language_model.layers.0" in refusal("lora")


def test_factors_on_a_missing_module_are_left_only_if_they_never_ran(tmp_path):
    live = tiny.save_adapter(tmp_path / "lora", tiny.save_base(tmp_path / "base"))
    module = "base_model.model.model.layers.1.self_attn.shared_proj"
    idle = {
        f"{module}.lora_A.weight": torch.randn(4, 32),
        f"{module}.lora_B.weight": torch.zeros(8, 4),
    }
    tiny.edit_tensors(tmp_path / "lora" / WEIGHTS, lambda tensors: tensors | idle)
    tiny.assert_same_logits(released("lora"), live)
    idle[f"{module}.lora_B.weight"][0, 0] = 0.1
    tiny.edit_tensors(tmp_path / "lora" / WEIGHTS, lambda tensors: tensors | idle)
    assert "have no place" in refusal("lora")


def test_a_pattern_for_each_module_is_honoured(tmp_path):
    base = tiny.save_base(tmp_path / "base", tiny.llama(num_hidden_layers=16))
    modules = [name for name, _ in tiny.load(base).named_modules() if name.endswith("_proj")]
    patterns = {
        "rank_pattern": {name: 1 + number % 5 for number, name in enumerate(modules)},
        "alpha_pattern": {name: 1 + number % 3 for number, name in enumerate(modules)},
    }
    live = tiny.save_adapter(tmp_path / "lora", base, size=0.03, **patterns)
    tiny.assert_same_logits(released("lora"), live)


names = st.text("ab1.", min_size=1, max_size=6)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.dictionaries(names | st.sampled_from(["^a.b", "a.*1", "b|a1"]), st.integers(1, 3)), names)
def test_patterns_match_as_in_peft(patterns, module):
    expected = [each for each in patterns if re.match(rf"(.*\.)?({each})$", module)]
    assert PatternIndex(patterns).matching(module) == expected
    joined = joined_by_value(patterns, [module])
    values = [each.get(get_pattern_key(each, module)) for each in (patterns, joined)]
    assert values[0] == values[1]
