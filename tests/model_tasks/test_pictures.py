"""The task of a vision-language model, on the processors of real families."""

import importlib.util

import pytest
import tiny
import transformers

from tests.targets.gguf import vision_kit
from weightship.model_tasks import image_text_to_text
from weightship.model_tasks.examples import picture


def examples_check(tmp_path, family, **generation):
    base = vision_kit.save_model(tmp_path / "base", vision_kit.FAMILIES[family])
    transformers.GenerationConfig(**generation).save_pretrained(base)
    release = tiny.release(base, tmp_path / "out")
    return next(check for check in release.checks if check.name == "task examples")


@pytest.mark.parametrize("family", ["gemma3", "idefics3"])
def test_the_release_answers_the_example_and_the_cards_call(family, tmp_path, monkeypatch):
    assert examples_check(tmp_path, family).status == "passed"
    monkeypatch.chdir(tmp_path)
    picture(80, 60).save("photo.jpg")
    names = {
        "model": transformers.AutoModelForImageTextToText.from_pretrained("out"),
        "processor": transformers.AutoProcessor.from_pretrained("out"),
    }
    exec(image_text_to_text.TASK.usage(None), names)
    assert isinstance(names["answer"], str)


def test_the_generation_config_does_not_keep_the_example_from_running(tmp_path):
    settings = {"stop_strings": ["END"], "do_sample": True, "num_return_sequences": 2}
    assert examples_check(tmp_path, "gemma3", **settings).status == "passed"


@pytest.mark.skipif(importlib.util.find_spec("torchvision"), reason="torchvision is installed")
def test_a_processor_that_needs_torchvision_is_not_run(tmp_path):
    check = examples_check(tmp_path, "qwen2_5_vl")
    assert check.status == "not run" and "requires the Torchvision library" in check.detail
