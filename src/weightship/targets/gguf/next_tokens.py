"""Finds llama.cpp's likeliest next tokens by their text, which is all that Ollama tells of its own.

Use this module in a worker process, as `libllama.py` demands.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from weightship.targets.gguf.installation import LlamaCpp
from weightship.targets.gguf.libllama import LoadedModel, load_model

_KEPT_TOKENS, _LIKELY_TOKENS = 200, 5
_TOKENS_TO_SPARE = 8  # Servers cut a prompt that leaves no room for a reply.


@dataclass(frozen=True)
class NextTokens:
    """llama.cpp's answer to one prompt.

    Attributes:
        length: How many tokens the prompt has.
        top: The likeliest next tokens, first to last, each with its log-probability.
        rounding: How far those of the likeliest few move with a float32 cache, as a median.
    """

    prompt: str
    length: int
    top: Sequence[tuple[str, float]]
    rounding: float

    def distance(self, text: str, logprob: float) -> float:
        """Returns how far, at the least, a token's `logprob` in another runtime is from this one's.

        Several tokens may have one text, such as a letter and its byte.
        """
        same = (abs(logprob - value) for each, value in self.top if each == text)
        return min(same, default=abs(logprob - self.top[-1][1]))


def next_tokens(
    llama_cpp: LlamaCpp, path: Path, prompts: Sequence[str], threads: int
) -> list[NextTokens]:
    """Runs a GGUF file on the last of `prompts`, and returns the answer to each that begins it.

    A prompt that is too long for the model is left out. The file runs twice: as it is served, and
    with a float32 cache.
    """
    room = len(prompts[-1].encode()) + _TOKENS_TO_SPARE
    with load_model(llama_cpp, path, length=room, threads=threads, as_served=True) as model:
        ids = model.tokenize(prompts[-1])[: model.context_length - _TOKENS_TO_SPARE]
        starts = {prompt: model.tokenize(prompt) for prompt in prompts}
        lengths = {prompt: len(each) for prompt, each in starts.items() if each == ids[: len(each)]}
        if not lengths:
            return []
        served = _logprobs(model, ids, list(lengths.values()))
        best = [np.argsort(-row)[:_KEPT_TOKENS] for row in served]
        texts = {i: model.piece(i).decode(errors="replace") for top in best for i in top.tolist()}
    with load_model(llama_cpp, path, length=room, threads=threads) as model:
        exact = _logprobs(model, ids, list(lengths.values()))
    return [
        NextTokens(
            prompt,
            length,
            [(texts[index], float(row[index])) for index in top.tolist()],
            float(np.median(np.abs(row - other)[top[:_LIKELY_TOKENS]])),
        )
        for (prompt, length), row, other, top in zip(
            lengths.items(), served, exact, best, strict=True
        )
    ]


def _logprobs(model: LoadedModel, ids: Sequence[int], lengths: Sequence[int]) -> list[np.ndarray]:
    """Returns the next token's log-probabilities after each of these rising `lengths` of `ids`."""
    rows = enumerate(model.feed(ids, skip=lengths[0] - 1), lengths[0])
    return [row - np.logaddexp.reduce(row, dtype=float) for n, row in rows if n in lengths]
