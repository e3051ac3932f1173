import json
import random

import numpy as np
import pyarrow.parquet as pq
import pytest

from tests.inspection.looking import (
    SAMPLES,
    as_json,
    chat,
    invoke,
    needs_samples,
    program,
    save_word_tokenizer,
    write_lines,
)
from weightship.datasets import lengths
from weightship.datasets.tokenizer import open_tokenizer
from weightship.errors import Error, InputError
from weightship.inspection import jobs

AVERAGES = ("avg_turns", "avg_prompt_tokens", "avg_response_tokens")
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return save_word_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture
def stats(tmp_path, tokenizer):
    def run(records, *options):
        dataset = write_lines(tmp_path / "my dätä.jsonl", records)
        return as_json("stats", dataset, "--tokenizer", tokenizer, *options)

    return run


def test_turns_are_counted_by_role(stats):
    tools = [("human", 2), ("function_call", 10), ("observation", 4), ("gpt", 20)]
    found = stats([chat(("system", 100), ("human", 6), ("gpt", 30)), chat(*tools)])
    assert (found["sequences"], found["tokens"]) == (2, 172)
    assert [found[key] for key in AVERAGES] == [1.5, 4, 20]


def test_figures_equal_numpys_across_batches(stats, monkeypatch):
    monkeypatch.setattr(lengths, "BATCH_RECORDS", 7)
    rng = random.Random(0)
    sizes = np.array([2, 1023, 1024, 32767, 32768, 32769, *rng.choices(range(2, 3000), k=34)])
    records = [chat(("human", 1), ("gpt", int(size) - 1)) for size in sizes]
    found = stats(records, "--max-length", 1024, "--no-chat-template")
    edges = [one["from"] for one in found["histogram"]]
    counts = [*np.histogram(sizes, edges)[0], (sizes > edges[-1]).sum()]
    assert [one["count"] for one in found["histogram"]] == counts
    for share in (50, 90, 95, 99):
        expected = np.percentile(sizes, share, method="inverted_cdf")
        assert found["lengths"]["sequence"][f"p{share}"] == expected
    assert list(found["cut_off"]) == ["sequence"]
    assert found["cut_off"]["sequence"]["share_of_sequences"] == (sizes > 1024).mean()
    assert found["cut_off"]["sequence"]["tokens"] == (sizes - 1024).clip(0).sum()


def test_templated_lengths_hold_one_bos_and_no_truncation(stats):
    found = stats([chat(("human", 5), ("gpt", 6))], "--max-length", 12)
    assert found["lengths"]["templated"]["max"] == 1 + (1 + 5 + 1) + (1 + 6 + 1)
    assert [cut["tokens"] for cut in found["cut_off"].values()] == [0, 4]


def test_bad_and_odd_records_are_numbered_and_do_not_stop_the_run(stats, tmp_path, tokenizer):
    good = chat(("human", 1), ("gpt", 2))
    records = [
        *(good, chat(("human", None)), chat(("human", "\udc00")), chat(("human", None))),
        chat(("human", 1), ("narrator", 3), ("gpt", 1)),
        chat(("human", 1), ("gpt", 1), ("observation", "lost"), ("gpt", 1)),
    ]
    found = stats(records, "--out", tmp_path / "rows.parquet", "--plot", tmp_path / "plot.svg")
    assert (found["sequences"], found["tokens"]) == (3, 12)
    assert [(bad["count"], bad["records"]) for bad in found["bad_records"]] == [
        (2, [2, 4]),
        (1, [3]),
    ]
    assert [(odd["kind"], odd["records"], odd["example"]) for odd in found["oddities"]] == [
        ("unknown role", [5], "'narrator'"),
        ("refused by the chat template", [5], "no narrators"),
        ("text left out or changed by the chat template", [6], "tool"),
    ]
    rows = pq.read_table(tmp_path / "rows.parquet").to_pydict()
    assert rows["record"] == [1, 2, 3, 4, 5, 6]
    assert rows["tokens"] == [3, None, None, None, 5, 4]
    assert rows["templated_tokens"] == [8, None, None, None, None, 10]
    assert f"<!-- {found['histogram'][0]['from']} - " in (tmp_path / "plot.svg").read_text()
    table = invoke("stats", "--in", found["dataset"], "--tokenizer", tokenizer).stdout
    assert "2, 4" in table
    assert "#" * 40 in table


