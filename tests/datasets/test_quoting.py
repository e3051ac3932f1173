"""A dataset's text is shown by `stats` to the person who runs it, and reaches nothing shared."""

import json
import logging
import traceback

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny

import weightship
from tests.inspection.looking import invoke
from weightship.inspection import jobs
from weightship.inspection.jobs import read_options
from weightship.reports.runs import run_as_markdown
from weightship.reports.sections import as_markdown

SECRET = "hunter2"
GOOD = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
TEMPLATE = (
    "{% for m in messages %}{% if m.content[0] == '!' %}{{ raise_exception(m.content) }}{% endif %}"
    "{% if m.role in ('user', 'assistant') %}{{ m.content }}{% endif %}{% endfor %}"
)
ODD_RECORDS = {
    "not an object": SECRET,
    "unknown keys": {SECRET: "a"},
    "a further key": {"messages": GOOD, SECRET: "a"},
    "a turn's further key": {"messages": [GOOD[0] | {SECRET: "a"}]},
    "turns": {"messages": SECRET},
    "a turn": {"messages": [SECRET]},
    "no role": {"messages": [{SECRET: "a"}]},
    "a role": {"messages": [{"role": SECRET, "content": "c"}]},
    "content": {"messages": [{"role": "user", "content": {"a": SECRET}}]},
    "a part": {"messages": [{"role": "user", "content": [{"type": SECRET}]}]},
    "a call": {"messages": [{"role": "assistant", "tool_calls": [{"a": SECRET}]}]},
    "history": {"instruction": "a", "output": "b", "history": SECRET},
    "a surrogate": {"messages": [{"role": "user", "content": f"{SECRET}\ud800"}]},
    "rejected": {"messages": [{"role": "user", "content": f"!{SECRET}"}]},
}
ODD_LINES = {name: json.dumps(record) for name, record in ODD_RECORDS.items()}
ODD_LINES["broken"] = f'{{"messages": {SECRET}}}'
UNUSABLE = {
    "train.jsonl": ODD_LINES["broken"],
    "train.json": f'["{SECRET}": 1]',
    "array.json": "[" + f'{{"a": {SECRET}}},' * 2100,
    "train.csv": f"{SECRET},b\n",
    "train.parquet": None,
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tiny.save_base(tmp_path_factory.mktemp("model"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def dataset_with(lines, folder):
    (folder / "train.jsonl").write_text("\n".join([json.dumps({"messages": GOOD}), *lines]))
    return folder / "train.jsonl"


@pytest.mark.parametrize("name", ODD_LINES)
def test_the_command_quotes_a_record_and_the_flow_does_not(name, model, tmp_path):
    dataset = dataset_with([ODD_LINES[name]], tmp_path)
    assert SECRET in invoke("stats", dataset, "--tokenizer", model).output
    config = {"flow": "stats", "dataset": str(dataset), "tokenizer": str(model)}
    found = jobs.stats(**read_options(config, tmp_path, "stats.yaml"))
    assert SECRET not in as_markdown(found.sections) + json.dumps(found.data)


def test_a_release_numbers_odd_records_and_quotes_none(model, tmp_path, caplog):
    dataset = dataset_with(ODD_LINES.values(), tmp_path)
    with caplog.at_level(logging.DEBUG, "weightship"):
        release = tiny.release(model, tmp_path / "release", dataset=dataset)
    for file in release.path.iterdir():
        assert SECRET.encode() not in file.read_bytes(), file.name
    assert SECRET not in run_as_markdown(release) + caplog.text
    numbers = {each["kind"]: each["records"] for each in release.manifest.dataset["bad_records"]}
    assert numbers["not valid JSON"] == [len(ODD_LINES) + 1]


def test_the_report_of_an_older_release_leaves_out_the_text_that_it_recorded(model, tmp_path):
    dataset = dataset_with(ODD_LINES.values(), tmp_path)
    release = tiny.release(model, tmp_path / "release", dataset=dataset)
    recorded = weightship.stats(dataset, model).attrs
    assert SECRET in json.dumps(recorded)
    manifest = release.manifest.model_copy(update={"dataset": recorded})
    assert SECRET not in run_as_markdown(release.model_copy(update={"manifest": manifest}))


@pytest.mark.parametrize("key", ["dataset", "evaluate"])
@pytest.mark.parametrize("name", UNUSABLE)
def test_a_runs_refusal_of_a_dataset_quotes_none_of_it(name, key, model, tmp_path):
    dataset = tmp_path / name
    if UNUSABLE[name]:
        dataset.write_text(UNUSABLE[name])
    else:
        pq.write_table(pa.table({SECRET: ["a"]}), dataset)
    recipe = {key: dataset if key == "dataset" else {"dataset": dataset}}
    with pytest.raises(weightship.InputError, match=name) as refusal:
        tiny.release(model, tmp_path / "release", **recipe)
    # Prefect logs the whole traceback.
    assert SECRET not in "".join(traceback.format_exception(refusal.value))
