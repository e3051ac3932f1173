"""`evaluate.columns` names a dataset's own columns, for any metric."""

import pandas as pd
import pytest
import task_models
import tiny
import transformers
from gating import BEST, WORDS, chats, write_lines

import weightship
from tests.metrics.kit import gated, score_of
from weightship.evaluation.eval_set import eval_set_of
from weightship.recipe.loading import load_recipe
from weightship.storage.files import LocalFile
from weightship.storage.text import digest_of


@pytest.fixture
def classifier(tmp_path):
    return task_models.save_text_classifier(tmp_path / "model")


def write(path, records):
    if path.suffix == ".jsonl":
        return write_lines(path, records)
    getattr(pd.DataFrame(records), f"to_{path.suffix[1:]}")(path, index=False)
    return path


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_a_named_column_is_read_in_place_of_the_usual_one(classifier, tmp_path, suffix):
    classify = transformers.pipeline("text-classification", str(classifier), device="cpu")
    records = []
    for word in WORDS:
        first, _, last = (each["label"] for each in classify(word, top_k=None))
        records.append({"text": "?", "Body": word, "label": last, "category": first, "worst": last})
    dataset = write(tmp_path / f"heldout.{suffix}", records)
    for column, accuracy in (("category", 1), ("worst", 0)):
        release = gated(classifier, dataset, {"columns": {"text": "Body", "label": column}})
        assert score_of(release).value == accuracy


def test_a_chats_columns_can_be_named_too(project, training):
    records = [{"ask": a["content"], "reply": b["content"]} for a, b in chats(40, seed=1)]
    write(project.folder / "own.csv", records)
    gate = {"dataset": "own.csv", "columns": {"instruction": "ask", "output": "reply"}}
    found = project.run(BEST, evaluate=gate | {"prompts": []}).evaluation.comparisons[0]
    assert found.value == pytest.approx(training.eval_losses[BEST], rel=1e-5)


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(
    ("columns", "words"),
    [
        ({}, r"(?s)Only 0 of.*columns are text, category\..*set evaluate.columns"),
        ({"label": "kategory"}, "names kategory, which.*columns are text, category"),
        ({"label": "kategory", "text": "bdy"}, "names bdy and kategory, which"),
        ({"category": "label"}, "the key category, which no score reads"),
    ],
)
def test_errors_list_the_columns_and_the_key(classifier, tmp_path, suffix, columns, words):
    dataset = write(tmp_path / f"heldout.{suffix}", [{"text": "a", "category": "good"}])
    with pytest.raises(weightship.InputError, match=words):
        gated(classifier, dataset, {"columns": columns})


def test_a_first_line_that_may_be_held_out_text_is_not_shown(classifier, tmp_path):
    (tmp_path / "heldout.csv").write_text("zebra,good\n")
    with pytest.raises(weightship.InputError, match=r"set evaluate\.columns") as refusal:
        gated(classifier, tmp_path / "heldout.csv")
    assert "zebra" not in str(refusal.value)
    assert "`weightship stats` shows" in str(refusal.value)


def test_lists_that_numpy_printed_are_named_as_the_cause(classifier, tmp_path):
    """`Dataset.to_csv` writes these, under column names that are right."""
    (tmp_path / "heldout.csv").write_text("tokens,ner_tags\n['zebra' 'runs'],[1 0]\n")
    with pytest.raises(weightship.InputError, match=r"lists in tokens.*JSON Lines") as refusal:
        gated(classifier, tmp_path / "heldout.csv")
    assert "zebra" not in str(refusal.value)


def test_a_multi_label_classifier_is_refused(classifier, tmp_path):
    tiny.edit_json(classifier / "config.json", problem_type="multi_label_classification")
    dataset = write_lines(tmp_path / "heldout.jsonl", [{"text": "a", "label": "good"}])
    with pytest.raises(weightship.InputError, match=r"(?s)no single class.*evaluate.command"):
        gated(classifier, dataset)


def test_a_recipe_without_columns_keeps_its_digests(project):
    """A file that both speech and pictures may be named by counts once, as it always did."""
    write_lines(project.folder / "clips.jsonl", [{"file_name": "a.wav", "text": "a", "label": 1}])
    (project.folder / "a.wav").write_text("sound")
    data = [LocalFile(project.folder / name).sha256() for name in ("clips.jsonl", "a.wav")]
    eval_set = eval_set_of(load_recipe(project.write(BEST, evaluate={"dataset": "clips.jsonl"})))
    assert eval_set.dataset_digest == digest_of(data)[:16]
    assert eval_set.dataset_key == digest_of([2, data, 4096, None])[:16]
