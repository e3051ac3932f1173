"""Runs a text decoder on sequences of token ids, with its weights on disk.

Targets import this module when they are configured, so it imports torch and NumPy only on use.
"""

import inspect
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from weightship.model.libraries import explained, isolated
from weightship.model.plan import Adapted

if TYPE_CHECKING:
    import numpy as np


def decoder_logits(
    adapted: Adapted, sequences: Sequence[Sequence[int]], positions: Sequence[int]
) -> "np.ndarray":
    """Runs a decoder on `sequences` of token ids, and returns its logits at `positions`.

    The shape is (sequences, positions, vocabulary). The model runs in float32 with its weights on
    disk, and all sequences share one forward pass.
    """
    import torch

    from weightship.inference.building import instantiate

    with explained(f"transformers cannot run {adapted.model.label}"), isolated(), torch.no_grad():
        return logits_at(positions, instantiate(adapted, streamed=True), padded(sequences))


def padded(sequences: Sequence[Sequence[int]]) -> dict[str, Any]:
    """Returns a decoder's inputs for a batch of sequences. No token sees the padding after it."""
    import torch

    length = max(map(len, sequences))
    ids = torch.tensor([[*each, *[each[-1]] * (length - len(each))] for each in sequences])
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def logits_at(positions: Sequence[int], model: Any, inputs: Mapping[str, Any]) -> "np.ndarray":
    """Runs `model` on `inputs`, and returns its logits at `positions`.

    If the model takes `logits_to_keep`, no other logits are computed.
    """
    import torch

    kept = torch.tensor(list(positions))
    if "logits_to_keep" in inspect.signature(model.forward).parameters:
        return model(**inputs, use_cache=False, logits_to_keep=kept).logits.numpy()
    return model(**inputs, use_cache=False).logits[:, kept].numpy()
