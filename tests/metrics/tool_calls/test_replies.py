"""The shortcuts give the replies that stock `generate` gives, one prompt at a time."""

import random

import pytest
import tiny
import torch
import transformers

from weightship.metrics.tool_calls import replies
from weightship.metrics.tool_calls.replies import Request, greedy_replies

LENGTH = 48
STOPS = list(range(4, 16))


def gpt2():
    """Its positions are learnt, so it cannot read beyond them."""
    torch.manual_seed(0)
    sizes = {"n_positions": LENGTH, "n_embd": 32, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(vocab_size=tiny.VOCABULARY, initializer_range=0.5, **sizes)
    return transformers.GPT2LMHeadModel(config).eval()


def generated(model, tokenizer, prompt, limit):
    ids = torch.tensor([prompt])
    limit = min(limit, model.generation_config.max_new_tokens or limit)
    given = {"attention_mask": torch.ones_like(ids), "tokenizer": tokenizer, "do_sample": False}
    return model.generate(ids, max_new_tokens=limit, **given)[0, len(prompt) :].tolist()


@pytest.mark.parametrize(
    ("build", "rules"),
    [
        (gpt2, {}),
        (tiny.llama, {"repetition_penalty": 1.5, "min_new_tokens": 6, "do_sample": True}),
        (tiny.llama, {"stop_strings": list("aeiouAEIOU"), "max_new_tokens": 9}),
    ],
)
@torch.no_grad()
def test_replies_equal_those_of_generate(build, rules, monkeypatch):
    monkeypatch.setattr(replies, "GENERATION_TOKENS", 4 * LENGTH)
    model, tokenizer, draw = build(), tiny.tokenizer(), random.Random(0)
    model.generation_config = transformers.GenerationConfig(eos_token_id=STOPS, **rules)
    requests, right = [], []
    for _ in range(10):
        prompt = draw.choices(range(16, tiny.VOCABULARY), k=draw.randint(1, LENGTH - 4))
        right.append(generated(model, tokenizer, prompt, LENGTH - len(prompt)))
        expected = [*right[-1][: draw.randint(0, 3)], 99, *right[-1][4:]]
        requests.append(Request(prompt, expected, LENGTH - len(prompt)))
    found = greedy_replies(model, tokenizer, requests, LENGTH)
    assert [reply.ids for reply in found] == right
    assert {reply.has_stopped for reply in found} == {True, False}


@torch.no_grad()
def test_replies_that_are_as_expected_take_one_forward_pass():
    model, tokenizer, passes = tiny.llama(), tiny.tokenizer(), []
    prompts = [[20, 30, 40], [50]]
    requests = [Request(each, generated(model, tokenizer, each, 20), 20) for each in prompts]
    model.model.layers[0].register_forward_hook(lambda *_: passes.append(1))
    found = greedy_replies(model, tokenizer, requests, LENGTH)
    assert [reply.ids for reply in found] == [each.expected for each in requests]
    assert len(passes) == 1
