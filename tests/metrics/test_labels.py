"""Which class a held-out label means, and the labels that are refused."""

import random

import pytest
import tiny
import torch
import transformers
from gating import BEST, write_lines

import weightship
from weightship.metrics.labels import read_labels

TEXTS = "abc"


@pytest.fixture
def classifier(project):
    """Releases a model that gives the text "a" its first choice, "b" its second, and so on."""

    def release(name, names, choices, **options):
        config = tiny.llama(id2label=dict(enumerate(names))).config
        model, tokenizer = transformers.LlamaForSequenceClassification(config), tiny.tokenizer()
        with torch.no_grad():
            model.score.weight.fill_(1e-3)
            for place, (text, choice) in enumerate(zip(TEXTS, choices, strict=False)):
                model.model.embed_tokens.weight[tokenizer.encode(text)[0], place] = 1000
                model.score.weight[choice, place] = 1
        folder = tiny.save_base(project.folder / name, model)
        gate = {"dataset": options.pop("dataset", "heldout.jsonl"), "prompts": []}
        return weightship.run(project.write(BEST, checkpoint=str(folder), evaluate=gate), **options)

    return release


def held_out(project, labels, counts=(4, 4, 4)):
    rows = zip(TEXTS, labels, counts, strict=False)
    records = [{"text": text, "label": label} for text, label, n in rows for _ in range(n)]
    write_lines(project.folder / "heldout.jsonl", records)


@pytest.mark.parametrize(
    ("labels", "names", "constant"),
    [
        ([1, 2, 3], ["1", "2", "3"], 1),
        (["1", "2", "3"], ["1", "2", "3"], 1),
        ([1.0, "2.0", " 3"], ["1", "2", "3"], 1),
        ([0, 1, 2], ["1", "2", "3"], 0),
        (["0.0E+00", "1.0", " 2"], ["ham", "spam", "junk"], 0),
        (["ham", "Spam", " JUNK "], ["ham", "spam", "junk"], 0),
        (["ham", 1, "junk"], ["ham", "spam", "junk"], 0),
        ([-1, 0, 1], ["-1", "0", "1"], 1),
        ([True, "FALSE"], ["True", "False"], 1),
        ([False, "TRUE"], ["ham", "spam"], 0),
        (["a", "A"], ["a", "A"], 0),
    ],
    ids=str,
)
def test_a_constant_classifier_does_not_replace_a_perfect_one(
    project, classifier, labels, names, constant
):
    held_out(project, labels)
    classifier("perfect", names, range(len(names)))
    release = classifier("constant", names, [constant] * 3)
    (found,) = release.evaluation.comparisons
    assert (release.state, found.baseline, found.records) == ("held", 1, 4 * len(names))
    assert found.value == pytest.approx(1 / len(names))


@pytest.mark.parametrize(
    ("labels", "names", "words"),
    [
        ([1, 2], ["1", "2", "3"], "numbers or their names"),
        ([0, 1], ["1", "0"], "numbers or their names"),
        ([1, 2, 3], ["ham", "spam", "junk"], "record 9 is none"),
        ([-1, 1], ["ham", "spam"], "record 1 is none"),
        (["ham", "zebra-4711"], ["ham", "spam"], "record 5 is none"),
        (["ham", "spam", "zebra-4711"], ["ham", "spam"], "record 9 is none"),
        ([0, 1, 0.5], ["ham", "spam"], "record 9 is none"),
        (["aa", "Aa"], ["aa", "AA"], "record 5 is none"),
    ],
    ids=str,
)
def test_unknown_and_ambiguous_labels_are_refused(project, classifier, labels, names, words):
    held_out(project, labels)
    with pytest.raises(weightship.InputError, match=words) as refusal:
        classifier("model", names, range(len(names)), dry_run=True)
    assert "zebra" not in str(refusal.value)


def test_a_published_release_is_refused_such_labels_too(project, classifier):
    held_out(project, ["ham", "spam"])
    classifier("model", ["ham", "spam"], [0, 1], promote=False)
    held_out(project, ["ham", "spam", "junk"])
    with pytest.raises(weightship.InputError, match="record 9 is none"):
        weightship.run(project.recipe)


def test_a_release_may_add_a_class(project, classifier):
    held_out(project, ["ham", "spam"])
    classifier("two", ["ham", "spam"], [0, 1, 1])
    held_out(project, ["ham", "spam", "junk"])
    (found,) = classifier("three", ["ham", "spam", "junk"], [0, 1, 2]).evaluation.comparisons
    assert (found.value, found.baseline) == pytest.approx((1, 2 / 3))


def test_the_live_model_does_not_lose_by_another_name_for_a_class(project, classifier):
    held_out(project, ["ham", "junk"])
    classifier("perfect", ["ham", "junk"], [0, 1])
    held_out(project, ["ham", "spam"], counts=(1, 9))
    with pytest.raises(weightship.InputError, match=r"(?s)live release.*nothing is promoted"):
        classifier("constant", ["ham", "spam"], [1, 1])


def test_nor_by_its_capitals(project, classifier):
    held_out(project, ["ham", "spam"], counts=(1, 9))
    classifier("perfect", ["ham", "Spam"], [0, 1])
    assert classifier("constant", ["ham", "spam"], [1, 1]).state == "held"


def test_numbers_are_refused_where_the_models_number_their_classes_otherwise(project, classifier):
    held_out(project, [0, 1])
    classifier("perfect", ["ham", "spam"], [0, 1])
    with pytest.raises(weightship.InputError, match="different numbers"):
        classifier("always wrong", ["spam", "ham"], [0, 1])


def test_withheld_labels_are_left_out_unless_they_are_most(project, classifier):
    held_out(project, [0, 1, "-1"])
    (found,) = classifier("model", ["ham", "spam"], [0, 1, 1]).evaluation.comparisons
    assert (found.value, found.records) == (1, 8)
    held_out(project, [0, 1, -1], counts=(1, 1, 9))
    with pytest.raises(weightship.InputError, match="Only 2 of the 11"):
        classifier("other", ["ham", "spam"], [0, 0, 0])


def test_a_reading_is_the_intended_one_or_is_refused():
    draw, read = random.Random(0), 0
    for _ in range(2000):
        pool = draw.choice([["-1", "0", "1", "2", "3", "4"], ["ham", "spam", "junk", "1", "2"]])
        names = dict(enumerate(draw.sample(pool, draw.randint(2, 4))))
        meant = draw.sample(sorted(names), draw.randint(1, len(names)))
        by_name = draw.random() < 0.5
        labels = {}
        for number in meant:
            text = names[number] if by_name else str(number)
            spellings = [text, f" {text}", text.upper() if text.isalpha() else f"{text}.0"]
            labels[draw.choice(spellings)] = number
        try:
            reading = read_labels(dict.fromkeys(labels, 1), names, "", may_lack_classes=False)
        except weightship.InputError as refusal:
            assert "numbers or their names" in str(refusal)
        else:
            read += 1
            assert reading.classes == {label: {number} for label, number in labels.items()}
    assert read > 1000
