"""Wrote this folder: run here, with the src/ of commit 672c38c and tests/ on PYTHONPATH."""

from pathlib import Path

import tiny
import torch
import transformers

import weightship

tiny.llama(torch.bfloat16, hidden_size=16, intermediate_size=16).save_pretrained("base")
labels = {"id2label": {0: "ham", 1: "spam", 2: "phish"}}
models = {
    "chat": (transformers.LlamaForCausalLM.from_pretrained("base"), None),
    "classifier": (
        transformers.LlamaForSequenceClassification.from_pretrained("base", **labels),
        "SEQ_CLS",
    ),
}
for name, (model, task) in models.items():
    live = tiny.adapt(model, 0.03, target_modules=["q_proj", "v_proj"], task_type=task)
    live.save_pretrained(name)
    Path(name, "README.md").unlink()
    weightship.record_witness(live, tiny.tokenizer(), name)
