"""The reference for TIES and DARE: PEFT's own updates, put together by PEFT's own functions."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from peft.tuners.lora import LoraLayer
from peft.utils import merge_utils

from weightship.checks.per_module import adapted_layers
from weightship.inference.computed import Computed, set_weight, switched_off, values_of
from weightship.inference.on_disk import Session
from weightship.model.lora.combining import layer_seed
from weightship.recipe.model import Combine

# PEFT's functions hold a dozen copies of what they are given, so they get a piece at a time.
_PIECE_ELEMENTS = 1 << 17


def combine_adapters(model: Any, weights: Sequence[float], how: Combine) -> None:
    """Has each LoRA layer run on its combined weight, in place of the sum of its adapters."""
    session = Session(is_loading=False)
    for name, layer in adapted_layers(model).items():
        if not isinstance(layer, LoraLayer):
            continue
        plain, own = layer.get_base_layer(), [*layer.lora_A, *layer.lora_embedding_A]
        weighted = {n: w for n, w in zip(layer.active_adapters, weights, strict=True) if n in own}
        for adapter in filter(layer.lora_bias.get, weighted):
            bias = plain.bias + layer.scaling[adapter] * layer.lora_B[adapter].bias
            plain.bias = torch.nn.Parameter(bias, requires_grad=False)
        for adapter in weighted:
            layer.set_scale(adapter, 1.0)
        seed = layer_seed(how.seed, f"{name}.weight")
        compute = functools.partial(_weight, plain.weight, switched_off(layer), weighted, how, seed)
        set_weight(
            plain, "weight", Computed(tuple(plain.weight.shape), "float32", compute), session
        )


def _weight(
    base: torch.Tensor, layer: Any, weighted: dict[str, float], how: Combine, seed: int
) -> torch.Tensor:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        updates = [_thinned(layer.get_delta_weight(name).reshape(-1), how) for name in weighted]
    weights = torch.tensor(list(weighted.values()), dtype=torch.float32)
    for pieces in zip(*(update.split(_PIECE_ELEMENTS) for update in updates), strict=True):
        if how.elects_signs:
            stack = torch.stack(pieces)
            agreeing = merge_utils.calculate_majority_sign_mask(stack, how.majority_sign_method)
            pieces[0].copy_(merge_utils.disjoint_merge(stack * weights[:, None], agreeing))
        else:
            pieces[0].copy_(merge_utils.task_arithmetic(list(pieces), weights))
    del updates[1:], pieces
    return updates[0].add_(values_of(base).reshape(-1))


def _thinned(update: torch.Tensor, how: Combine) -> torch.Tensor:
    if how.density == 1:
        return update
    pieces = update.split(_PIECE_ELEMENTS)
    if how.drops_at_random:
        for piece in pieces:
            piece.copy_(merge_utils.random_pruning(piece, how.density, rescale=True))
        return update
    # PEFT's own takes `topk`, which needs eight times the layer's memory.
    sizes, place = update.abs().numpy(), len(update) - int(how.density * len(update))
    if place == len(update):
        return update.zero_()
    sizes.partition(place)
    for piece in pieces:
        piece.mul_(torch.from_numpy(np.abs(piece.numpy()) >= sizes[place]))
    return update
