"""A model's task is read from its files, or named by the recipe, and is then proven."""

import shutil

import pytest
import task_models
import tiny
import transformers

from weightship.errors import InputError
from weightship.inference import clients


def examples_check(release):
    return next(check for check in release.checks if check.name == "task examples")


@pytest.mark.parametrize("is_streamed", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("task", sorted(task_models.SAVE.keys() - {"text-generation"}))
def test_adapter_of_each_task_is_recognised_and_proven(task, is_streamed, tmp_path, monkeypatch):
    if is_streamed:
        monkeypatch.setattr(clients, "STREAMED_FROM_BYTES", 0)
    base = task_models.SAVE[task](tmp_path / "base")
    live = tiny.adapt(tiny.load(base), target_modules="all-linear")
    live.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    release = tiny.release(tmp_path / "adapter", tmp_path / "out")
    assert release.manifest.model.task == task
    assert examples_check(release).status == "passed", examples_check(release).detail


def test_model_of_no_known_task_is_released_without_one(tmp_path):
    release = tiny.release(task_models.save_bert(tmp_path / "body"), tmp_path / "out")
    assert release.manifest.model.task is None
    assert "task examples" not in [check.name for check in release.checks]


def test_classifier_trained_on_an_embedder_is_no_embedder(tmp_path):
    embedder = task_models.save_embedder(tmp_path / "embedder", dense=False)
    classifier = task_models.save_text_classifier(tmp_path / "classifier")
    shutil.copytree(classifier, embedder, dirs_exist_ok=True)
    assert tiny.release(embedder, tmp_path / "out").manifest.model.task == "text-classification"


@pytest.mark.parametrize(
    ("kind", "recognised", "named"),
    [
        (transformers.BertForSequenceClassification, "text-classification", "text-ranking"),
        (transformers.BertModel, None, "feature-extraction"),
    ],
)
def test_recipe_names_another_task_and_gets_another_release(kind, recognised, named, tmp_path):
    model, output = task_models.save_bert(tmp_path / "model", kind, num_labels=1), tmp_path / "{id}"
    first, second = tiny.release(model, output), tiny.release(model, output, task=named)
    assert (first.manifest.model.task, second.manifest.model.task) == (recognised, named)
    assert first.id != second.id
    assert named in examples_check(second).detail


@pytest.mark.parametrize(
    ("task", "message"),
    [("reranking", "Choose one of .*text-ranking"), ("text-ranking", "one label")],
)
def test_task_that_is_unknown_or_does_not_suit_is_refused(task, message, tmp_path):
    with pytest.raises(InputError, match=message):
        tiny.release(task_models.save_text_classifier(tmp_path / "m"), tmp_path / "out", task=task)
    assert not (tmp_path / "out").exists()
