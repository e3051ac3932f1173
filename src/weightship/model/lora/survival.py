"""How much of an update is left after rounding to the serving dtype."""

import math
from collections.abc import Iterable

import torch

from weightship.model.lora.merge import Update
from weightship.tensors.compare import same_values
from weightship.tensors.dtypes import PLAIN_FLOATS, torch_dtype

_SAMPLES = 4
_SAMPLE_ELEMENTS = 1 << 13


def surviving_share(updates: Iterable[Update]) -> float:
    """One minus the rounding error's energy over the update's, estimated on sampled rows."""
    update_energy = error_energy = 0.0
    for update in updates:
        if update.dtype not in PLAIN_FLOATS or not update.after.numel:
            continue
        before, after, total = update.before.reader(), update.after.reader(), update.after.numel
        size = min(_SAMPLE_ELEMENTS, math.ceil(total / _SAMPLES))
        # Not `slice_bounds`: here each slice stands for the quarter of the tensor that it starts.
        for start in range(0, total, math.ceil(total / _SAMPLES)):
            stop = min(start + size, total)
            exact = after(start, stop).float()
            weight = total / (_SAMPLES * size)
            change = _energy(exact - before(start, stop).float())
            if not change:
                continue  # A saved copy of the base's tensor, or rows that training never met.
            update_energy += weight * change
            error = exact.to(torch_dtype(update.dtype)).float() - exact
            # An overflow is reported by name when the tensor is written.
            error_energy += weight * _energy(error.nan_to_num(0.0, 0.0, 0.0))
    return max(0.0, 1.0 - error_energy / update_energy) if update_energy > 0 else 1.0


def changes_anything(updates: Iterable[Update]) -> bool:
    """Stops at the first tile that differs, which is as a rule the first."""
    return not all(same_values(update.before, update.after) for update in updates)


def _energy(values: torch.Tensor) -> float:
    return float(values.double().square().sum())
