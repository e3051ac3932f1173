"""Rewrites factors for single experts as PEFT's `target_parameters`, so that PEFT can run them.

PEFT does that itself for a few families, and for the plainest adapters. This is for the rest. Only
models that are run for a check use it: the merge adds each expert's own factors, so a fault here
and a fault there cannot hide each other.
"""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, replace

import torch

from weightship.model.architecture import Architecture
from weightship.model.lora.adapter import LINEAR_FACTORS, LORA_A, LORA_B, PATTERN_FIELDS, Adapter
from weightship.model.lora.config import peft_config
from weightship.model.lora.edits import ADAPTABLE_LAYERS
from weightship.model.lora.single_experts import Slot, slot_of
from weightship.tensors.lazy import Observer, Reader, Tensor


def needs_packing(adapter: Adapter, architecture: Architecture) -> bool:
    """Tells whether the adapter has factors for experts or routers that PEFT cannot load.

    PEFT needs a family that it knows, factors for each projection of each expert of a fused tensor,
    one rank and alpha for all, and no dropout.
    """
    from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers

    slots = _slots(adapter, architecture)
    if not slots:
        return False
    covered: Counter[str] = Counter()
    for slot in slots.values():
        covered[slot.target] += slot.outputs * slot.inputs
    is_whole = all(size == math.prod(architecture.shapes[name]) for name, size in covered.items())
    if not is_whole or any(map(adapter.config.get, ("lora_dropout", *PATTERN_FIELDS))):
        return True
    config = peft_config(adapter)
    try:
        convert_peft_config_for_transformers(config, architecture.skeleton, None)
    except ValueError:
        return True
    return not config.target_parameters


def packed(adapter: Adapter, architecture: Architecture) -> Adapter:
    """Returns an adapter with the same updates that PEFT can load, which is usually `adapter`."""
    if not needs_packing(adapter, architecture):
        return adapter
    slots, unweighted = _slots(adapter, architecture), replace(adapter, weight=1.0)
    by_target: dict[str, dict[str, Slot]] = defaultdict(dict)
    for module, slot in slots.items():
        by_target[slot.target][module] = slot
    moved = {module + suffix for module in slots for suffix in LINEAR_FACTORS}
    tensors = {key: tensor for key, tensor in adapter.tensors.items() if key not in moved}
    others = replace(adapter, tensors=tensors).adapted()
    ranks = {module: adapter.rank(module) for module in others}
    scales = {module: unweighted.scale(module) for module in others}
    for target, own in by_target.items():
        module = _wrapper_name(architecture, target, set(by_target))
        down, up, ranks[target] = _packed_factors(unweighted, own, architecture.shapes[target])
        tensors |= {module + LORA_A: down, module + LORA_B: up}
        scales[target] = 1.0
    config = {
        **adapter.config,
        **dict.fromkeys(("exclude_modules", "layers_to_transform", "layers_pattern")),
        "target_modules": others,
        "target_parameters": list(by_target),
        "rank_pattern": ranks,
        "alpha_pattern": {name: scales[name] * rank for name, rank in ranks.items()},
        "use_rslora": False,
        "lora_dropout": 0.0,
    }
    return replace(adapter, config=config, tensors=tensors)


def _slots(adapter: Adapter, architecture: Architecture) -> dict[str, Slot]:
    """Returns the place of each adapted module that was a linear layer, and now is none.

    Those are single experts' projections, and routers that have become a bare matrix.
    """
    slots = {}
    for module in adapter.modules(LORA_A) if adapter.is_lora else ():
        shape = architecture.shapes.get(f"{module}.weight", ())
        is_bare = len(shape) == 2 and not isinstance(architecture.modules[module], ADAPTABLE_LAYERS)
        if is_bare and not adapter.config.get("target_parameters"):
            slots[module] = Slot(f"{module}.weight", 0, 0, shape[0], shape[1], is_transposed=False)
        elif slot := slot_of(architecture, module):
            slots[module] = slot
    return slots


def _wrapper_name(architecture: Architecture, target: str, targets: set[str]) -> str:
    """Returns the name of PEFT's layer for `target`, which later parameters' layers enclose."""
    owner = target.rpartition(".")[0]
    names = [f"{owner}.{n}" for n, _ in architecture.modules[owner].named_parameters(recurse=False)]
    return owner + ".base_layer" * len(targets.intersection(names[names.index(target) + 1 :]))


def _packed_factors(
    adapter: Adapter, slots: dict[str, Slot], shape: tuple[int, ...]
) -> tuple[Tensor, Tensor, int]:
    """Returns PEFT's A and B for a parameter of `shape`, and their rank. B includes the scales.

    The projections of one expert take turns in the rank. An expert owns neighbouring rows of A, and
    every `count`-th column of B.
    """
    count, some = shape[0] if len(shape) == 3 else 1, next(iter(slots.values()))
    width = max(map(adapter.rank, slots))
    firsts = sorted({slot.first for slot in slots.values()})
    rank = width * len(firsts)
    downs, ups = [], []
    for module, slot in slots.items():
        turn = width * firsts.index(slot.first)
        down, up = (adapter.tensors[module + suffix] for suffix in LINEAR_FACTORS)
        downs.append((down, 1.0, slot.expert * rank + turn, 0, 1))
        ups.append((up, adapter.scale(module), slot.first, turn * count + slot.expert, count))
    outputs = math.prod(shape[-2:]) // some.inputs
    return (
        _Scattered((count * rank, some.inputs), "float32", tuple(downs)),
        _Scattered((outputs, count * rank), "float32", tuple(ups)),
        rank,
    )


@dataclass(frozen=True)
class _Scattered(Tensor):
    """A matrix of zeros with smaller matrices written into it.

    Attributes:
        pieces: Each is a matrix, a factor on it, its first row and column, and its columns' step.
    """

    pieces: tuple[tuple[Tensor, float, int, int, int], ...]

    def reader(self, on_read: Observer | None = None) -> Reader:
        """Puts the whole matrix together, and returns a reader that holds it in memory."""
        whole = torch.zeros(self.shape)
        for piece, factor, row, column, step in self.pieces:
            height, width = piece.shape
            place = whole[row : row + height, column::step][:, :width]
            place.copy_(factor * piece.load(on_read).float())
        return lambda start, stop: whole.view(-1)[start:stop]
