"""Releases a folder through the gate, for the tests of each task's score."""

import shutil

import tiny
import torch

import weightship


def gated(checkpoint, dataset, evaluate=None, **keys):
    """Runs a recipe whose releases and `latest` lie beside the checkpoint."""
    releases = checkpoint.parent / "releases"
    recipe = {
        "checkpoint": str(checkpoint),
        "verify": {"behaviour": False},
        "evaluate": {"dataset": str(dataset), **(evaluate or {})},
        "output": f"{releases}/{{id}}",
        "latest": f"{releases}/latest",
    }
    return weightship.run(recipe | keys)


def score_of(release):
    (found,) = release.evaluation.comparisons
    return found


def spoilt(folder, name, size):
    """A copy of a model with noise in its matrices."""
    copy = shutil.copytree(folder, folder.with_name(name))
    draw = torch.Generator().manual_seed(0)

    def add_noise(tensors):
        for tensor in tensors.values():
            if tensor.ndim > 1:
                tensor += size * torch.randn(tensor.shape, generator=draw)

    tiny.edit_tensors(copy / "model.safetensors", add_noise)
    return copy


def stream(monkeypatch):
    """Makes the gate read every model from the disk, with no second try in memory."""
    from weightship.evaluation import dataset_scoring

    monkeypatch.setattr(dataset_scoring, "STREAMED_FROM_BYTES", 0)
    monkeypatch.setattr(dataset_scoring, "_fits_in_memory", lambda nbytes: False)


def assert_gate_orders(bad, middling, good, dataset):
    """The good model replaces the middling one, and the bad one is held. Returns their scores."""
    releases = []
    for folder in (middling, good, bad):
        (folder / "model.safetensors").touch()  # An older checkpoint would not be promoted.
        releases.append(gated(folder, dataset))
    assert [release.promoted for release in releases] == [True, True, False]
    assert releases[1].evaluation.sentences()[0].startswith("Better than the release")
    assert releases[2].state == "held"
    return [score_of(release).value for release in releases]
