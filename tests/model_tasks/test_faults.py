"""A fault that leaves every logit as it was is stopped by the task's examples.

Each is planted where the release's files are chosen, so the plan's source has it too.
"""

import json

import pytest
import task_models
import tiny

import weightship
from weightship.model import files, load
from weightship.storage.text import json_file


def editing(name, **changes):
    def fault(chosen):
        content = json.loads(chosen[name].read())
        holder = content.get("image_processor") or content.get("feature_extractor") or content
        holder |= changes
        return {name: json_file(name, content)}

    return fault


def without_module(number):
    def fault(chosen):
        modules = json.loads(chosen["modules.json"].read())
        del modules[number]
        return {"modules.json": json_file("modules.json", modules)}

    return fault


SETTINGS = "config_sentence_transformers.json"
FAULTS = {
    "other pooling": ("feature-extraction", editing("1_Pooling/config.json", pooling_mode="cls")),
    "no Dense": ("feature-extraction", without_module(2)),
    "no Normalize": ("feature-extraction", without_module(3)),
    "another prompt": ("feature-extraction", editing(SETTINGS, prompts={"query": "find: "})),
    "another length": (
        "feature-extraction",
        editing("sentence_bert_config.json", max_seq_length=9),
    ),
    "no sigmoid": ("text-ranking", editing(SETTINGS, activation_fn="torch.nn.Identity")),
    "other colours": ("image-classification", editing("preprocessor_config.json", image_std=0.2)),
    "other pixels": ("image-text-to-text", editing("processor_config.json", image_mean=0.0)),
    "other loudness": (
        "automatic-speech-recognition",
        editing("processor_config.json", sampling_rate=8000),
    ),
}


@pytest.mark.parametrize(("task", "fault"), FAULTS.values(), ids=FAULTS)
def test_fault_in_choosing_the_files_is_stopped(task, fault, tmp_path, monkeypatch):
    def overlay(base, trained):
        chosen = files.overlay(base, trained)
        return chosen | fault(chosen) if chosen else chosen

    trained = task_models.SAVE[task](tmp_path / "trained")
    monkeypatch.setattr(load, "overlay", overlay)
    with pytest.raises(weightship.CheckFailed, match=f"At {task}, the release does not answer"):
        tiny.release(trained, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_call_that_fails_on_the_checkpoint_too_is_not_run_unless_the_task_is_named(tmp_path):
    trained = task_models.save_embedder(tmp_path / "trained")
    tiny.edit_json(trained / "1_Pooling/config.json", pooling_mode="median")
    release = tiny.release(trained, tmp_path / "out")
    (check,) = [each for each in release.checks if each.name == "task examples"]
    assert check.status == "not run"
    assert "median" in check.detail
    with pytest.raises(weightship.InputError, match=r"names a task.*median"):
        tiny.release(trained, tmp_path / "named", task="feature-extraction")


@pytest.mark.parametrize("token", ["bread", "<new>"])
def test_tokens_that_the_recipe_adds_are_no_fault(token, tmp_path):
    trained = task_models.save_embedder(tmp_path / "trained")
    release = tiny.release(trained, tmp_path / "out", vocab={"add_tokens": [token]})
    assert ("task examples", "passed") in [(each.name, each.status) for each in release.checks]
