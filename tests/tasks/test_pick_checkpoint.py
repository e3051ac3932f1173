import json
import os
import random

import numpy as np
import pytest
from safetensors.numpy import save_file

from weightship.checkpoints.training import picking
from weightship.errors import InputError
from weightship.recipe.loading import parse_recipe


def write(path, written_at, *, trainer_state=False):
    """A file of weights or, with no suffix, a folder."""
    file = path if path.suffix else path / "model.safetensors"
    file.parent.mkdir(parents=True, exist_ok=True)
    save_file({"weight": np.ones((8, 8), np.float32)}, file)
    if trainer_state:
        (path / "trainer_state.json").write_text("{}")
    for each in [file] if path.suffix else path.iterdir():
        os.utime(each, (written_at, written_at))
    return file


def pick(folder, checkpoint):
    recipe = parse_recipe({"checkpoint": checkpoint, "output": "out"}, folder, "r", label="r")
    return picking.pick(recipe)


@pytest.mark.parametrize("seed", range(5))
def test_step_decides_within_a_folder_and_time_between_folders(tmp_path, seed):
    rng, root, tops = random.Random(seed), tmp_path / "[my] runs", []
    times = iter(rng.sample(range(1, 1000), 12))
    for run in "abc":
        saved = [(step, next(times)) for step in rng.sample(range(1, 2000), 4)]
        for step, written_at in saved:
            write(root / run / f"checkpoint-{step}", written_at)
        step, written_at = max(saved)
        tops.append((written_at, root / run / f"checkpoint-{step}"))
    assert pick(root, "*/checkpoint-*").checkpoint == str(max(tops)[1])


def test_a_final_model_counts_once_it_is_there(tmp_path):
    patterns = ["checkpoint_*.safetensors", "./final_model.safetensors"]
    numbered = write(tmp_path / "checkpoint_500.safetensors", 20)
    assert pick(tmp_path, patterns).checkpoint == str(numbered)
    final = write(tmp_path / "final_model.safetensors", 30)
    assert pick(tmp_path, patterns).checkpoint == str(final)
    os.utime(final, (10, 10))
    assert pick(tmp_path, patterns).checkpoint == str(numbered)


def test_half_written_checkpoints_are_skipped_and_named(tmp_path):
    write(tmp_path / "checkpoint-1", 1, trainer_state=True)
    truncated = write(tmp_path / "checkpoint-2", 2, trainer_state=True)
    os.truncate(truncated, truncated.stat().st_size - 1)
    os.utime(truncated, (2, 2))
    write(tmp_path / "checkpoint-3", 3)
    (tmp_path / "checkpoint-4").mkdir()
    shard = write(tmp_path / "checkpoint-5", 5, trainer_state=True)
    index = shard.with_name("model.safetensors.index.json")
    index.write_text(json.dumps({"weight_map": {"weight": "one", "bias": "two"}}))
    os.utime(index, (5, 5))
    shard.rename(shard.with_name("one"))
    write(tmp_path / "tmp-checkpoint-6", 6, trainer_state=True)

    found = pick(tmp_path, "*checkpoint-*")
    assert found.checkpoint == str(tmp_path / "checkpoint-1")
    for step, note in zip((6, 5, 4, 3, 2), found.notes, strict=True):
        assert f"checkpoint-{step}`" in note


def test_a_file_that_is_still_changing_is_skipped(tmp_path, monkeypatch):
    write(tmp_path / "checkpoint-1", 1)
    busy = write(tmp_path / "checkpoint-2", 1000)
    monkeypatch.setattr(picking.time, "time", lambda: 1000)
    monkeypatch.setattr(picking.time, "sleep", lambda _: os.utime(busy, (1001, 1001)))
    found = pick(tmp_path, "checkpoint-*")
    assert found.checkpoint == str(tmp_path / "checkpoint-1")
    assert "still being written" in found.notes[0]


def test_no_usable_match_is_bad_input(tmp_path):
    with pytest.raises(InputError, match=r"Nothing matches .*checkpoint-\*"):
        pick(tmp_path, "checkpoint-*")
    (tmp_path / "checkpoint-7").mkdir()
    with pytest.raises(InputError, match=r"(?s)No complete checkpoint.*checkpoint-7"):
        pick(tmp_path, "checkpoint-*")


def test_only_a_later_checkpoint_of_the_same_kind_supersedes_a_missing_one(tmp_path):
    for name in ("checkpoint-20", "checkpoint-100", "eval-900"):
        (tmp_path / name).mkdir()
    assert picking.successor_of(f"{tmp_path}/checkpoint-10") == f"{tmp_path}/checkpoint-100"
    for name in ("checkpoint-20", "checkpoint-200", "final"):
        assert picking.successor_of(f"{tmp_path}/{name}") is None
