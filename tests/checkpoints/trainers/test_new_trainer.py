"""A new trainer is one module in `checkpoints/trainers`, and no other edit."""

import json
import os
from pathlib import Path

import pytest
import tiny
import torch

import weightship
from weightship.checkpoints import trainers
from weightship.checkpoints.trainers.trainer import all_trainers

SECONDS = {2: 61.0, 7: 58.5, 10: 60.0, 12: 50.0}
BEST, NEWEST, UNFINISHED = 7, 10, 12


@pytest.fixture
def toy_module(monkeypatch):
    """Makes `toy/laps.py` a module of the package."""
    folders = [*trainers.__path__, str(Path(__file__).with_name("toy"))]
    monkeypatch.setattr(trainers, "__path__", folders)
    all_trainers.cache_clear()
    yield
    all_trainers.cache_clear()


@pytest.fixture
def run(tmp_path):
    """The toy's output folder. Each lap's model has the lap as its seed."""
    seconds = {}
    for lap in SECONDS:
        folder, model = tmp_path / f"run/lap{lap}of12", tiny.llama(seed=lap)
        (folder / "net").mkdir(parents=True)
        torch.save(model.state_dict(), folder / "net/params.pt")
        torch.save({"velocity": torch.ones(4, 4)}, folder / "momentum.pt")
        model.config.architectures = [type(model).__name__]
        model.config.save_pretrained(folder / "meta")
        tiny.tokenizer().save_pretrained(folder / "meta")
        seconds[folder.name] = SECONDS[lap]
        if lap != UNFINISHED:
            (folder / "laps.json").write_text(json.dumps(seconds))
        for path in folder.rglob("*"):
            os.utime(path, (1000 + lap, 1000 + lap))
    return tmp_path / "run"


@pytest.mark.parametrize(
    ("checkpoint", "pick", "lap"),
    [
        ("lap*", "newest", NEWEST),
        (".", "best", BEST),
        ("lap10of12", {"metric": "seconds", "direction": "max"}, 2),
    ],
)
def test_a_toy_trainers_checkpoint_is_picked_and_released(
    checkpoint, pick, lap, toy_module, run, tmp_path
):
    release = tiny.release(run / checkpoint, tmp_path / "out", pick=pick)
    assert release.manifest.origin.step == lap
    assert any("no laps.json, which Laps writes last" in note for note in release.notes)
    tiny.assert_same_logits(release.path, tiny.llama(seed=lap))
    assert (release.path / "tokenizer.json").exists()
    assert not (release.path / "momentum.pt").exists()


def test_without_its_module_the_toys_checkpoints_are_refused(run, tmp_path):
    with pytest.raises(weightship.InputError, match="holds no model"):
        tiny.release(run / "lap*", tmp_path / "out")
