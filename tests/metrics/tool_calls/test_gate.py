"""A tiny model that really calls tools, and one with a fault planted for each way to fail."""

import json
import shutil
from unittest.mock import Mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
import torch
import transformers
from gating import BEST, write_lines

from tests.inspection.looking import SAMPLES, needs_samples
from tests.metrics.tool_calls.calling import call, calling, tool, with_template
from weightship.datasets.conversations import to_conversation
from weightship.evaluation import dataset_scoring
from weightship.metrics.tool_calls import scoring
from weightship.metrics.tool_calls.call_form import find_call_form
from weightship.release.evaluation import METHOD

VALID, RIGHT = "valid tool calls", "right tool calls"
TOOLS = [tool("f", ["x"], x="integer"), tool("g", y="string")]
CALLS = "{% for c in m.tool_calls or [] %}<c>{{ c.function | tojson }}</c>{% endfor %}"
TEMPLATE = (
    "{% for t in tools or [] %}{{ t.function.name }}{% endfor %}"
    "{% for m in messages %}<s>{{ m.role[0] }}{{ m.content }}" + CALLS + "</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>a{% endif %}"
)
HELD_OUT = {
    **{ask: calling(call("f", x=1)) for ask in "ABCDEF"},
    "G": calling(call("f", x=1), call("g")),
    "H": calling(call("g", y="h"), content="<think>g</think>"),
}
FAULTY = HELD_OUT | {
    "B": calling(call("f", x=2)),  # Valid, but not right.
    "C": calling(call("h", x=1)),
    "D": calling(call("f", x="1")),
    "E": {"role": "assistant", "content": "No."},
    "F": {"role": "assistant", "content": '<c>{"name": "f"</c>'},
    "G": calling(call("g"), call("f", x=1)),  # Still right.
}


def chats(responses):
    return [[{"role": "user", "content": ask}, response] for ask, response in responses.items()]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("callers"), tiny.tokenizer()
    tokenizer.chat_template = TEMPLATE
    model = tiny.llama(hidden_size=48, initializer_range=0.05)
    for name, responses in (("good", HELD_OUT), ("faulty", FAULTY)):
        given = tokenizer.apply_chat_template(
            chats(responses), tools=TOOLS, padding=True, return_tensors="pt"
        )
        labels = given["input_ids"].masked_fill(given["attention_mask"] == 0, -100)
        optimizer = torch.optim.Adam(model.parameters(), 5e-3)
        for _ in range(400):
            output = model(**given, labels=labels)
            misses = (output.logits.argmax(-1)[:, 4:-1] != labels[:, 5:]) & (labels[:, 5:] >= 0)
            if not misses.any():
                break
            output.loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.2)
            optimizer.step()
            optimizer.zero_grad()
        assert not misses.any()
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    return folder


@pytest.fixture
def release(project, models):
    records = [{"messages": chat, "tools": TOOLS} for chat in chats(HELD_OUT)]
    write_lines(project.folder / "heldout.jsonl", records)

    def run(name, template=TEMPLATE, generation=None, **evaluate):
        folder = project.folder / f"model-{len([*project.folder.glob('model-*')])}"
        shutil.copytree(models / name, folder)
        (folder / "chat_template.jinja").write_text(template)
        tiny.edit_json(folder / "generation_config.json", **generation or {})
        gate = {"dataset": "heldout.jsonl", "prompts": [], **evaluate}
        return project.run(BEST, checkpoint=str(folder), evaluate=gate)

    return run


def shares(release):
    found = [each for each in release.evaluation.comparisons if each.metric in (VALID, RIGHT)]
    return {each.metric: (each.value, each.baseline) for each in found}


def failing(release):
    limit = release.evaluation.max_regression
    return [each.metric for each in release.evaluation.scores if each.fails(limit)]


@pytest.mark.parametrize("is_streamed", [False, True])
def test_each_fault_is_counted(release, project, monkeypatch, is_streamed):
    if is_streamed:
        monkeypatch.setattr(dataset_scoring, "STREAMED_FROM_BYTES", 0)
        monkeypatch.setattr(dataset_scoring, "_fits_in_memory", lambda nbytes: False)
    assert shares(release("good")) == {VALID: (1, None), RIGHT: (1, None)}
    held = release("faulty")
    assert shares(held) == {VALID: (4 / 8, 1), RIGHT: (3 / 8, 1)}
    assert held.state == "held" and {VALID, RIGHT} <= set(failing(held))
    assert "right tool calls 0.3750 against 1.000" in held.evaluation.sentences()[0]
    assert RIGHT in project.cli("list", project.recipe).output


def test_a_release_with_the_same_loss_is_held_by_its_calls_alone(release):
    release("good")
    digit = tiny.tokenizer().convert_tokens_to_ids("1")
    held = release("good", generation={"suppress_tokens": [digit]})
    assert held.state == "held" and RIGHT in failing(held) and "loss" not in failing(held)


def test_a_template_that_takes_no_tools_scores_zero_beside_one_that_does(release, project):
    first = release("good", tiny.CHAT)
    assert not shares(first) and "takes no tools" in " ".join(first.evaluation.notes)
    project.cli("promote", first.path)  # It was held, as it never stops under this template.
    second = release("good")
    assert second.promoted and shares(second) == {VALID: (1, 0), RIGHT: (1, 0)}
    assert {VALID, RIGHT} <= set(failing(release("faulty", tiny.CHAT)))


def test_calls_of_an_unknown_form_get_no_score_and_break_no_comparison(release):
    unknown = TEMPLATE.replace(
        "c.function | tojson", "c.function.name, c.function.arguments.values()|list"
    )
    first = release("good", unknown)
    assert not shares(first) and "no known form of call" in " ".join(first.evaluation.notes)
    second = release("good")
    assert second.promoted and not shares(second)
    assert "right tool calls 1.000" in second.evaluation.notes[-1]
    assert not shares(release("faulty", unknown))


