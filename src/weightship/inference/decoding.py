"""Runs a text decoder on sequences of token ids, and describes what it would say next.

Targets import this module when they are configured, so it imports torch and NumPy only on use.
"""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from weightship.model.libraries import explained
from weightship.model.plan import Adapted

if TYPE_CHECKING:
    import numpy as np
    import torch


@dataclass(frozen=True)
class TopK:
    """The likeliest next tokens at one position, with the most probable first."""

    ids: list[int]
    probabilities: list[float]

    @classmethod
    def of(cls, logits: "np.ndarray", count: int) -> "TopK":
        """Returns the `count` likeliest tokens of one row of logits, with their probabilities."""
        import numpy as np

        weights = np.exp(logits.astype(np.float64) - logits.max())
        ids = np.argpartition(-weights, min(count, len(weights) - 1))[:count]
        ids = ids[np.argsort(-weights[ids])]
        return cls(ids.tolist(), (weights[ids] / weights.sum()).tolist())


@dataclass(frozen=True)
class Replies:
    """How a target's files continue some prompts.

    Attributes:
        replies: For each prompt, the ids of the start of a greedy answer, or no ids.
        top_k: The likeliest tokens, by file and prompt: before the reply, and after each of its
            tokens.
    """

    replies: Sequence[list[int]]
    top_k: Mapping[str, list[list[TopK]]]


def decoder_logits(
    adapted: Adapted, sequences: Sequence[Sequence[int]], positions: Sequence[int]
) -> "np.ndarray":
    """Runs a decoder on `sequences` of token ids, and returns its logits at `positions`.

    The shape is (sequences, positions, vocabulary). The model runs in float32 with its weights on
    disk, and all sequences share one forward pass.
    """
    return DecoderLogits(adapted, sequences, positions).result()


class DecoderLogits:
    """`decoder_logits` as `PreparedWork`, for a caller that runs the pass beside others."""

    def __init__(
        self, adapted: Adapted, sequences: Sequence[Sequence[int]], positions: Sequence[int]
    ) -> None:
        import torch

        from weightship.inference.building import instantiate
        from weightship.inference.passes import ForwardPass
        from weightship.model.libraries import isolated

        self._failure = f"transformers cannot run {adapted.model.label}"
        length = max(map(len, sequences))
        with explained(self._failure), isolated():
            model, kept = instantiate(adapted, streamed=True), torch.tensor(list(positions))
            # No token sees the padding, which comes after it.
            ids = torch.tensor([[*each, *[each[-1]] * (length - len(each))] for each in sequences])
            inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}
        self.passes = [ForwardPass(_logits_at, kept, model, inputs)]

    def result(self) -> "np.ndarray":
        """Returns the decoder's logits, in the shape (sequences, positions, vocabulary).

        It runs the forward pass first, unless that has already run.
        """
        import torch

        from weightship.model.libraries import isolated

        with explained(self._failure), isolated(), torch.no_grad():
            return self.passes[0].result().numpy()


def _logits_at(positions: "torch.Tensor", model: Any, inputs: Mapping[str, Any]) -> "torch.Tensor":
    """Runs `model` on `inputs`, and returns its logits at `positions`.

    If the model takes `logits_to_keep`, no other logits are computed.
    """
    if "logits_to_keep" in inspect.signature(model.forward).parameters:
        return model(**inputs, logits_to_keep=positions).logits
    return model(**inputs).logits[:, positions]
