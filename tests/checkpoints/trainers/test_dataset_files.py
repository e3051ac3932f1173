"""CSV, TSV and the folders of `datasets` give what the same records give as JSON."""

import base64
import csv
import gzip
import io
import json
import random

import pytest
import tiny
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from weightship.datasets import counting
from weightship.datasets.opening import HELD_OUT_SPLITS, open_dataset
from weightship.datasets.quoting import allow_quoting
from weightship.datasets.statistics import measure
from weightship.errors import InputError
from weightship.model_tasks.reading import read_dataset

RECORDS = [
    {"prompt": "Un café, s'il vous plaît; merci", "response": 'She said "no".\nTwice.'},
    {"prompt": "Tabs\tand | bars", "response": "007"},
    {"prompt": "NA", "response": "x" * 140_000},
]


def measured(path):
    file = open_dataset(str(path))
    return measure(file, read_dataset(file, {}), tiny.tokenizer())


def figures(path):
    found = measured(path)
    return {key: found[key] for key in ("sequences", "tokens", "lengths", "bad_records")}


def table(separator=",", header=("prompt", "response"), **options):
    text = io.StringIO(newline="")
    rows = [header, *(record.values() for record in RECORDS)]
    csv.writer(text, delimiter=separator, **options).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    {
        "plain.csv": table(lineterminator="\n").encode(),
        "excel.CSV": table(";").encode("utf-8-sig"),
        "windows.csv": table(";").encode("cp1252"),
        "unicode text.tsv": table("\t").encode("utf-16"),
        "old mac.csv": table(lineterminator="\r", quoting=csv.QUOTE_ALL).encode(),
        "titled.csv": f"sep=;\r\nMy data;\r\n\r\n{table(';', (' Prompt', 'RESPONSE '))}".encode(),
        "empty rows.csv": (table().replace("007\r\n", "007,\r\n\r\n,\r\n") + ",\r\n").encode(),
        "zipped.csv.gz": gzip.compress(table("|").encode()),
    }.items(),
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_table_as_people_save_it(name, content, tmp_path):
    (tmp_path / "same.json").write_text(json.dumps(RECORDS))
    (tmp_path / name).write_bytes(content)
    assert figures(tmp_path / name) == figures(tmp_path / "same.json")


def test_a_broken_row_is_named_and_hides_no_other(tmp_path):
    path = tmp_path / "chats.csv"
    path.write_text('prompt,response\na,b\nWell, then,c\n"Said" who,d\ne,f\n')
    (bad,) = (found := figures(path))["bad_records"]
    assert (found["sequences"], bad["kind"], bad["records"]) == (2, "not valid CSV", [3, 4])
    path.write_text("id,stars\n1,2\n")
    with (
        allow_quoting(True),
        pytest.raises(InputError, match=r"none of the col.*It has: 'id,stars'"),
    ):
        figures(path)


def test_turns_in_a_cell_are_read_as_json(tmp_path):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]
    with (tmp_path / "chats.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["", "messages"], [0, json.dumps(turns)]])
    assert figures(tmp_path / "chats.csv")["tokens"] == 4


def test_a_saved_dataset_is_read_through_all_its_shards(saves):
    assert figures("dataset") == figures("dataset/train") == figures("dataset.json")
    assert open_dataset("dataset", HELD_OUT_SPLITS).label.endswith("dataset/test")
    (shard,) = saves.glob("dataset/train/data-00001*")
    shard.write_bytes(shard.read_bytes()[:-60])
    with pytest.raises(InputError, match="truncated or damaged"):
        figures("dataset")
    shard.unlink()
    with pytest.raises(InputError, match=shard.name):
        figures("dataset")


def test_the_histogram_fits_short_records_beside_a_huge_one(tmp_path):
    sizes = [*range(20, 220), 100_000]
    records = [{"prompt": "a", "completion": "b" * (size - 1)} for size in sizes]
    (tmp_path / "short.json").write_text(json.dumps(records))
    bins = measured(tmp_path / "short.json")["histogram"]
    assert [(each["from"], each["count"]) for each in bins] == [
        *((start, 20) for start in range(20, 220, 20)),
        (220, 1),
    ]


@pytest.mark.parametrize("splitting", [pre_tokenizers.ByteLevel(False), pre_tokenizers.Metaspace()])
def test_a_long_text_is_counted_in_stretches_to_the_same_total(splitting, monkeypatch):
    draw = random.Random(0)
    words = ["the", "then", "other", "a.", "1999", "\n\n", "  ", "<x>", "naïve", "東京都"]
    prose = " ".join(draw.choices(words, k=6000))
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = splitting
    trainer = trainers.BpeTrainer(vocab_size=200, special_tokens=["<x>"], show_progress=False)
    image = base64.b64encode(draw.randbytes(15_000)).decode()
    backend.train_from_iterator([prose, image], trainer)
    texts = [prose, "short", image]
    expected = [backend.encode(text).ids for text in texts]

    monkeypatch.setattr(counting, "STRETCH_CHARACTERS", 2500)
    counter = counting.TokenCounter(PreTrainedTokenizerFast(tokenizer_object=backend))
    assert counter.count(texts) == counter.count_with_uses(texts) == [*map(len, expected)]
    assert counter.uses[0] == expected[0].count(0) > 0
