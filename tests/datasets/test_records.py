import gzip
import json
import random
import traceback

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.inspection.looking import chat
from weightship.datasets import records
from weightship.datasets.conversations import BadRecord
from weightship.datasets.quoting import allow_quoting
from weightship.errors import InputError
from weightship.model_tasks.reading import read_dataset
from weightship.storage.files import MemoryFile

RECORDS = [chat(("human", f'é{n} "}}, {{\u2028😀'), ("gpt", "\\ ]\n" * n + "b")) for n in range(5)]
LINES = "\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS)
ARRAY = json.dumps(RECORDS, indent=2)
TEXTS = [[turn["value"] for turn in record["conversations"]] for record in RECORDS]


def read(content):
    content = content.encode() if isinstance(content, str) else bytes(content)
    return list(read_dataset(MemoryFile("data", content), {}))


def one(record):
    return read(json.dumps([record, RECORDS[0]]))[0]


def parquet(rows):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(rows), sink, row_group_size=2)
    return sink.getvalue().to_pybytes()


FORMS = {
    "array": ARRAY,
    "array on one line": json.dumps(RECORDS) + "\n",
    "lines": LINES,
    "BOM, CRLF and blank lines": "\ufeff\r\n" + LINES.replace("\n", "\r\n\r\n"),
    "joined files": LINES.replace("\n", "\n\ufeff"),
    "UTF-16 array": ARRAY.encode("utf-16"),
    "UTF-16 lines": LINES.encode("utf-16-be"),
    "gzipped lines": gzip.compress(LINES.encode()),
    "gzipped array": gzip.compress(ARRAY.encode("utf-8-sig")),
    "indented objects": "\n".join(json.dumps(record, indent=1) for record in RECORDS),
    "lines of bare turns": "\n".join(json.dumps(record["conversations"]) for record in RECORDS),
    "mixed ids": json.dumps(
        [r | {"id": i} for r, i in zip(RECORDS, [1, "a", None, 2**70, float("nan")], strict=True)]
    ),
    "parquet": parquet([record | {"audio": b"\xff"} for record in RECORDS]),
    "parquet of JSON text": parquet(
        [{"conversations": json.dumps(record["conversations"])} for record in RECORDS]
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_texts(form):
    assert [record.texts for record in read(FORMS[form])] == TEXTS


@pytest.fixture(params=[1, 7, 50, 1 << 20])
def any_window(request, monkeypatch):
    monkeypatch.setattr(records, "READ_CHARACTERS", request.param)
    monkeypatch.setattr(records, "_is_json_lines", lambda text: False)


@pytest.mark.parametrize("form", ["array", "array on one line", "mixed ids", "indented objects"])
def test_where_a_read_ends_changes_no_record(any_window, form):
    assert [record.texts for record in read(FORMS[form])] == TEXTS


@pytest.mark.parametrize("indent", [None, 2])
def test_a_broken_array_is_refused_where_pythons_parser_stops(any_window, indent):
    items = [json.dumps({"id": 10**15 + n, **r}, indent=indent) for n, r in enumerate(RECORDS)]
    for old, new in [('"gpt"', '"g"pt"'), ('"gpt"', "gpt"), ('"gpt"', '"gpt'), ("}", "")]:
        for broken in [{0}, {1, 2}, {4}]:
            parts = [s.replace(old, new) if n in broken else s for n, s in enumerate(items)]
            text = f"[{', '.join(parts)}]"
            with pytest.raises(json.JSONDecodeError) as expected:
                json.loads(text)
            where = f"line {expected.value.lineno}, column {expected.value.colno:,}:"
            with pytest.raises(InputError, match=f"data is not valid JSON at {where}"):
                read(text)


def test_the_refusal_of_an_array_quotes_it_only_where_that_is_allowed():
    text = '[{"messages": zebra}]'
    with pytest.raises(InputError) as refusal:
        read(text)
    assert "zebra" not in "".join(traceback.format_exception(refusal.value))
    with allow_quoting(True), pytest.raises(InputError, match="zebra"):
        read(text)


def test_a_truncated_array_is_never_taken_for_whole():
    for size in range(1, len(ARRAY), 3):
        with pytest.raises(InputError, match="not valid JSON at line"):
            read(ARRAY[:size])


@pytest.mark.parametrize(
    "first", ["[INFO] Exporting", json.dumps(chat(("human", "a" * 999), ("gpt", "b")))], ids=len
)
def test_an_odd_first_line_does_not_hide_that_a_file_is_json_lines(monkeypatch, first):
    monkeypatch.setattr(records, "READ_CHARACTERS", 500)
    _, *whole, bad, last = read(f"{first}\n{LINES}\n{{oops\n{json.dumps(RECORDS[0])}")
    assert [record.texts for record in (*whole, last)] == [*TEXTS, TEXTS[0]]
    assert (bad.number, bad.kind) == (7, "not valid JSON")


def test_bad_lines_are_numbered_by_line(monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD_CHARACTERS", 300)
    good = json.dumps(RECORDS[0]).encode()
    lines = [b"{oops", good, b"", good.replace(b"b", b"\xe9"), b"7", b"x" * 999, good]
    found = read(b"\n".join(lines))
    assert [(record.number, getattr(record, "kind", None)) for record in found] == [
        (1, "not valid JSON"),
        (2, None),
        (4, "text that is not UTF-8, or a lone surrogate"),
        (5, "not an object"),
        (6, "not valid JSON"),
        (7, None),
    ]


@pytest.mark.parametrize(
    ("record", "kind"),
    [
        (chat(("human", None)), "missing or null text"),
        (chat(("human", "\ud83d")), "lone surrogate"),
        (chat(("human", 1.5)), "text that is not a string"),
        (chat((None, "a")), "turn with no role"),
        ({"conversations": ["hello"]}, "turn that is not an object"),
        ({"messages": {}}, "not a list"),
        ({"messages": [{"role": "assistant", "tool_calls": [3]}]}, "tool call with no name"),
        ({"instruction": "a"}, "missing or null text"),
        ({"instruction": "a", "output": "b", "history": [["c"]]}, "history"),
        ({"body": "a"}, "no text in a known layout"),
    ],
)
def test_a_bad_record_says_why(record, kind):
    assert kind in one(record).kind


@pytest.mark.parametrize(
    ("roles", "oddities"),
    [
        ("system human function_call observation observation gpt", []),
        ("human human gpt", ["same role twice in a row"]),
        ("gpt human", ["starts with a response", "ends without a response"]),
        ("human system gpt", ["system turn after the start"]),
        ("Human narrator GPT", ["unknown role"]),
        ("", ["no prompt or response"]),
    ],
)
def test_odd_roles_are_kept_and_named(roles, oddities):
    found = one(chat(*((role, "a") for role in roles.split())))
    assert (list(found.oddities), len(found.texts)) == (oddities, len(roles.split()))


def test_openai_parts_and_tool_calls_become_text():
    call = {"id": "1", "function": {"name": "f", "arguments": '{"x": "é"}'}}
    parts = [{"type": "text", "text": "look"}, {"type": "image_url", "image_url": {}}]
    messages = [
        {"role": "user", "content": parts},
        {"role": "assistant", "content": None, "tool_calls": [call]},
    ]
    found = one({"messages": messages})
    assert found.texts == ["look", '{"name": "f", "arguments": {"x": "é"}}']
    assert list(found.oddities) == ["parts that are not text, and are not counted"]


def test_alpaca_records_become_turns():
    record = {
        "system": "s",
        "history": [["a", "b"]],
        "instruction": "c",
        "input": "d",
        "output": "",
    }
    found = one(record)
    assert found.texts == ["s", "a", "b", "c\nd", ""]
    assert [m["role"] for m in found.messages] == ["system", *["user", "assistant"] * 2]
    assert list(found.oddities) == ["system text in a field of its own", "empty turn"]


@pytest.mark.parametrize(
    ("content", "why"),
    [
        ("", "no usable record"),
        ("[]", "no usable record"),
        ("a,b\n1,2\n", "not valid JSON at line 1, column 1"),
        ("Anna B-PER\nlives O\n", "A dataset is JSON, JSON Lines, Parquet"),
        (json.dumps({"data": RECORDS}), r"has \['data'\]"),
        ("[" * 100_000, "nested too deeply"),
        ("[" + "{" * 100_000, "not valid JSON at line 1, column 3"),
        (FORMS["gzipped lines"][:-12], "truncated or damaged"),
        (FORMS["parquet"][:-12], "truncated or damaged"),
        (parquet([{"body": "a"}]), "It has: body"),
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
    ids=lambda value: "bytes" if isinstance(value, bytes) else value[:20],
)
def test_what_is_no_dataset_is_refused(content, why):
    with allow_quoting(True), pytest.raises(InputError, match=why):
        read(content)


def test_an_arrow_stream_that_claims_more_than_any_memory_is_refused():
    batch, sink = pa.RecordBatch.from_pylist(RECORDS), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    content = sink.getvalue().to_pybytes()
    assert [record.texts for record in read(content)] == TEXTS
    body_length = pa.ipc.read_message(batch.serialize()).body.size.to_bytes(8, "little")
    with pytest.raises(InputError, match="truncated or damaged"):
        read(content.replace(body_length, (1 << 60).to_bytes(8, "little"), 1))


def test_a_record_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(records, "READ_CHARACTERS", 16)
    monkeypatch.setattr(records, "MAX_RECORD_CHARACTERS", 64)
    with pytest.raises(InputError, match="more than 64 characters"):
        read(ARRAY)


@pytest.mark.parametrize("form", ["array", "lines", "UTF-16 array", "gzipped lines", "parquet"])
def test_random_damage_raises_nothing_but_input_errors(form):
    rng, noticed = random.Random(form), 0
    content = FORMS[form].encode() if isinstance(FORMS[form], str) else FORMS[form]
    for _ in range(200):
        damaged = bytearray(content)
        damaged[rng.randrange(len(content))] = rng.choice(b'{}[]",:\\\0\xff')
        try:
            noticed += any(isinstance(record, BadRecord) for record in read(damaged))
        except InputError:
            noticed += 1
    assert noticed
