"""Holds a release against what the trainer's own model computed."""

from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import load_file

import weightship


def released(checkpoint, **recipe):
    return Path(tiny.release(str(checkpoint), "releases/{id}", **recipe).path)


def assert_as_trained(release, name, tolerance=2e-4):
    expected = load_file(f"{name}.safetensors")
    offset = tiny.read_json(release / "config.json").get("score_offset", 0)
    found = tiny.logits(tiny.load(release), expected["ids"]) + offset
    torch.testing.assert_close(found, expected["outputs"], atol=tolerance, rtol=0)


def refusal(checkpoint, **recipe):
    with pytest.raises(weightship.InputError) as caught:
        released(checkpoint, **recipe)
    return str(caught.value)
