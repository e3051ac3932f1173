"""A reranker's activation is also in config.json, where vLLM reads it."""

import task_models
import tiny
import torch
from sentence_transformers import CrossEncoder

import weightship

IDENTITY = "torch.nn.modules.linear.Identity"
PAIRS = [("why?", "because")]


def test_the_usual_sigmoid_changes_nothing(tmp_path, out):
    tiny.release(task_models.save_reranker(tmp_path / "model"), out)
    assert "sentence_transformers" not in tiny.read_json(out / "config.json")


def test_the_bases_activation_is_replaced_and_the_witness_agrees(tmp_path, out):
    base, model = task_models.save_reranker(tmp_path / "base"), tmp_path / "model"
    stale = {"activation_fn": "torch.nn.modules.activation.Tanh", "version": "4.1.0"}
    tiny.edit_json(base / "config.json", sentence_transformers=stale)
    live = CrossEncoder(str(base), activation_fn=torch.nn.Identity())
    live.save(str(model), create_model_card=False)
    assert weightship.record_witness(live.model, live.tokenizer, model)
    tiny.release(model, out, verify={"witness": "required"})
    written = tiny.read_json(out / "config.json")["sentence_transformers"]
    assert written == stale | {"activation_fn": IDENTITY}
    assert CrossEncoder(str(out)).predict(PAIRS) == live.predict(PAIRS)
