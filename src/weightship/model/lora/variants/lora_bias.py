"""`lora_bias`: B has a bias of its own, which is added to the layer's at the same scale."""

from collections.abc import Iterator
from functools import partial

from weightship.errors import InputError
from weightship.model.lora.adapter import LORA_B, Adapter
from weightship.model.lora.arithmetic import ScaledSum
from weightship.model.lora.edits import Edit, Layers, required_tensor


def edits(adapter: Adapter, layers: Layers) -> Iterator[Edit]:
    """Yields, for each adapted layer, an edit that adds the scaled `lora_B.bias` to its bias.

    Yields nothing unless the adapter sets `lora_bias`. A layer that the base lacks is skipped.

    Raises:
        InputError: B's bias is missing or has the wrong shape, or the layer has no bias.
    """
    for module in adapter.modules(LORA_B) if adapter.config.get("lora_bias") else ():
        target, key = layers.find(f"{module}.bias"), f"{module}.lora_B.bias"
        if target:
            shape = layers.shape(target)
            addend, scale = required_tensor(adapter, key, shape), adapter.scale(module)
            apply = partial(ScaledSum, shape, "float32", addend=addend, scale=scale)
            yield Edit(target, (key,), "lora bias", apply)
        elif layers.find(f"{module}.weight"):
            raise InputError(
                f"{adapter.label} uses lora_bias, but {module} has no bias to merge it into.\n"
                "Release the adapter itself with lora.merge: false."
            )
