"""Entity F1, against seqeval on what `pipeline` finds."""

import random
import shutil

import datasets
import numpy as np
import pandas as pd
import pytest
import task_models
import tiny
import tokenizers
import transformers
from gating import WORDS, write_lines
from seqeval.metrics import f1_score as seqeval_f1
from task_models import TAGS

import weightship
from tests.metrics.kit import assert_gate_orders, gated, score_of, spoilt, stream
from weightship.metrics import entity_f1
from weightship.metrics.entity_f1 import ENTITY_F1, entities_in, f1_score
from weightship.release.scores import Scorecard

SENTENCES = [random.Random(seed).choices(WORDS, k=1 + seed % 8) for seed in range(24)]


def tags_by_pipeline(folder):
    """The tag of each word's first token."""
    label, tagged = transformers.pipeline("token-classification", str(folder), device="cpu"), []
    for words in SENTENCES:
        tokens = label(" ".join(words), ignore_labels=[])
        tagged.append([each["entity"] for each in tokens if not each["word"].startswith("##")])
    return tagged


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    """A model, and its own answers as the right tags."""
    folder = task_models.save_token_classifier(tmp_path_factory.mktemp("tagger") / "good")
    return folder, tags_by_pipeline(folder)


@pytest.fixture
def good(taught, tmp_path):
    return shutil.copytree(taught[0], tmp_path / "good")


def table(tags):
    return {"tokens": SENTENCES, "ner_tags": tags}


def test_the_gate_scores_as_seqeval_scores_the_pipeline(good, taught, tmp_path, monkeypatch):
    stream(monkeypatch)
    pd.DataFrame(table(taught[1])).to_csv(tmp_path / "heldout.csv")
    folders = spoilt(good, "bad", 0.3), spoilt(good, "middling", 0.03), good
    found = assert_gate_orders(*folders, tmp_path / "heldout.csv")
    expected = [seqeval_f1(taught[1], tags_by_pipeline(folders[n])) for n in (1, 2, 0)]
    assert found == pytest.approx(expected)


def test_numbers_mean_what_the_table_says_and_else_what_the_model_says(good, taught, tmp_path):
    order = ["O", "B-LOC", "I-LOC", "B-PER", "I-PER"]
    numbered = datasets.Dataset.from_dict(table([[*map(order.index, each)] for each in taught[1]]))
    named = numbered.cast_column("ner_tags", datasets.List(datasets.ClassLabel(names=order)))
    named.to_parquet(tmp_path / "named.parquet")
    named.to_json(tmp_path / "bare.jsonl")
    assert score_of(gated(good, tmp_path / "named.parquet")).value == 1
    mixed_up = gated(good, tmp_path / "bare.jsonl")
    assert score_of(mixed_up).value == 0 and "another order" in mixed_up.evaluation.notes[0]


def test_a_model_without_names_takes_them_from_the_table(good, taught, tmp_path):
    tiny.edit_json(good / "config.json", id2label={n: f"LABEL_{n}" for n in range(5)}, label2id={})
    tags = [[*map(TAGS.index, each)] for each in taught[1]]
    features = datasets.List(datasets.ClassLabel(names=TAGS))
    named = datasets.Dataset.from_dict(table(tags)).cast_column("ner_tags", features)
    named.save_to_disk(tmp_path / "saved")
    named.to_json(tmp_path / "bare.jsonl")
    with pytest.raises(weightship.InputError, match="names the tags"):
        gated(good, tmp_path / "bare.jsonl")
    assert score_of(gated(good, tmp_path / "saved")).value == 1


@pytest.mark.parametrize(("tag", "words"), [("O", "has an entity"), ("B-ORG", "none of the model")])
def test_data_that_cannot_score_the_model_is_refused(good, tmp_path, tag, words):
    dataset = write_lines(tmp_path / "heldout.jsonl", [{"tokens": ["a"], "ner_tags": [tag]}])
    with pytest.raises(weightship.InputError, match=words):
        gated(good, dataset)


def test_words_without_a_tag_are_left_out(good, taught, tmp_path):
    tags = [[-100, *map(TAGS.index, each[1:])] for each in taught[1]]
    pd.DataFrame(table(tags)).to_json(tmp_path / "heldout.json", orient="records")
    assert score_of(gated(good, tmp_path / "heldout.json")).value == 1


