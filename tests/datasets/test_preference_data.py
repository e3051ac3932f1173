"""All of a record's text is counted, or named. The judge is transformers' own tokenizer."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny

from tests.inspection.looking import as_json, invoke, write_lines
from weightship.errors import InputError

ASK, GOOD, BAD = "What colour is the sky?", " Blue.", " Green, with orange stripes."
TOKENIZER = tiny.tokenizer()


def turn(role, content):
    return {"role": role, "content": content}


def size(*texts):
    return sum(len(TOKENIZER.encode(text, add_special_tokens=False)) for text in texts)


def templated(*messages):
    return len(TOKENIZER.apply_chat_template(list(messages))["input_ids"])


USER, CHOSEN, REJECTED = turn("user", ASK), turn("assistant", GOOD), turn("assistant", BAD)
TEXTS = {"chosen": GOOD, "rejected": BAD}
WHOLE = {"chosen": [USER, CHOSEN], "rejected": [USER, REJECTED]}
PAIRS = {
    "plain": {"prompt": ASK, **TEXTS},
    "plain, implicit prompt": {"chosen": ASK + GOOD, "rejected": ASK + BAD},
    "conversational": {"prompt": [USER], "chosen": [CHOSEN], "rejected": [REJECTED]},
    "conversational, implicit prompt": WHOLE,
    "prompt repeated": {"prompt": [USER], **WHOLE},
    "prompt as text": {"prompt": ASK, "chosen": [CHOSEN], "rejected": [REJECTED]},
    "UltraFeedback": {"prompt": ASK, "messages": [USER, CHOSEN], **WHOLE},
    "a third answer": {"messages": [USER, turn("assistant", "Grey.")], **WHOLE},
    "turns as JSON text": {key: json.dumps(turns) for key, turns in WHOLE.items()},
    "ShareGPT": {
        "conversations": [{"from": "human", "value": ASK}],
        "chosen": {"from": "gpt", "value": GOOD},
        "rejected": {"from": "gpt", "value": BAD},
    },
    "messages and texts": {"messages": [USER], **TEXTS},
    "Alpaca": {"instruction": ASK, "input": "", **TEXTS},
    "Alpaca, two outputs": {"instruction": ASK, "output": [GOOD, BAD]},
    "Orca": {"system": "", "question": ASK, **TEXTS},
    "Argilla": {"instruction": ASK, "chosen_response": GOOD, "rejected_response": BAD},
    "LLaMA-Factory": {
        f"{key}_messages": [
            turn(each["role"], [{"type": "text", "value": each["content"]}]) | {"loss_weight": 1.0}
            for each in turns
        ]
        for key, turns in WHOLE.items()
    },
    "ms-swift": {"messages": [USER, CHOSEN], "rejected_response": BAD},
    "OpenAI": {
        "input": {"messages": [USER]},
        "preferred_output": [CHOSEN],
        "non_preferred_output": [REJECTED],
    },
}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    TOKENIZER.save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    return folder


@pytest.fixture
def stats(tmp_path, tokenizer):
    def run(*records, options=(), as_parquet=False):
        path = write_lines(tmp_path / "data", records)
        if as_parquet:
            pq.write_table(pa.Table.from_pylist(list(records)), path)
        return as_json("stats", path, "--tokenizer", tokenizer, *options)

    return run


@pytest.mark.parametrize("as_parquet", [False, True])
@pytest.mark.parametrize("layout", PAIRS)
def test_every_layout_of_a_pair_gives_the_same_figures(layout, as_parquet, stats):
    found = stats(PAIRS[layout], as_parquet=as_parquet)
    assert found["tokens"] == size(ASK, GOOD, BAD)
    longest = {kind: spread["max"] for kind, spread in found["lengths"].items()}
    assert longest.pop("templated", None) == (
        None if layout.startswith("plain") else templated(USER, REJECTED)
    )
    assert longest == {
        "sequence": size(ASK, BAD),
        "prompt": size(ASK),
        "response": size(BAD),
        "chosen": size(GOOD),
        "rejected": size(BAD),
    }
    assert (found["pairs"], found["avg_turns"], found["oddities"]) == (1, 1, [])


def test_a_pair_may_part_before_its_last_turn(stats, tmp_path):
    start = [turn("system", "Be brief."), USER]
    chosen, rejected = [CHOSEN, turn("user", "Why is it that colour?"), CHOSEN], [REJECTED]
    record = {"chosen": start + chosen, "rejected": start + rejected}
    stats(record, options=["--out", tmp_path / "rows.parquet"])
    (row,) = pq.read_table(tmp_path / "rows.parquet").to_pylist()
    assert row["tokens"] == size(*(message["content"] for message in start + chosen + rejected))
    assert (row["turns"], row["rejected_tokens"]) == (2, size(BAD))
    assert row["templated_tokens"] == templated(*start, *chosen)


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": ASK, "completion": GOOD, "label": True},
        {"prompt": [USER], "completion": [CHOSEN], "label": False},
        {"instruction": ASK, "output": GOOD, "kto_tag": True},
        {"messages": [USER, CHOSEN], "chosen": True, "rejected": None},
        {"messages": [USER, CHOSEN], "chosen": "", "rejected": []},
    ],
)
def test_unpaired_preferences(record, stats):
    found = stats(record)
    assert (found["tokens"], found["pairs"], found["uncounted_fields"]) == (size(ASK, GOOD), 0, {})


@pytest.mark.parametrize(
    "content",
    [
        [{"type": "text", "value": ASK}],
        [{"type": "text", "content": ASK}],
        [{"type": "image_url", "value": "sky.png"}, {"type": "text", "text": None, "value": ASK}],
        [{"type": "reasoning", "value": ASK[:4]}, {"type": "thinking", "thinking": ASK[4:]}],
        [{"type": "tool_result", "content": [{"type": "text", "text": ASK}]}],
        [ASK],
        {"type": "text", "text": ASK},
    ],
)
def test_parts_are_counted(content, stats):
    found = stats({"messages": [turn("user", content), CHOSEN]})
    assert found["tokens"] == size(ASK, GOOD)
    assert found["lengths"]["templated"]["max"] == templated(USER, CHOSEN)


@pytest.mark.parametrize("as_parquet", [False, True])
def test_text_that_is_not_counted_is_named(as_parquet, stats, tokenizer):
    record = {"messages": [USER, CHOSEN | {"draft": BAD}], "critiques": [BAD], "score": 3}
    found = stats(record, record, as_parquet=as_parquet)
    assert found["uncounted_fields"] == {"critiques": 2, "draft (of a turn)": 2}
    assert "critiques" in invoke("stats", found["dataset"], "--tokenizer", tokenizer).stdout


def test_half_a_pair_is_a_bad_record(stats):
    halves = [{"messages": [USER], key: GOOD} for key in TEXTS]
    assert [bad["records"] for bad in stats(*halves, WHOLE)["bad_records"]] == [[1], [2]]


def test_a_total_of_zero_is_an_error_that_says_what_was_seen(stats, tmp_path):
    record = {"messages": [turn("user", [{"type": "prose", "words": ASK}])], "body": ASK}
    with pytest.raises(InputError, match=r"(?s)has no tokens.*'prose'.*body"):
        stats(record, options=["--out", tmp_path / "rows.parquet"])
    assert not (tmp_path / "rows.parquet").exists()


@pytest.mark.parametrize("layout", ["plain", "ShareGPT", "Alpaca", "UltraFeedback"])
def test_a_broken_pair_refuses_an_array_but_costs_only_one_line(layout, tmp_path, tokenizer):
    whole = json.dumps(PAIRS[layout])
    records = [whole, whole.replace("{", "{?", 1), whole]
    (tmp_path / "data").write_text(f"[{', '.join(records)}]")
    with pytest.raises(InputError, match=f"not valid JSON at line 1, column {len(whole) + 5}:"):
        invoke("stats", tmp_path / "data", "--tokenizer", tokenizer)
    (tmp_path / "data").write_text("\n".join(records))
    found = as_json("stats", tmp_path / "data", "--tokenizer", tokenizer)
    assert (found["pairs"], [bad["records"] for bad in found["bad_records"]]) == (2, [[2]])
