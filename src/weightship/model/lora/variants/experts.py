"""LoRA factors for each single expert, on a base whose files store the experts fused."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from weightship.errors import InputError
from weightship.model.lora.adapter import LINEAR_FACTORS, LORA_A, LORA_B, Adapter
from weightship.model.lora.arithmetic import plus_product
from weightship.model.lora.edits import LORA, Edit, Layers, required_tensor
from weightship.model.lora.single_experts import Slot, slot_of
from weightship.tensors.lazy import Tensor
from weightship.tensors.views import Joined, cast, transposed, window

# One projection's update: its place, then A, B and the scale.
_Update = tuple[Slot, Tensor, Tensor, float]


def edits(adapter: Adapter, layers: Layers) -> Iterator[Edit]:
    """Yields an edit for each fused tensor, which adds `scale * B @ A` to each adapted expert.

    An expert that the base stores as a tensor of its own is skipped: it is plain LoRA.

    Raises:
        InputError: A factor is missing or has the wrong shape, two modules name one projection, or
            the adapter is a DoRA or has `lora_bias`.
    """
    by_target: dict[str, dict[str, _Update]] = defaultdict(dict)
    for module in adapter.modules(*LINEAR_FACTORS):
        slot = None if layers.find(f"{module}.weight") else slot_of(layers.architecture, module)
        if slot is None:
            continue
        if adapter.config.get("use_dora") or adapter.config.get("lora_bias"):
            raise InputError(
                f"{adapter.label} uses DoRA or lora_bias on single experts, such as {module}. PEFT "
                "has no such layer for fused experts, so a merge could not be proven.\n"
                "Merge it with the library that trained it, and release that folder."
            )
        rank = adapter.rank(module)
        down = required_tensor(adapter, module + LORA_A, (rank, slot.inputs))
        up = required_tensor(adapter, module + LORA_B, (slot.outputs, rank))
        by_target[slot.target][module] = (slot, down, up, adapter.scale(module))
    for target, updates in by_target.items():
        if len({(slot.expert, slot.first) for slot, *_ in updates.values()}) < len(updates):
            raise InputError(f"{adapter.label} adapts an expert of {target} under two names.")
        keys = tuple(module + suffix for module in updates for suffix in LINEAR_FACTORS)
        yield Edit(target, keys, LORA, partial(_with_updates, list(updates.values())))


def _with_updates(updates: list[_Update], fused: Tensor) -> Tensor:
    """Returns the fused tensor in float32, lazily, with each update added in its place."""
    size, wide = fused.numel // fused.shape[0], cast(fused, "float32")
    parts, done = [], 0
    for slot, down, up, scale in sorted(updates, key=lambda each: (each[0].expert, each[0].first)):
        start = slot.expert * size + slot.first * slot.inputs
        left, right = (transposed(down), transposed(up)) if slot.is_transposed else (up, down)
        matrix = window(wide, (left.shape[0], right.shape[1]), start)
        parts += [window(wide, (start - done,), done), plus_product(matrix, left, right, scale)]
        done = start + matrix.numel
    parts.append(window(wide, (fused.numel - done,), done))
    return Joined(fused.shape, "float32", tuple(part for part in parts if part.numel))
