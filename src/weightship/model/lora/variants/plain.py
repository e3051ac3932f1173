"""Plain LoRA on the weight of a Linear, GPT-2's Conv1D, an embedding or a convolution."""

import math
from collections.abc import Iterator
from functools import partial

from weightship.errors import InputError
from weightship.model.lora.adapter import EMBEDDING_FACTORS, FACTORS, LINEAR_FACTORS, Adapter
from weightship.model.lora.arithmetic import plus_product
from weightship.model.lora.edits import LORA, Edit, Layers, required_tensor
from weightship.model.lora.variants.parameters import adapted_parameter
from weightship.tensors.views import transposed, window


def edits(adapter: Adapter, layers: Layers) -> Iterator[Edit]:
    """Yields an edit that adds `scale * B @ A` to the weight of each layer that the adapter adapts.

    Factors are skipped if they belong to `target_parameters`, or if the base has no weight of two
    or more dimensions for their layer.

    Raises:
        InputError: A factor is missing or has the wrong shape, or the layer is a grouped
            convolution.
    """
    for module in adapter.modules(*FACTORS):
        target = layers.find(f"{module}.weight")
        if target is None or adapted_parameter(adapter, layers, module):
            continue
        shape, rank = layers.shape(target), adapter.rank(module)
        if len(shape) < 2:
            continue
        if getattr(layers.layer(target), "groups", 1) != 1:
            raise InputError(
                f"{adapter.label} adapts {module}, a grouped convolution, which cannot be merged."
                "\nRelease the adapter itself with lora.merge: false."
            )
        is_embedding = any(module + suffix in adapter.tensors for suffix in EMBEDDING_FACTORS)
        suffixes = EMBEDDING_FACTORS if is_embedding else LINEAR_FACTORS
        down_key, up_key = (module + suffix for suffix in suffixes)
        if layers.is_transposed(target):
            left = transposed(required_tensor(adapter, down_key, (rank, shape[0])))
            right = transposed(required_tensor(adapter, up_key, (shape[1], rank)))
        else:
            # For a convolution, A has its kernel and B has a kernel of one.
            down = required_tensor(adapter, down_key, (rank, *shape[1:]))
            up = required_tensor(adapter, up_key, (shape[0], rank, *(1 for _ in shape[2:])))
            left, right = window(up, (shape[0], rank)), window(down, (rank, math.prod(shape[1:])))
        apply = partial(plus_product, left=left, right=right, scale=adapter.scale(module))
        yield Edit(target, (down_key, up_key), LORA, apply)
