"""Recording leaves a training as it was, and never ends one."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import architectures
import numpy as np
import pytest
import tiny
import torch

import weightship
from tests.checks.witness.witnessing import checks_of, proven, refusal, train
from weightship.client import trainer_callback

HERE = Path(__file__).parent


@pytest.mark.parametrize("settings", [{}, {"bf16": True, "gradient_checkpointing": True}], ids=str)
def test_a_trainer_has_the_same_losses_and_a_witness_in_each_checkpoint(settings, tmp_path):
    base = tiny.save_base(tmp_path / "base", tiny.llama(attention_dropout=0.3))
    without, witnessed = (
        train(tiny.adapt(tiny.load(base), lora_dropout=0.3), tmp_path / name, callbacks, **settings)
        for name, callbacks in (("a", []), ("b", [weightship.WitnessCallback()]))
    )
    assert without == witnessed
    for step in (2, 4):
        assert f"at step {step}" in proven(tmp_path / f"b/checkpoint-{step}")[0]


def test_modes_random_states_gradients_and_caches_stay(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    speech = architectures.tiny_model("wav2vec2").train()  # It draws even when evaluated.
    model = tiny.adapt(tiny.llama(rope_parameters=rope, max_position_embeddings=16)).train()
    model.base_model.model.model.layers[0].eval()
    model(input_ids=tiny.IDS, labels=tiny.IDS).loss.backward()
    tokenizer = tiny.tokenizer()
    tokenizer("a text", truncation=True, max_length=3, padding="max_length")

    def state():
        tensors = [*model.parameters(), *model.buffers(), torch.get_rng_state()]
        tensors += [each.grad for each in model.parameters() if each.requires_grad]
        return (
            [each.tolist() for each in tensors],
            [
                (m.training, len(m._forward_hooks), len(m._forward_pre_hooks))
                for m in model.modules()
            ],
            tiny.logits(model, tiny.IDS[:, :20]).tolist(),
            random.getstate(),
            np.random.get_state()[1].tolist(),
            tokenizer.backend_tokenizer.to_str(),
        )

    before = state()
    assert weightship.record_witness(model, tokenizer, tmp_path)
    assert weightship.record_witness(speech, None, tmp_path)
    assert state() == before


def test_a_model_inside_a_module_of_ones_own_and_compiled(tmp_path):
    class Task(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = torch.compile(tiny.llama(), backend="eager")

    task = Task()
    tiny.save_base(tmp_path / "checkpoint")
    weightship.record_witness(task, tiny.tokenizer(), tmp_path / "checkpoint")
    proven(tmp_path / "checkpoint")


def test_a_failure_is_logged_and_leaves_no_file(tmp_path, caplog):
    (tmp_path / "a file").touch()
    model = tiny.llama().train()
    assert weightship.record_witness(model, None, tmp_path / "a file") is None
    assert weightship.record_witness(torch.nn.Linear(2, 2), None, tmp_path) is None
    assert "a Linear holds no transformers model" in caplog.text
    assert model.training
    assert [path.name for path in tmp_path.iterdir()] == ["a file"]


def test_prompts_take_the_place_of_the_built_in_texts(tmp_path):
    checkpoint = tiny.save_base(tmp_path / "checkpoint")
    weightship.record_witness(tiny.llama(), tiny.tokenizer(), checkpoint, prompts=["Ahoy, matey"])
    proven(checkpoint)
    tiny.edit_json(checkpoint / "tokenizer.json", normalizer={"type": "Lowercase"})
    with pytest.raises(weightship.CheckFailed, match="Ahoy, matey"):
        proven(checkpoint)


def test_a_template_that_builds_without_end_harms_no_training_and_is_not_released(tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "{% for n in range(99999) %}{{ 'a' * 99999 }}{% endfor %}"
    checkpoint = tiny.save_base(tmp_path / "checkpoint")
    tokenizer.save_pretrained(checkpoint)
    assert weightship.record_witness(tiny.llama(), tokenizer, checkpoint)
    assert "The chat template builds more than" in refusal(checkpoint, weightship.InputError)
    (tmp_path / "chat.jinja").write_text(tiny.CHAT)
    proven(checkpoint, vocab={"chat_template": tmp_path / "chat.jinja"})


def test_more_prompts_than_a_release_would_read_are_refused_at_once(tmp_path, caplog):
    prompts = ["Ahoy"] * 257
    assert not weightship.record_witness(tiny.llama(), tiny.tokenizer(), tmp_path, prompts=prompts)
    assert "the limit for prompts is 256" in caplog.text


def test_the_size_does_not_grow_with_the_model(tmp_path):
    """Sampled as densely as a small model, these tensors would take 6 MB."""
    model = tiny.llama()
    model.experts = torch.nn.ParameterList(torch.randn(20, 20) for _ in range(6000))
    assert weightship.record_witness(model, None, tmp_path).stat().st_size < 2e6


@pytest.mark.parametrize("witness", [True, False])
def test_the_release_callback_records_before_it_sends(witness, tmp_path, monkeypatch):
    sent = []

    def trigger(name, checkpoint, **_):
        sent.append((checkpoint / "witness.safetensors").exists())
        raise weightship.InputError("There is no server.")

    monkeypatch.setattr(trainer_callback, "trigger", trigger)
    options = {} if witness else {"witness": False}
    train(tiny.llama(), tmp_path, [weightship.ReleaseCallback("chat", **options)])
    assert sent == [witness, witness]


@pytest.mark.slow
def test_two_ranks_take_part_and_one_writes(tmp_path):
    tiny.save_base(tmp_path / "base")
    settings = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    settings["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, HERE / "two_ranks.py", tmp_path]
    ranks = [subprocess.Popen(command, env=os.environ | settings | {"RANK": n}) for n in "01"]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    for rank in "01":
        runs = json.loads((tmp_path / f"losses-{rank}.json").read_text())
        assert all(without == witnessed for without, witnessed in runs.values())
    for name in runs:
        if "unprobed" in name:
            checks = checks_of(tiny.release(tmp_path / name, tmp_path / f"{name} release"))
            assert checks["witness"].status == "passed"
            assert "for training only" in checks["witness, the rest"].detail
        else:
            proven(tmp_path / name)


@pytest.mark.slow
def test_a_witness_from_transformers_4_and_the_client_alone_proves_a_release(tmp_path):
    python = os.environ.get("TRANSFORMERS_4_PYTHON")
    if not python:
        pytest.skip("missing program: a Python with transformers 4.57, in TRANSFORMERS_4_PYTHON")
    kinds = ("llama", "mixtral", "llava")  # The same names, experts apart, and older names.
    for kind in kinds:
        size = {"vocab_size": tiny.VOCABULARY}
        model = architectures.tiny_model(kind, **{"text_config": size} if kind == "llava" else size)
        tiny.save_base(tmp_path / "built" / kind, model)
        tiny.release(tmp_path / "built" / kind, tmp_path / kind / "base")
    subprocess.run(
        [python, HERE / "older_trainer.py", *(tmp_path / kind for kind in kinds)],
        env=os.environ | {"PYTHONPATH": str(HERE.parents[2] / "client")},
        check=True,
    )
    for kind in kinds:
        checkpoint = tmp_path / kind / "run/checkpoint-2"
        assert "at step 2" in proven(checkpoint)[0]
        tiny.edit_json(checkpoint / "adapter_config.json", lora_alpha=8.8)
        with pytest.raises(weightship.CheckFailed, match="another scale"):
            proven(checkpoint)
