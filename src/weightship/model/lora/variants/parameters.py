"""LoRA on raw parameters (`target_parameters`), such as the fused experts of a mixture."""

import re
from collections.abc import Iterator
from functools import partial

from weightship.errors import InputError
from weightship.model.lora.adapter import LINEAR_FACTORS, LORA_A, LORA_B, Adapter
from weightship.model.lora.arithmetic import plus_product
from weightship.model.lora.edits import LORA, Edit, Layers, required_tensor
from weightship.tensors.views import window


def edits(adapter: Adapter, layers: Layers) -> Iterator[Edit]:
    """Yields an edit that adds the low-rank update, for each adapted `target_parameters` entry.

    A parameter is skipped unless it is one matrix or a stack of experts. PEFT packs the factors of
    all experts into one A and one B, which are unpacked here as strided views.

    Raises:
        InputError: A factor is missing or has the wrong shape, or its orientation cannot be told.
    """
    for module in adapter.modules(*LINEAR_FACTORS):
        target = adapted_parameter(adapter, layers, module)
        if target is None or len(layers.shape(target)) not in (2, 3):
            continue
        *stack, height, width = layers.shape(target)
        count, rank = stack[0] if stack else 1, adapter.rank(target)
        down_key, up_key = module + LORA_A, module + LORA_B
        inputs_first = bool(stack) and _has_inputs_first(adapter, layers, target, down_key)
        inputs, outputs = (height, width) if inputs_first else (width, height)
        down = required_tensor(adapter, down_key, (count * rank, inputs))
        up = required_tensor(adapter, up_key, (outputs, count * rank))
        # An expert owns neighbouring rows of A, but every count-th column of B.
        if inputs_first:
            left = window(down, (count, inputs, rank), 0, (rank * inputs, 1, inputs))
            right = window(up, (count, rank, outputs), 0, (1, count, count * rank))
        else:
            left = window(up, (count, outputs, rank), 0, (1, count * rank, count))
            right = window(down, (count, rank, inputs))
        apply = partial(plus_product, left=left, right=right, scale=adapter.scale(target))
        yield Edit(target, (down_key, up_key), LORA, apply)


def adapted_parameter(adapter: Adapter, layers: Layers, module: str) -> str | None:
    """Returns the parameter in `target_parameters` that the LoRA factors of `module` update.

    The result is its full name, such as `layers.0.mlp.experts.down_proj`, or None if `module`
    adapts no such parameter. The factors' keys do not name it. PEFT wraps the module once for each
    targeted parameter, in the module's own order. So a `module` with no `.base_layer` means the
    last one, and each `.base_layer` goes one further back.
    """
    owner, depth = re.subn(r"\.base_layer(?=\.|$)", "", module)
    layer = layers.architecture.modules.get(owner)
    if layer is None:
        return None
    wanted = adapter.config.get("target_parameters") or ()
    names = [
        f"{owner}.{name}"
        for name, _ in layer.named_parameters(recurse=False)
        if any(f".{owner}.{name}".endswith(f".{suffix}") for suffix in wanted)
    ]
    return names[-1 - depth] if depth < len(names) else None


def _has_inputs_first(adapter: Adapter, layers: Layers, target: str, down_key: str) -> bool:
    """Tells whether PEFT read a stack of experts as (experts, in, out), and not (experts, out, in).

    That changed between PEFT's versions. The shape of `lora_A`, whose key is `down_key`, tells. If
    the matrices are square, the layer's `is_transposed` or the adapter's `peft_version` decides.

    Raises:
        InputError: The matrices are square, and the version does not tell.
    """
    _, height, width = layers.shape(target)
    if height != width:
        return down_key in adapter.tensors and adapter.tensors[down_key].shape[-1:] == (height,)
    if getattr(layers.layer(target), "is_transposed", False):
        return True
    version = tuple(map(int, re.findall(r"\d+", str(adapter.config.get("peft_version")))[:3]))
    if not version or version == (0, 19, 0):
        raise InputError(
            f"{adapter.label}: {target} is square, and the adapter's peft_version does not tell "
            "which way its update lies.\nSave the adapter again with the PEFT that trained it, "
            "or merge it there."
        )
    return version < (0, 19)
