"""Draws the tokens of the held-out data on which an export's quality is measured."""

import heapq
import itertools
import random
from collections.abc import Iterable
from typing import Any

from weightship.inference.chat import TEXT_TOKENS
from weightship.metrics.loss.passages import Passage, render_example

_RECORDS_READ = 10_000
_RECORDS_DRAWN = 64
# Of each record: the start, which has any BOS, the end of the prompt, and the start of the reply.
# One long system prompt would otherwise fill the sample.
_FIRST_TOKENS, _PROMPT_TOKENS, _REPLY_TOKENS = 4, 24, 68
_MIN_TOKENS = 64


def sample_ids(examples: Iterable[Any], tokenizer: Any) -> list[int]:
    """Returns the token ids of a few held-out chats or texts, one after the other.

    They are drawn from the first 10,000 with a fixed seed. The list is empty if they have under
    64 tokens in all, which is too few to judge by.
    """
    chance = random.Random(0)
    first = itertools.islice(examples, _RECORDS_READ)
    ids: list[int] = []
    for example in heapq.nsmallest(_RECORDS_DRAWN, first, key=lambda _: chance.random()):
        for passage in render_example(example, tokenizer).passages[-1:]:
            ids += _excerpt(passage)
        if len(ids) >= TEXT_TOKENS:
            break
    return ids if len(ids) >= _MIN_TOKENS else []


def _excerpt(passage: Passage) -> list[int]:
    """Returns a passage's first ids, and those around the start of its first reply."""
    reply = passage.is_scored.index(True) if any(passage.is_scored) else 0
    start = max(reply - _PROMPT_TOKENS, _FIRST_TOKENS)
    return [*passage.ids[:_FIRST_TOKENS], *passage.ids[start : reply + _REPLY_TOKENS]]
