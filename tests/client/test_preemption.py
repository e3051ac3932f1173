"""A training that SIGTERM stops, or that is only a trial, is not released as a result."""

import logging
import os
import signal
import sys
import time

import psutil
import pytest
import tiny
import transformers
from prefect_server import eventually

import weightship
from weightship.client import local_releases

# Stands in for the `weightship` command, to note which checkpoints it is asked to release.
PROGRAM = """
import json, os, pathlib, sys, time
recipe, checkpoint = pathlib.Path(sys.argv[2]), pathlib.Path(sys.argv[4])
recipe.with_name(f"asked for {checkpoint.name}").write_text(str(os.getpid()))
time.sleep(float(recipe.read_text()))
print(json.dumps({"path": checkpoint.name}))
"""


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    """A file that holds the seconds which each release takes."""
    monkeypatch.setattr(local_releases, "_program", lambda: [sys.executable, "-c", PROGRAM])
    (tmp_path / "release.yaml").write_text("0")
    return tmp_path / "release.yaml"


@pytest.fixture(autouse=True)
def _own_handler_back():
    before = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, before)


class AtStep(transformers.TrainerCallback):
    def __init__(self, step, act):
        self.step, self.act = step, act

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            self.act(control)


def trainer_with(folder, callbacks, **settings):
    defaults = {"max_steps": 20, "save_steps": 100, "per_device_train_batch_size": 2}
    arguments = transformers.TrainingArguments(
        str(folder / "runs"), use_cpu=True, disable_tqdm=True, **defaults | settings
    )
    rows = [{"input_ids": ids, "labels": ids} for ids in tiny.IDS.tolist()] * 4
    return transformers.Trainer(
        model_init=lambda: tiny.llama(), args=arguments, train_dataset=rows, eval_dataset=rows,
        processing_class=tiny.tokenizer(), callbacks=callbacks,
    )  # fmt: skip


def preempt(trainer):
    """Sends a real SIGTERM, and waits until the Trainer's just-in-time checkpoint is due."""
    (jit,) = [each for each in trainer.callback_handler.callbacks if hasattr(each, "jit_manager")]
    jit.jit_manager.kill_wait = 0
    os.kill(os.getpid(), signal.SIGTERM)
    while not jit.jit_manager.is_checkpoint_requested:
        time.sleep(0.01)


def asked_for(folder):
    return sorted(path.name.removeprefix("asked for ") for path in folder.glob("asked for *"))


BEST = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 2, "save_steps": 2}


@pytest.mark.parametrize("settings", [{}, BEST], ids=["last", "best"])
def test_a_preempted_job_is_not_released_as_final(settings, recipe, tmp_path, caplog):
    callback = weightship.ReleaseCallback(recipe, when="final")
    trainer = trainer_with(tmp_path, [callback], enable_jit_checkpoint=True, **settings)
    trainer.add_callback(AtStep(3, lambda _: preempt(trainer)))
    with caplog.at_level(logging.WARNING, "weightship"):
        trainer.train()
    assert asked_for(tmp_path) == []
    assert "SIGTERM stopped training at step" in caplog.text
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL

    trainer.train(resume_from_checkpoint=True)
    assert trainer.state.global_step == 20
    assert len(callback.releases) == 1


def test_a_sigterm_before_the_first_step_counts(recipe, tmp_path):
    callback = weightship.ReleaseCallback(recipe, when="final")
    trainer = trainer_with(tmp_path, [callback], enable_jit_checkpoint=True)
    preempt(trainer)
    trainer.train()
    assert trainer.state.global_step < 20
    assert asked_for(tmp_path) == []


def test_a_jobs_own_sigterm_handler_counts_and_is_left_in_place(recipe, tmp_path):
    def stop(*_):
        trainer.control.should_training_stop = True

    class Handling(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            signal.signal(signal.SIGTERM, stop)

    sending = AtStep(3, lambda _: signal.raise_signal(signal.SIGTERM))
    callback = weightship.ReleaseCallback(recipe, when="final")
    trainer = trainer_with(tmp_path, [callback, Handling(), sending])
    trainer.train()
    assert (trainer.state.global_step, asked_for(tmp_path)) == (3, [])
    assert signal.getsignal(signal.SIGTERM) is stop


def test_early_stopping_is_final_though_the_job_could_be_preempted(recipe, tmp_path):
    callback = weightship.ReleaseCallback(recipe, when="final")
    stopping = AtStep(3, lambda control: setattr(control, "should_training_stop", True))
    trainer_with(tmp_path, [stopping, callback], enable_jit_checkpoint=True).train()
    assert callback.releases == ["checkpoint-3"]


def test_a_preempted_job_stops_its_releases_and_waits_for_none(recipe, tmp_path, caplog):
    recipe.write_text("30")
    callback, started = weightship.ReleaseCallback(recipe), tmp_path / "asked for checkpoint-2"
    trainer = trainer_with(tmp_path, [callback], enable_jit_checkpoint=True, save_steps=2)

    def once_started(_):
        eventually(lambda: started.exists() and started.read_text())
        preempt(trainer)

    trainer.add_callback(AtStep(5, once_started))
    with caplog.at_level(logging.WARNING, "weightship"):
        trainer.train()
    assert (callback.releases, asked_for(tmp_path)) == ([], ["checkpoint-2"])
    assert not psutil.pid_exists(int(started.read_text()))
    for step in (2, 4):
        assert f"checkpoint={tmp_path}/runs/checkpoint-{step}" in caplog.text


@pytest.mark.parametrize("when", ["save", "final"])
def test_a_search_leaves_no_stray_checkpoint_and_releases_no_trial(when, recipe, tmp_path):
    callback = weightship.ReleaseCallback(recipe, when=when)
    trainer = trainer_with(tmp_path, [callback], max_steps=2, save_steps=2)
    trainer.hyperparameter_search(
        lambda trial: {"learning_rate": trial.suggest_float("learning_rate", 1e-4, 1e-3)},
        n_trials=2,
        backend="optuna",
    )
    assert sorted(path.name for path in (tmp_path / "runs").iterdir()) == ["run-0", "run-1"]
    assert asked_for(tmp_path) == []

    trainer = trainer_with(tmp_path, [callback], max_steps=2, save_steps=2)
    trainer.train()
    assert callback.releases == ["checkpoint-2"]
    assert (tmp_path / "runs/checkpoint-2/witness.safetensors").exists()
