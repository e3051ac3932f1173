"""Runs a text decoder on sequences of token ids, and describes what it would say next."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from weightship.model.plan import Adapted

if TYPE_CHECKING:
    import numpy as np

    from weightship.inference.passes import Pending


@dataclass(frozen=True)
class Likeliest:
    """The likeliest next tokens, at one place."""

    ids: list[int]
    probabilities: list[float]

    @classmethod
    def of(cls, logits: "np.ndarray", count: int) -> "Likeliest":
        import numpy as np

        weights = np.exp(logits.astype(np.float64) - logits.max())
        ids = np.argpartition(-weights, min(count, len(weights) - 1))[:count]
        ids = ids[np.argsort(-weights[ids])]
        return cls(ids.tolist(), (weights[ids] / weights.sum()).tolist())


@dataclass(frozen=True)
class Replies:
    """How a target's files go on from some prompts.

    Attributes:
        replies: For each prompt, the start of a greedy answer, or no ids.
        likeliest: By file and prompt: before the reply, and after each of its tokens.
    """

    replies: Sequence[list[int]]
    likeliest: Mapping[str, list[list[Likeliest]]]


def decoder_logits(
    adapted: Adapted, sequences: Sequence[Sequence[int]], places: Sequence[int]
) -> "np.ndarray":
    return decoder_pass(adapted, sequences, places).result()


def decoder_pass(
    adapted: Adapted, sequences: Sequence[Sequence[int]], places: Sequence[int]
) -> "Pending[np.ndarray]":
    """In one pass over the weights. No token sees the padding that comes after it."""
    import torch

    from weightship.inference.building import instantiate
    from weightship.inference.passes import Pending
    from weightship.model.isolation import isolated
    from weightship.model.libraries import explained

    failure, length = f"transformers cannot run {adapted.model.label}", max(map(len, sequences))
    with explained(failure), isolated():
        model, kept = instantiate(adapted, streamed=True), torch.tensor(list(places))
        ids = torch.tensor([[*each, *[each[-1]] * (length - len(each))] for each in sequences])
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}

    @functools.cache
    def logits() -> torch.Tensor:
        if "logits_to_keep" in inspect.signature(model.forward).parameters:
            return model(**inputs, logits_to_keep=kept).logits
        return model(**inputs).logits[:, kept]

    def result() -> "np.ndarray":
        with explained(failure), isolated(), torch.no_grad():
            return logits().numpy()

    return Pending([logits], result)