def test_the_program_takes_the_scripts_flags_and_loads_no_torch(tmp_path, tokenizer):
    dataset = write_lines(tmp_path / "a.jsonl", [chat(("human", 1), ("gpt", 2))])
    arguments = ("--in-file", dataset, "--model-name-or-path", tokenizer, "--json")
    outputs = ("--plot", tmp_path / "a.png", "--out", tmp_path / "a.parquet")
    result = program("stats", *arguments, *outputs, python_options=["-X", "importtime"])
    assert json.loads(result.stdout)["tokens"] == 3
    assert " transformers.utils\n" in result.stderr
    assert " torch._C\n" not in result.stderr
    assert [line for line in result.stderr.splitlines() if "import time" not in line] == []


def test_bad_input_is_refused_and_an_earlier_output_kept(tmp_path, tokenizer):
    dataset = write_lines(tmp_path / "a.jsonl", [chat(("human", 1), ("gpt", 2))])
    (out := tmp_path / "rows.parquet").write_text("earlier")
    broken = save_word_tokenizer(tmp_path / "broken")
    (broken / "tokenizer.json").write_text("{}")
    hollow = save_word_tokenizer(broken / "hollow")
    (hollow / "tokenizer.json").unlink()
    (hollow / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    (table := broken / "chats.csv").write_text("prompt,response\nHi,Ho\n")
    for data, model, target, why in [
        (dataset, hollow, out, "holds no tokenizer"),
        ("absent.gz", tokenizer, out, "absent.gz does not exist"),
        (tmp_path, tokenizer, out, "is a folder"),
        (dataset, tmp_path, out, "holds no tokenizer"),
        (dataset, broken, out, "cannot load the tokenizer of .*broken"),
        (dataset, tokenizer, dataset, "end its name in .parquet"),
        (table, tokenizer, table, "one of the inputs"),
    ]:
        with pytest.raises(InputError, match=why):
            invoke("stats", data, "--tokenizer", model, "--out", target)
    assert out.read_text() == "earlier"
    assert {path.name for path in tmp_path.iterdir()} == {"a.jsonl", "rows.parquet", "broken"}


def test_a_tokenizers_own_code_never_runs(tmp_path):
    config = {"auto_map": {"AutoTokenizer": ["own.Own", None]}, "tokenizer_class": "Own"}
    (save_word_tokenizer(tmp_path) / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(InputError, match="custom code"):
        open_tokenizer(str(tmp_path))
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
@needs_samples
@pytest.mark.parametrize(
    "name", ["dummy_conversation.json", "glaive_toolcall_en_demo.json", "kto_en_demo.json"]
)
def test_real_datasets_equal_a_count_by_position_through_transformers(name):
    try:
        tokenizer = open_tokenizer(SMOL)
    except Error as error:
        pytest.skip(f"{SMOL} cannot be fetched: {error}")
    path = SAMPLES / "datasets" / name
    records = [r.get("conversations") or r["messages"] for r in json.loads(path.read_text())]
    sizes = [[len(tokenizer.tokenize(t.get("value") or t["content"])) for t in r] for r in records]
    found = jobs.stats(str(path), SMOL).data
    assert (found["sequences"], found["tokens"]) == (len(sizes), sum(map(sum, sizes)))
    sides = [[size for turns in sizes for size in turns[first::2]] for first in (0, 1)]
    expected = [len(sides[0]) / len(sizes), *map(np.mean, sides)]
    assert [found[key] for key in AVERAGES] == pytest.approx(expected)
    if name.startswith("glaive"):
        assert [round(found[key], 2) for key in AVERAGES] == [3.19, 33.91, 96.96]
    if name.startswith("kto"):
        templated = sum(len(tokenizer.apply_chat_template(r)["input_ids"]) for r in records)
        assert found["lengths"]["templated"]["tokens"] == templated