def test_a_live_release_with_a_scorecard_from_before_is_scored_anew(release, project):
    release("good")
    (card,) = project.folder.glob("releases/.scores/*/" + "[0-9a-f]" * 16 + ".json")
    stored = json.loads(card.read_text()) | {"method": 3}
    del stored["checksum"], stored["scores"][VALID], stored["scores"][RIGHT]
    card.write_text(json.dumps(stored))
    assert shares(release("faulty"))[RIGHT] == (3 / 8, 1)
    assert json.loads(card.read_text())["method"] == METHOD


def test_each_layout_of_calls_gives_the_same_scores(release, project):
    def sharegpt(user, response):
        calls = json.dumps([each["function"] for each in response["tool_calls"]])
        turns = [("human", user["content"]), ("function_call", response["content"] + calls)]
        return [{"from": role, "value": text} for role, text in turns]

    def parts(user, response):
        calls = [("tool_call", json.dumps(each["function"])) for each in response["tool_calls"]]
        content = [{"type": t, "value": v} for t, v in [("text", response["content"]), *calls]]
        return [user, {"role": "assistant", "content": content, "loss_weight": 1.0}]

    every, bare = chats(HELD_OUT), json.dumps([each["function"] for each in TOOLS])
    write_lines(
        project.folder / "a.jsonl", [{"conversations": sharegpt(*c), "tools": bare} for c in every]
    )
    wrong = calling(call("f", x=2))
    pairs = [
        {"chosen_messages": parts(*c), "rejected_messages": parts(c[0], wrong), "tools": bare}
        for c in every
    ]
    write_lines(project.folder / "b.jsonl", pairs)
    rows = [{"messages": [{"tool_calls": None} | c[0], c[1]], "tools": TOOLS} for c in every]
    pq.write_table(pa.Table.from_pylist(rows), project.folder / "c.parquet")
    found = [
        [each.value for each in release("faulty", dataset=name).evaluation.comparisons]
        for name in ("heldout.jsonl", "a.jsonl", "b.jsonl", "c.parquet")
    ]
    assert found[0][2:] == [4 / 8, 3 / 8] and found[1:] == [pytest.approx(found[0])] * 3


@torch.no_grad()
def score(models, records, length=4096, tokenizer=None, **generation):
    model = tiny.load(models / "good")
    model.generation_config.update(**generation)
    tokenizer = tokenizer or transformers.AutoTokenizer.from_pretrained(models / "good")
    conversations = [to_conversation(0, dict(record)) for record in records]
    return scoring.score_tool_calls(model, tokenizer, conversations, length)


def test_what_is_left_out_or_cut_off_is_told(models, monkeypatch):
    monkeypatch.setattr(scoring, "MAX_TURNS", 7)
    records = [{"messages": chat, "tools": TOOLS} for chat in chats(HELD_OUT)]
    found = score(models, [*records, {"messages": records[0]["messages"]}], 180, max_new_tokens=30)
    assert found.scores[VALID].value == 0
    assert found.notes == (
        "Tool calls are not scored in 1 turns, whose records have no `tools`.",
        "Tool calls are scored on a fixed sample of 7 of 8 turns.",
        "Tool calls are not scored in 2 turns, which are too long or which its template cannot "
        "write.",
        "In 5 turns it does not stop within about twice the record's length, which counts as no "
        "valid call.",
    )


@pytest.mark.parametrize(
    ("name", "further", "end"),
    [
        ("qwen3", {}, "assistant\n<think>\n\n</think>\n\n"),
        ("qwen3", {"reasoning_content": "Hm."}, "<|im_start|>assistant\n"),
        ("qwen3_5_think", {"reasoning_content": "Hm."}, "assistant\n<think>\n"),
        ("llama3_1", {}, "assistant<|end_header_id|>\n\n"),
        ("mistral_nemo", {}, "Be brief.\n\nAgain.[/INST]"),
    ],
)
def test_a_later_turn_is_asked_with_the_models_own_prompt(models, monkeypatch, name, further, end):
    tokenizer, prompts = with_template(name), []
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|eot_id|>"]})

    def as_expected(module, tokenizer, requests, length):
        prompts.extend(tokenizer.decode(each.prompt) for each in requests)
        return [Mock(text=tokenizer.decode(each.expected), has_stopped=True) for each in requests]

    monkeypatch.setattr(scoring, "greedy_replies", as_expected)
    calls = {"role": "function_call", "content": json.dumps(call("f", x=1))}
    said = [("system", "Be brief."), ("user", "Go."), ("observation", "2"), ("assistant", "Two.")]
    turns = [{"role": role, "content": text} for role, text in [*said, ("user", "Again.")]]
    record = {"messages": [*turns[:2], calls, *turns[2:], calls | further], "tools": TOOLS}
    found = score(models, [record], tokenizer=tokenizer, eos_token_id=[2, len(tokenizer) - 1])
    assert (found.scores[RIGHT].totals, found.notes) == ((2,), ())
    assert max(prompts, key=len).endswith(end)


@needs_samples
def test_every_call_of_the_glaive_sample_can_be_scored():
    records = json.loads((SAMPLES / "datasets" / "glaive_toolcall_en_demo.json").read_text())
    turns = scoring._calling_turns([to_conversation(0, record) for record in records])
    tokenizer = with_template("mistral_nemo")
    form = find_call_form(tokenizer, ["</s>"])
    assert len(turns) == 211
    assert all(scoring._request(turn, tokenizer, form, 1 << 16) for turn in turns)
