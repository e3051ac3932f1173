"""Calls are read in the form that a published template writes, and malformed ones are not."""

import functools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.metrics.tool_calls.calling import call, calling, tool, with_template
from weightship.metrics.tool_calls.call_form import find_call_form, split_at_response, takes_tools
from weightship.metrics.tool_calls.judging import are_same_calls, are_valid

STOPS = "</s> <|im_end|> <|eot_id|> <|eom_id|> <|call|> <|tool_response> <|eot|>".split()
TOOLS = [tool("geo.find", ["zip"], zip="string", n="integer", tags="array"), tool("now")]
ASKING = [{"role": "user", "content": "Is a < b?"}]
FIND = call("geo.find", zip="75001", n=3)
JSON = '{"name": "geo.find", "arguments": {"zip": "75001", "n": 3}}'
HERMES = f"<tool_call>\n{JSON}\n</tool_call>"
ONE_CALL_A_TURN = ["llama3_1", "gptoss"]
PARALLEL = (
    "qwen2_5 qwen3 qwen3_coder qwen3_5_think mistral_nemo mistral_7b_v0_3 mistral_medium_3_5 "
    "gemma4 glm4moe glm4_7 lfm2_2_5_v3 nemotron_3_nano deepseekv4_1_flash inkling muse_spark"
).split()


@functools.cache
def form_of(name):
    tokenizer = with_template(name)
    return tokenizer, find_call_form(tokenizer, STOPS)


def round_trip(name, *calls, **further):
    tokenizer, form = form_of(name)
    _, written = split_at_response(tokenizer, ASKING, calling(*calls, **further), TOOLS)
    return form.read(written, TOOLS)


@pytest.mark.parametrize("name", [*ONE_CALL_A_TURN, *PARALLEL])
def test_what_a_template_writes_is_read_back(name):
    hard = call("geo.find", zip='é "x"\n  {y}\n', n=-3, tags=["a", True, {"k": 1.5}])
    for each in (FIND, hard, call("now")):
        assert round_trip(name, each) == [each]
    assert round_trip(name, FIND, content="Let me look.") == [FIND]
    assert round_trip(name, FIND, reasoning_content="Hm.", thinking="Hm.") == [FIND]
    if name in PARALLEL:
        assert round_trip(name, call("now"), hard, FIND) == [call("now"), hard, FIND]


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("qwen2_5", f"Sure.<tool_call>{JSON}</tool_call> Done.<|im_end|>{HERMES}"),
        ("qwen2_5", '<tool_call>{"arguments":{"n":3,"zip":"75001"},"name":"geo.find"}</tool_call>'),
        ("qwen3", f"<think>Or {HERMES.replace('3', '4')}?</think>\n\n{HERMES}"),
        ("llama3_1", f"<|python_tag|>{JSON.replace('arguments', 'parameters')}<|eom_id|>"),
        ("mistral_nemo", f"[TOOL_CALLS] [{JSON}]</s>"),
        (
            "mistral_medium_3_5",
            '[THINK][TOOL_CALLS]?[/THINK][TOOL_CALLS]geo.find[ARGS]{"zip": "75001", "n": 3}',
        ),
        (
            "gemma4",
            "<|channel>thought\n<|tool_call>call:now{}<tool_call|><channel|>"
            '<|tool_call>call:geo.find{n:3,zip:<|"|>75001<|"|>}<tool_call|>',
        ),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary "
            'to=functions.geo.find <|constrain|>json<|message|>{"zip":"75001","n":3}<|call|>',
        ),
    ],
)
def test_a_model_need_not_write_exactly_as_its_template_does(name, reply):
    assert form_of(name)[1].read(reply, TOOLS) == [FIND]


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("qwen2_5", "I cannot."),
        ("qwen2_5", JSON),
        ("qwen2_5", HERMES.removesuffix("</tool_call>")),
        ("qwen2_5", HERMES.replace("}}", "}")),
        ("qwen2_5", HERMES.replace("arguments", "parameters")),
        ("qwen2_5", HERMES + "<tool_call>now()</tool_call>"),
        ("qwen2_5", '<tool_call>{"a":' + "[" * 5000 + "</tool_call>"),
        ("qwen3", f"<think>{HERMES}"),
        ("llama3_1", '{"name": "now", "parameters": {}} and so on'),
        ("mistral_nemo", f"[TOOL_CALLS][{JSON}"),
        ("mistral_nemo", "[TOOL_CALLS][7]"),
        ("qwen3_coder", "<tool_call><function=now></tool_call>"),
    ],
    ids=lambda text: text[:30],
)
def test_a_malformed_reply_has_no_calls(name, reply):
    assert form_of(name)[1].read(reply, TOOLS) == []


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "mistral_nemo", "gemma4", "qwen3_coder"])
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_no_damage_to_a_reply_raises_or_makes_another_value_right(name, data):
    tokenizer, form = form_of(name)
    _, written = split_at_response(tokenizer, ASKING, calling(FIND), TOOLS)
    start = data.draw(st.integers(0, len(written)))
    end = data.draw(st.integers(start, start + 12))
    damaged = written[:start] + data.draw(st.text('{}[]":,<>/0a \n', max_size=3)) + written[end:]
    calls = form.read(damaged, TOOLS)
    are_valid(calls, TOOLS)
    assert not are_same_calls(calls, [FIND]) or ("75001" in damaged and "geo.find" in damaged)


@pytest.mark.parametrize(("name", "has_tools"), [("smollm2", False), ("smollm3", True)])
def test_a_template_that_writes_no_calls_has_no_form(name, has_tools):
    tokenizer, form = form_of(name)
    assert (form, takes_tools(tokenizer)) == (None, has_tools)


def test_a_quoted_number_stays_a_mistake():
    calls = form_of("qwen2_5")[1].read(HERMES.replace("3", '"3"'), TOOLS)
    assert calls and not are_valid(calls, TOOLS) and not are_same_calls(calls, [FIND])
