"""Adapters that were trained around more than the base's transformers model, or around less."""

import numpy as np
import peft
import pytest
import task_models
import tiny
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

import weightship
from tests.checkpoints.trainers.test_renamed_modules import vision_language_base

TEXTS = ["why does bread rise", "the ferry leaves at nine"]
WEIGHTS = "adapter_model.safetensors"


@pytest.mark.parametrize("inner", ["model", "auto_model"], ids=["today's", "older"])
@pytest.mark.parametrize("merge", [True, False], ids=["merged", "unmerged"])
def test_adapter_around_an_embedders_pipeline(inner, merge, tmp_path, out):
    base, adapter = task_models.save_embedder(tmp_path / "base"), tmp_path / "adapter"
    live = tiny.adapt(SentenceTransformer(str(base)), target_modules=["query", "dense"])
    live.save_pretrained(adapter)
    weightship.record_witness(live, live.tokenizer, adapter)
    tiny.edit_tensors(
        adapter / WEIGHTS, lambda ts: {k.replace(".0.model.", f".0.{inner}."): ts[k] for k in ts}
    )
    release = tiny.release(adapter, out, base=base, lora={"merge": merge})
    assert {check.status for check in release.checks} == {"passed"}
    embedder = SentenceTransformer(str(out if merge else base))
    if not merge:
        peft.PeftModel.from_pretrained(embedder[0].auto_model, out)
    np.testing.assert_allclose(embedder.encode(TEXTS), live.encode(TEXTS), atol=1e-5)


def test_adapter_around_a_rerankers_pipeline(tmp_path, out):
    base = task_models.save_reranker(tmp_path / "base")
    options = {"target_modules": ["value"], "modules_to_save": ["classifier"]}
    live = tiny.adapt(CrossEncoder(str(base)), **options)
    live.save_pretrained(tmp_path / "adapter")
    tiny.release(tmp_path / "adapter", out, base=base)
    np.testing.assert_allclose(
        CrossEncoder(str(out)).predict([TEXTS]), live.predict([TEXTS]), atol=1e-5
    )


def test_adapter_on_a_pipelines_dense_layer_is_refused_with_a_way_out(tmp_path, out, refused):
    base = task_models.save_embedder(tmp_path / "base")
    live = tiny.adapt(SentenceTransformer(str(base)), target_modules="all-linear")
    live.save_pretrained(tmp_path / "adapter")
    refused(tmp_path / "adapter", "2.linear", "merge_and_unload", base=base)
    expected = live.encode(TEXTS)
    live.merge_and_unload().save_pretrained(str(tmp_path / "merged"), create_model_card=False)
    tiny.release(tmp_path / "merged", out)
    np.testing.assert_allclose(SentenceTransformer(str(out)).encode(TEXTS), expected, atol=1e-5)


@pytest.mark.parametrize("merge", [True, False], ids=["merged", "unmerged"])
@pytest.mark.parametrize("method", ["LORA", "IA3"])
def test_text_adapter_on_a_vision_language_base(method, merge, tmp_path, out):
    whole = tiny.load(vision_language_base(tmp_path / "base"))
    text = transformers.LlamaForCausalLM(whole.config.text_config)
    text.model, text.lm_head = whole.model.language_model, whole.lm_head
    options = {"target_modules": ["q_proj", "down_proj"], "task_type": "CAUSAL_LM"}
    config = (
        peft.LoraConfig(**options, init_lora_weights=False)
        if method == "LORA"
        else peft.IA3Config(**options, init_ia3_weights=False, feedforward_modules=["down_proj"])
    )
    live = peft.get_peft_model(text, config).eval()
    live.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    tiny.release(tmp_path / "adapter", out, base=tmp_path / "base", lora={"merge": merge})
    found = tiny.load(out if merge else tmp_path / "base")
    found = found if merge else peft.PeftModel.from_pretrained(found, out)
    torch.testing.assert_close(tiny.logits(found), tiny.logits(live), atol=2e-4, rtol=0)
