"""`stats` counts whatever text the gate reads. The tokenizer has one token for each byte."""

import json

import pandas as pd
import pytest
import tiny

import weightship
from tests.inspection.looking import as_json, invoke, write_lines
from weightship.datasets.conversations import to_conversation
from weightship.errors import InputError
from weightship.model_tasks.reading import all_formats

ASKING = {"role": "user", "content": "ab"}
# Each record, its tokens, and its length as a sequence.
LAYOUTS = {
    "plain": ({"text": "a b c"}, 5, 5),
    "labelled": ({"sentence": "abc", "label": "spam"}, 3, 3),
    "labelled false": ({"text": "abc", "label": False}, 3, 3),
    "pair": ({"premise": "abc", "hypothesis": "de", "label": 1}, 5, 5),
    "pair with text": ({"text": "abc", "text_pair": "de", "label": "yes"}, 5, 5),
    "triplet": ({"anchor": "ab", "positive": "cde", "negative": "fghi"}, 9, 6),
    "negatives": ({"query": "ab", "pos": ["cde"], "neg": ["f", "gh"]}, 8, 5),
    "document": ({"query": "ab", "document": "cde"}, 5, 5),
    "answer": ({"query": "ab", "answer": "cde"}, 5, 5),
    "question": ({"question": "ab", "answer": "cde", "negative_1": "f"}, 6, 5),
    "tagged": ({"tokens": ["ab", "c"], "ner_tags": ["B-PER", "O"]}, 4, 4),
    "transcript": ({"audio": "absent.wav", "transcription": "a b"}, 3, 3),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save_base(tmp_path_factory.mktemp("model"))


@pytest.fixture
def stats(tmp_path, model):
    def run(*records, options=(), suffix="jsonl"):
        path = tmp_path / f"data.{suffix}"
        if suffix == "jsonl":
            write_lines(path, records)
        else:
            getattr(pd.DataFrame(records), f"to_{suffix}")(path, index=False)
        return as_json("stats", path, "--tokenizer", model, *options)

    return run


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_is_counted_without_a_template(layout, stats):
    record, tokens, length = LAYOUTS[layout]
    for suffix in ("jsonl", "csv", "parquet"):
        found = stats(record, suffix=suffix)
        assert (found["tokens"], found["lengths"]["sequence"]["max"]) == (tokens, length), suffix
        assert not (found["templated_histogram"] or found["uncounted_fields"] or found["oddities"])


def test_the_layouts_cover_every_format_of_the_gate_but_pictures():
    records = [record for record, *_ in LAYOUTS.values()]
    missed = [each for each in all_formats() if not (each.texts and any(map(each.read, records)))]
    assert [each.description for each in missed] == ["an `image` and a `label`"]


def test_pictures_are_refused_as_having_no_text(stats):
    with pytest.raises(InputError, match=r"(?s)no text in a known layout.*a `query`"):
        stats({"image": "cat.png", "label": "cat"})


def test_queries_and_documents_are_also_measured_apart(stats, model):
    found = stats(LAYOUTS["negatives"][0], LAYOUTS["triplet"][0], {"query": "ab"})
    spreads = {kind: (each["count"], each["max"]) for kind, each in found["lengths"].items()}
    assert spreads == {"sequence": (2, 6), "query": (2, 2), "document": (5, 4)}
    assert [bad["records"] for bad in found["bad_records"]] == [[3]]
    table = invoke("stats", found["dataset"], "--tokenizer", model).stdout
    assert "queries: 2" in table and "average turns" not in table


def test_a_chat_stays_a_chat_and_other_text_is_named(stats):
    chat = {"messages": [ASKING], "text": "user: ab", "label": 1}
    found = stats(chat, {"text": "a", "review": "bb", "label": 0, "source": "web"})
    assert (found["tokens"], found["lengths"]["templated"]["count"]) == (3, 1)
    assert found["uncounted_fields"] == {"text": 1, "review": 1, "source": 1}
    found = stats({"question": "ab", "passage": "cdef", "answer": "g"})
    assert (found["avg_turns"], found["uncounted_fields"]) == (1, {"passage": 1})


def test_columns_of_other_names(stats, model):
    options = ["--column", "text=Body", "--column", "label=category"]
    found = stats({"Body": "abc", "category": "spam"}, options=options, suffix="csv")
    assert (found["tokens"], found["uncounted_fields"]) == (3, {})
    assert [*weightship.stats(found["dataset"], model, columns={"text": "body"}).tokens] == [3]
    found = stats({"turns": [ASKING]}, options=["--column", "messages=turns"], suffix="parquet")
    assert found["lengths"]["prompt"]["max"] == 2
    with pytest.raises(InputError, match="has the key body"):
        stats({"body": "abc"}, options=["--column", "body=text"])
    assert "USUAL=YOURS" in invoke("stats", "a", "--tokenizer", model, "--column", "body").output


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_a_misspelt_column_is_refused_even_if_the_records_are_usable(stats, suffix):
    record = {"query": "ab", "positive": "c", "hard": "de"}
    with pytest.raises(InputError, match=r"no column hrad\. It has .*'hard'"):
        stats(record, options=["--column", "negative=hrad"], suffix=suffix)


def test_a_named_column_need_not_be_in_the_first_record(stats):
    assert stats({"text": "a"}, {"body": "bc"}, options=["--column", "text=body"])["tokens"] == 3


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_unknown_columns_get_advice_on_naming_them(stats, suffix):
    with pytest.raises(InputError, match=r"(?s)body.*--column"):
        stats({"body": "abc"}, suffix=suffix)


def test_a_recipes_dataset_is_read_in_the_same_way(stats, model, tmp_path):
    found = stats(*(record for record, *_ in LAYOUTS.values()))
    release = tiny.release(model, tmp_path / "release", dataset=found["dataset"])
    assert release.manifest.dataset == found | {"dataset": "data.jsonl"}
    named = write_lines(tmp_path / "named.jsonl", [{"body": "abc"}, {"text": "de"}])
    gate = {"dataset": named, "columns": {"text": "body"}, "prompts": []}
    release = tiny.release(model, tmp_path / "gated", dataset=named, evaluate=gate)
    assert release.manifest.dataset["tokens"] == 5


CALLS = [{"name": "f", "arguments": {"x": 1}}, {"name": "g", "arguments": {}}]
SCHEMA = {"type": "object", "properties": {}}


def said(role, content):
    return {"role": role, "content": content}


@pytest.mark.parametrize(
    ("turns", "tools"),
    [
        (
            [{"from": "function_call", "value": json.dumps(CALLS)}],
            {"tools": json.dumps([{"name": "f", "parameters": SCHEMA}])},
        ),
        (
            [said("tool_call", json.dumps(each)) for each in CALLS],
            {"functions": [{"name": "f", "parameters": SCHEMA}]},
        ),
        (
            [said("assistant", [{"type": "tool_call", "value": json.dumps(c)} for c in CALLS])],
            {"tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]},
        ),
        (
            [
                said(
                    "assistant",
                    [
                        {"type": "tool_use", "name": c["name"], "input": c["arguments"]}
                        for c in CALLS
                    ],
                )
            ],
            {"tools": [{"name": "f", "input_schema": SCHEMA}]},
        ),
    ],
    ids=["ShareGPT", "ms-swift", "LLaMA-Factory's parts", "Anthropic"],
)
def test_every_way_to_write_calls_gives_openais_form(turns, tools):
    results = [said("observation", "1"), said("observation", "2")]
    found = to_conversation(1, {"messages": [ASKING, *turns, *results], **tools})
    ids = ["call00001", "call00002"]
    calls = [{"id": i, "type": "function", "function": c} for i, c in zip(ids, CALLS, strict=True)]
    assert found.messages[1] == said("assistant", "") | {"tool_calls": calls}
    assert [message["tool_call_id"] for message in found.messages[2:]] == ids
    assert found.tools == [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
    assert not found.uncounted


def test_a_call_that_the_template_drops_is_an_oddity(stats):
    found = stats({"messages": [ASKING, said("function_call", '{"name": "look_up"}')]})
    assert [each["example"] for each in found["oddities"]] == ["assistant"]
