"""DoRA: after the low-rank update, each output unit's weights are scaled to a learnt norm."""

from collections.abc import Iterator
from functools import partial

from weightship.errors import InputError
from weightship.model.lora.adapter import FACTORS, Adapter
from weightship.model.lora.arithmetic import Renormalised
from weightship.model.lora.edits import DORA, Edit, Layers, required_tensor
from weightship.tensors.lazy import Tensor


def edits(adapter: Adapter, layers: Layers) -> Iterator[Edit]:
    """Yields, for each weight that a DoRA adapts, an edit that rescales it to its learnt norms.

    Yields nothing unless the adapter sets `use_dora`. A layer that the base lacks is skipped.

    Raises:
        InputError: A magnitude vector is missing or has the wrong shape, or `lora_bias` is set too.
    """
    if not adapter.config.get("use_dora"):
        return
    if adapter.config.get("lora_bias"):
        raise InputError(f"{adapter.label} sets both use_dora and lora_bias, which PEFT refuses.")
    for module in adapter.modules(*FACTORS):
        if target := layers.find(f"{module}.weight"):
            shape, by_column = layers.shape(target), layers.is_transposed(target)
            units = shape[1 if by_column else 0]
            key = f"{module}.lora_magnitude_vector"
            expected = (1, units, *(1 for _ in shape[2:])) if len(shape) > 2 else (units,)
            lengths = required_tensor(adapter, key, expected)
            yield Edit(target, (key,), DORA, partial(_renormalised, lengths, by_column))


def _renormalised(lengths: Tensor, by_column: bool, weight: Tensor) -> Tensor:
    """Returns the weight with each row, or each column, lazily scaled to its norm in `lengths`."""
    return Renormalised(weight.shape, "float32", weight, lengths, by_column)
