"""Generates a model's greedy replies to many prompts, in few passes over its weights.

A streamed model is read from the disk for each token that it generates. So one pass first reads the
expected reply, which gives the model's own for as far as the two agree. Only replies that part from
it are generated, from that point on and in batches. The result is that of `generate`, prompt by
prompt, under the model's generation config and with no sampling.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from weightship.datasets.messages import THINKING_START
from weightship.interrupts import stop_if_interrupted
from weightship.metrics.batching import batch_by_length
from weightship.metrics.loss.logits import logits_in_chunks
from weightship.metrics.loss.stopping import logits_processors, stop_ids, stop_strings

# Prompts and replies of one batch together. An 8B model caches about 1 GB for as many.
GENERATION_TOKENS = 4096


@dataclass(frozen=True)
class Request:
    """A prompt's token ids, those of the reply that is expected, and the most to generate."""

    prompt: list[int]
    expected: list[int]
    max_tokens: int


class Reply:
    """A model's greedy reply, which grows by one token for each call of `extend`.

    Attributes:
        ids: The tokens so far, including any stop token.
        has_stopped: Whether the model has ended the reply, by a stop token or a stop string.
    """

    def __init__(self, module: Any, tokenizer: Any, request: Request) -> None:
        """Starts an empty reply, under the generation config that `module` has now."""
        self.request, self._tokenizer = request, tokenizer
        self.ids: list[int] = []
        self.has_stopped = False
        self._processors = logits_processors(module, request.prompt)
        self._stop_ids, self._stop_strings = stop_ids(module), stop_strings(module)
        own_limit = module.generation_config.max_new_tokens or request.max_tokens
        self._limit = min(own_limit, request.max_tokens)

    @property
    def is_open(self) -> bool:
        """Whether the reply has neither stopped nor reached its limit."""
        return not self.has_stopped and len(self.ids) < self._limit

    @property
    def text(self) -> str:
        """The reply as text, with special tokens, and any `<think>` that the prompt leaves open."""
        prompt, reply = (
            self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)
            for ids in (self.request.prompt[-len(THINKING_START) - 2 :], self.ids)
        )
        return THINKING_START + reply if prompt.rstrip().endswith(THINKING_START) else reply

    def extend(self, logits: torch.Tensor) -> int:
        """Appends and returns the likeliest token that the generation config's rules allow."""
        if self._processors:
            before = torch.tensor([self.request.prompt + self.ids], device=logits.device)
            logits = self._processors(before, logits[None].clone())[0]
        self.ids.append(token := int(logits.argmax()))
        has_stop_string = any(string in self.text for string in self._stop_strings)
        self.has_stopped = has_stop_string or token in self._stop_ids
        return token


def greedy_replies(
    module: Any, tokenizer: Any, requests: Sequence[Request], length: int
) -> list[Reply]:
    """Returns a decoder's greedy reply to each request.

    The model reads at most `length` tokens, within which each prompt and its reply must fit.
    """
    replies = [Reply(module, tokenizer, request) for request in requests]
    for batch in batch_by_length([len(each.prompt) + len(each.expected) for each in requests]):
        _follow_expected(module, [replies[number] for number in batch])
    while unfinished := [reply for reply in replies if reply.is_open]:
        sizes = [len(each.request.prompt) + each.request.max_tokens for each in unfinished]
        for batch in batch_by_length(sizes, GENERATION_TOKENS):
            _generate(module, [unfinished[number] for number in batch], length)
    return replies


def _follow_expected(module: Any, replies: Sequence[Reply]) -> None:
    """Extends each reply in one forward pass, up to its first token that is not as expected."""
    requests = [reply.request for reply in replies]
    sequences = [each.prompt + each.expected for each in requests]
    wanted = [
        [False] * (len(each.prompt) - 1) + [True] * (len(each.expected) + 1) for each in requests
    ]
    for positions, logits in logits_in_chunks(module, sequences, wanted):
        for (row, _), of_position in zip(positions, logits, strict=True):
            reply = replies[row]
            if reply.is_open and reply.ids == reply.request.expected[: len(reply.ids)]:
                reply.extend(of_position)


def _generate(module: Any, replies: Sequence[Reply], length: int) -> None:
    """Extends a batch of replies until none is open, or a sequence has `length` tokens."""

    def choose(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        """Lets each open reply choose its next token, and returns logits that force that choice."""
        stop_if_interrupted()
        forced = torch.zeros_like(logits)
        for row, reply in enumerate(replies):
            forced[row, reply.extend(logits[row]) if reply.is_open else 0] = 1
        return forced

    def are_finished(ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        """Tells `generate` which of the batch's replies need no further token."""
        return torch.tensor([not reply.is_open for reply in replies], device=ids.device)

    rows = [torch.tensor(each.request.prompt + each.ids, device=module.device) for each in replies]
    ids = pad_sequence(rows, batch_first=True, padding_side="left")
    mask = pad_sequence([*map(torch.ones_like, rows)], batch_first=True, padding_side="left")
    # Each reply applies the model's rules itself: here they would take padding for prompt.
    own, module.generation_config = module.generation_config, transformers.GenerationConfig()
    try:
        module.generate(
            input_ids=ids,
            attention_mask=mask,
            use_cache=True,
            max_new_tokens=length - ids.shape[1],
            logits_processor=transformers.LogitsProcessorList([choose]),
            stopping_criteria=transformers.StoppingCriteriaList([are_finished]),
        )
    finally:
        module.generation_config = own