def byte_pieces():
    inner = tokenizers.ByteLevelBPETokenizer(add_prefix_space=True, trim_offsets=True)
    inner.train_from_iterator([" ".join(WORDS[:6])] * 2, special_tokens=["<pad>"])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner._tokenizer)


@pytest.mark.parametrize("make", [task_models.word_pieces, byte_pieces])
def test_each_word_of_a_long_text_is_decided_once_by_its_first_token(make):
    draw, tokenizer = random.Random(0), make()
    for _ in range(200):
        words = draw.choices([*WORDS, "U.S.", "Zürich", "面包"], k=draw.randint(1, 30))
        length, decided = draw.randint(4, 40), []
        for given, places in entity_f1._windows(tokenizer, words, length):
            assert len(given["input_ids"]) == len(given["attention_mask"]) <= length
            decided += [(word, given["input_ids"][place]) for word, place in places.items()]
        split = tokenizer(words, is_split_into_words=True, verbose=False)
        firsts = [split["input_ids"][split.word_to_tokens(n).start] for n in range(len(words))]
        assert decided == list(enumerate(firsts))


def test_a_tokenizer_without_offsets_gives_the_same_windows_or_is_refused(tmp_path):
    fast = task_models.word_pieces()
    (tmp_path / "vocab.txt").write_text("\n".join(sorted(fast.vocab, key=fast.vocab.get)))
    slow = transformers.BertJapaneseTokenizer(str(tmp_path / "vocab.txt"))
    found, expected = ([*entity_f1._windows(each, WORDS, 16)] for each in (slow, fast))
    assert [(g["input_ids"], p) for g, p in found] == [(g["input_ids"], p) for g, p in expected]
    with pytest.raises(weightship.InputError, match="which word"):
        next(entity_f1._windows(transformers.CanineTokenizer(), WORDS, 16))


def f1_of(right, found):
    return f1_score([*map(entities_in, right)], [*map(entities_in, found)])


def test_f1_equals_seqevals_on_any_tags():
    draw = random.Random(0)
    for _ in range(300):
        tags = ["O", *(f"{p}-{kind}" for p in draw.choice(["BI", "BIES"]) for kind in ("A", "B-C"))]
        lengths = [draw.randint(1, 8) for _ in range(5)]
        right, found = ([["B-A"], *(draw.choices(tags, k=n) for n in lengths)] for _ in "ab")
        assert f1_of(right, found).value == pytest.approx(seqeval_f1(right, found))


def test_other_schemes_mark_the_same_entities():
    expected = {("ORG", 0, 1), ("PER", 3, 3)}
    assert entities_in(["B-ORG", "L-ORG", "O", "U-PER"]) == expected
    assert entities_in(["ORG", "ORG", "O", "PER"]) == expected


def compared(right, ours, theirs):
    cards = (Scorecard(scores={ENTITY_F1: f1_score(right, each)}) for each in (ours, theirs))
    return entity_f1.METRIC.compare(*cards)[0][0]


def test_a_text_without_entities_counts_for_whoever_invents_one():
    right, invented = [{("A", 0, 0)}, set()], [{("A", 0, 0)}] * 2
    better, worse = compared(right, right, invented), compared(right, invented, right)
    assert (better.value, better.baseline) == (worse.baseline, worse.value) == (1, 2 / 3)
    assert worse.fails(0) and not better.fails(0)


def test_the_interval_of_a_difference_in_f1_covers_the_truth():
    draw = np.random.default_rng(0)

    def sample(count):
        right = [{("A", n, n) for n in range(draw.poisson(1))} for _ in range(count)]
        guesses = (
            [
                {e for e in each if draw.random() < recall}
                | {("B", 0, n) for n in range(draw.poisson(invented))}
                for each in right
            ]
            for recall, invented in ((0.9, 0.1), (0.8, 0.3))
        )
        return compared(right, *guesses)

    truth = 2 * 0.9 / (1 + 0.9 + 0.1) - 2 * 0.8 / (1 + 0.8 + 0.3)
    found = [sample(80) for _ in range(400)]
    covered = sum(abs(each.value - each.baseline - truth) < each.margin for each in found)
    assert 0.92 < covered / 400 < 0.98
