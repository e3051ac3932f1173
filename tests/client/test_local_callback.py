"""The Trainer's callback, given a recipe's path: releases with no server."""

import logging
import shlex

import pytest
import tiny
import torch
import transformers

import weightship

pytestmark = pytest.mark.slow


@pytest.fixture
def recipe(tmp_path):
    path = tmp_path / "release.yaml"
    path.write_text("checkpoint: unused\noutput: releases/{step}\nlatest: releases/latest\n")
    return path


def test_each_save_is_released_and_training_is_as_without(
    recipe, train, tmp_path, capsys, monkeypatch
):
    plain = train(transformers.TrainerCallback(), tmp_path / "plain", save_steps=3)
    random_state = torch.get_rng_state()
    (tmp_path / "yaml.py").write_text("raise SystemExit('a module of the trainer')")
    monkeypatch.chdir(tmp_path)

    callback, runs = weightship.ReleaseCallback("release.yaml"), tmp_path / "it's [a] ${RUN}"
    trainer = train(callback, runs, save_steps=3)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert trainer.state.log_history[-1]["train_loss"] == plain.state.log_history[-1]["train_loss"]
    assert callback.releases == [f"{tmp_path}/releases/{step}" for step in (3, 4)]
    assert f"Released {runs}/checkpoint-4: {callback.releases[1]}\n" in capsys.readouterr().out
    tiny.assert_same_logits(tmp_path / "releases/latest", trainer.model.eval())


def test_a_failed_release_is_logged_with_its_command(recipe, train, tmp_path, caplog):
    recipe.write_text("outptu: out\n")
    callback = weightship.ReleaseCallback(recipe, when="final")
    with caplog.at_level(logging.WARNING, "weightship"):
        assert train(callback, tmp_path / "runs").state.global_step == 4
    (warning,) = [message for message in caplog.messages if "was not released" in message]
    assert "did you mean output?" in warning and not callback.releases
    words = ["run", str(recipe), "--set", f"checkpoint={tmp_path}/runs/checkpoint-4", "--direct"]
    assert shlex.split(warning.splitlines()[-1])[-5:] == words


def test_what_cannot_work_is_refused_before_training(recipe, tmp_path):
    with pytest.raises(weightship.InputError, match=r"missing\.yaml does not exist"):
        weightship.ReleaseCallback(str(tmp_path / "missing.yaml"))
    with pytest.raises(weightship.InputError, match="api_url"):
        weightship.ReleaseCallback(recipe, api_url="http://127.0.0.1:4200/api")
