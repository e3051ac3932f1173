"""Whether an adapter's update is in a model's weights already."""

import math
from dataclasses import dataclass

from weightship.model.architecture import architecture_of
from weightship.model.lora.adapter import Adapter
from weightship.model.lora.edits import Layers
from weightship.model.lora.variants import layers
from weightship.model.model import Model
from weightship.model.runtime import runtime_tensors
from weightship.tensors.compare import names_to_sample, sample
from weightship.tensors.dtypes import PLAIN_FLOATS

# Training leans towards the weights: an unmerged LoRA on SmolLM2 showed in them 0.28 times.
_BELOW, _ABOVE = 0.25, 0.5
_STANDARD_ERRORS = 4
# Without the base, the weights themselves are the noise, and it takes more to average them out.
_SLICE_WITHOUT_BASE = 1 << 16
_SLICE_WITH_BASE = 1 << 12


@dataclass(frozen=True)
class Presence:
    """How many times the weights hold the update, by least squares, with the standard error."""

    times: float
    error: float

    def is_about(self, times: int) -> bool:
        is_sharp = _STANDARD_ERRORS * self.error < 1
        return is_sharp and -max(_BELOW, 2 * self.error) < self.times - times < _ABOVE


def presence_of(adapter: Adapter, model: Model, base: Model | None = None) -> Presence:
    """With `base`, in what the model differs from it; that is far surer than the weights alone."""
    weights = runtime_tensors(model)
    before = runtime_tensors(base) if base else weights
    edits = {
        edit.target: edit
        for edit in layers.edits(adapter, Layers(architecture_of(model), model.tensors))
        if edit.target in weights.keys() & before.keys()
        and before[edit.target].shape == weights[edit.target].shape
        and before[edit.target].dtype in PLAIN_FLOATS
    }
    size = _SLICE_WITH_BASE if base else _SLICE_WITHOUT_BASE
    product = energy = variance = 0.0
    for name in names_to_sample({name: (weights[name], before[name]) for name in edits}):
        values = sample(weights[name], size)
        update = sample(edits[name].apply(weights[name]), size) - values
        found = values - sample(before[name], size) if base else values
        product += float(found @ update)
        energy += float(update @ update)
        variance += float(found.square().mean() * (update @ update))
    return (
        Presence(product / energy, math.sqrt(variance) / energy)
        if energy
        else Presence(0, math.inf)
    )
