"""Real models, as the Hub serves them."""

import json
import os
import subprocess

import pytest
import tiny
import torch
import transformers

pytestmark = pytest.mark.slow
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize(
    ("name", "kind", "targets"),
    [
        ("google/flan-t5-small", "Seq2SeqLM", ["q", "v", "wo", "lm_head"]),
        ("openai/whisper-tiny", "SpeechSeq2Seq", ["q_proj", "v_proj"]),
        ("distilbert/distilgpt2", "CausalLM", ["c_attn", "c_proj", "lm_head"]),
        ("google-bert/bert-base-uncased", "MaskedLM", ["query", "value"]),
    ],
)
def test_hub_model_with_a_lora(name, kind, targets, tmp_path):
    auto = getattr(transformers, f"AutoModelFor{kind}")
    live = tiny.adapt(auto.from_pretrained(name), size=0.01, target_modules=targets)
    live.save_pretrained(tmp_path / "adapter")
    release = tiny.release(
        tmp_path / "adapter", tmp_path / "out", vocab={"add_tokens": ["<laugh>"]}
    )
    assert {check.status for check in release.checks} == {"passed"}
    assert len(release.manifest.inputs[1].commit) == 40

    inputs = (
        {"input_features": torch.randn(2, 80, 3000)}
        if "whisper" in name
        else {"input_ids": tiny.IDS}
    )
    if "Seq2Seq" in kind:
        inputs["decoder_input_ids"] = tiny.IDS
    with torch.no_grad():
        expected, found = (model(**inputs).logits for model in (live, tiny.load(tmp_path / "out")))
    torch.testing.assert_close(found[..., :30000], expected[..., :30000], atol=2e-3, rtol=1e-4)


OLD_READER = """
import json, sys, torch, transformers
assert transformers.__version__.startswith("4.57")
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
ids = tokenizer.apply_chat_template(json.loads(sys.argv[2]), return_tensors="pt")
torch.save((ids, model(ids).logits.detach(), tokenizer.eos_token_id), sys.argv[3])
"""


def test_older_servers_read_the_same_ids_and_logits(tmp_path):
    python = os.environ.get("TRANSFORMERS_4_PYTHON")
    if not python:
        pytest.skip("missing program: a Python with transformers 4.57 (`make test` builds it)")
    base = transformers.AutoModelForCausalLM.from_pretrained(SMOL)
    tiny.adapt(base, size=0.01, target_modules=["q_proj", "lm_head"]).save_pretrained(
        tmp_path / "a"
    )
    vocab = {"add_tokens": ["<laugh>", "<end>"], "pad_to_multiple": 64, "eos_token": "<end>"}
    out = tiny.release(tmp_path / "a", tmp_path / "out", base=f"{SMOL}@main", vocab=vocab).path

    chat = [{"role": "user", "content": "In 2024, 1,500 of us<laugh> said: hi!"}]
    subprocess.run([python, "-c", OLD_READER, out, json.dumps(chat), tmp_path / "old"], check=True)
    old_ids, old_logits, old_eos = torch.load(tmp_path / "old")
    ids = transformers.AutoTokenizer.from_pretrained(out).apply_chat_template(chat)["input_ids"]
    assert (old_ids[0].tolist(), old_eos) == (ids, 49153)
    assert 49152 in ids
    torch.testing.assert_close(old_logits, tiny.logits(tiny.load(out), old_ids), atol=1e-3, rtol=0)
