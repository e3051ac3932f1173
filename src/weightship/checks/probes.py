"""The witness's probes as tensors, for comparing two models that are both at hand."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from weightship.client.witness import probes
from weightship.client.witness.probes import BUILT_IN_TEXT_TOKENS, TEXTS

__all__ = ["BUILT_IN_TEXT_TOKENS", "TEXTS", "main_inputs", "token_ids", "tower_inputs"]

Arguments = dict[str, Any]


def token_ids(model: Any, from_texts: Sequence[int], vocabulary: int) -> torch.Tensor:
    return torch.tensor([probes.token_ids(model, from_texts, vocabulary)])


def main_inputs(model: Any, ids: torch.Tensor | None) -> Arguments:
    inputs = probes.main_inputs(model, [] if ids is None else ids[0].tolist())
    return probes.arguments(model, "forward", inputs)


def tower_inputs(model: Any) -> Iterator[tuple[str, Arguments]]:
    for method, inputs in probes.tower_inputs(model):
        yield method, probes.arguments(model, method, inputs)
