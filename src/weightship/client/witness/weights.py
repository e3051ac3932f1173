"""The weights of a running model, with an adapter's update apart from the weight that it updates.

An update is measured, not derived: a float32 twin of PEFT's own layer is run on one-hot inputs.
The recorder reads the trained model this way, and the check reads the release.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from .wrappers import (
    copied,
    dequantised,
    four_bit_state,
    int8_scales,
    is_quantised,
    unwrapped,
    whole,
)

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
# The float32 twin of a larger layer, such as an embedding, might not fit beside a training.
_MAX_ELEMENTS_ON_DEVICE = 1 << 28

# Takes the row and the column of each element that is wanted.
Sampler = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Weight:
    """A tensor as a matrix: its first axis gives the rows, and all others the columns.

    Attributes:
        name: As the model without PEFT has it.
        module: The plain module that holds it.
        layer: PEFT's layer around that module, if there is one.
    """

    name: str
    shape: tuple[int, ...]
    base: Sampler
    is_trained: bool
    module: Any
    update: Sampler | None = None
    layer: Any = None

    @property
    def width(self) -> int:
        return math.prod(self.shape[1:])


def weights_of(module: Any, prefix: str = "") -> Iterator[Weight]:
    """Every rank must go through all of these, and each is readable only until the next."""
    with unwrapped(module) as inner:
        children = inner._modules
        if "token_adapter" in children:
            yield from weights_of(inner.token_adapter, prefix)
        elif "modules_to_save" in children:
            names = [] if inner.disable_adapters else inner.active_adapters
            copies = [inner.modules_to_save[n] for n in names if n in inner.modules_to_save]
            yield from weights_of(copies[0] if copies else inner.original_module, prefix)
        elif "base_layer" in children:
            yield from _adapted(copied(inner, lambda _, tensor: whole(tensor)), prefix)
        else:
            yield from _plain(inner, prefix)


def is_transposed(module: Any) -> bool:
    """GPT-2's Conv1D stores (inputs, outputs), also where bitsandbytes has replaced it."""
    return getattr(module, "source_cls", type(module)).__name__ == "Conv1D"


def _plain(module: Any, prefix: str) -> Iterator[Weight]:
    skipped = module._non_persistent_buffers_set
    for key, tensor in (*module._parameters.items(), *module._buffers.items()):
        if key == "weight" and is_quantised(module):
            shape = (module.out_features, module.in_features)[:: -1 if is_transposed(module) else 1]
            yield Weight(prefix + key, shape, functools.partial(_decoded, module), False, module)
        elif tensor is not None and tensor.is_floating_point() and key not in skipped:
            is_trained = tensor.requires_grad or key in module._buffers
            sampler = functools.partial(_elements, whole(tensor))
            yield Weight(prefix + key, tuple(tensor.shape), sampler, is_trained, module)
    for key, child in module._modules.items():
        if child is not None:
            yield from weights_of(child, f"{prefix}{key}.")


def _elements(tensor: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    matrix = tensor if tensor.ndim == 2 else tensor.reshape(len(tensor) if tensor.ndim else 1, -1)
    distinct, order = rows.to(tensor.device).unique(return_inverse=True)
    # Not by indexing: a weight that stays on disk can give rows without being read whole.
    picked = functional.embedding(distinct, matrix)
    return picked[order, columns.to(tensor.device)].to("cpu", torch.float32)


def _decoded(module: Any, rows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    weight = dequantised(module)
    return _elements(weight.T if is_transposed(module) else weight, rows, columns)


def _adapted(layer: Any, prefix: str) -> Iterator[Weight]:
    updates: dict[str, Sampler] = {}
    if hasattr(layer, "parameter_name"):
        inner = layer
        while hasattr(inner, "parameter_name"):
            key = inner.parameter_name
            updates[key] = functools.partial(_parameter_update, inner, updates.get(key))
            inner = inner.base_layer
    else:
        updates["weight"] = functools.partial(_weight_update, layer)
        if any(getattr(layer, "lora_bias", {}).values()):
            updates["bias"] = functools.partial(_bias_update, layer)
    for found in _plain(layer.get_base_layer(), prefix):
        update = updates.get(found.name.removeprefix(prefix))
        yield replace(found, update=update, layer=layer) if update else found


def _parameter_update(
    layer: Any, earlier: Sampler | None, rows: torch.Tensor, columns: torch.Tensor
) -> torch.Tensor:
    """A raw parameter, such as a stack of experts, has no forward pass, so PEFT is asked."""
    twin = _in_float32(layer, only=layer.get_param())
    total = earlier(rows, columns) if earlier else torch.zeros(len(rows))
    for name in () if twin.merged or twin.disable_adapters else twin.active_adapters:
        if name in twin.lora_A:
            total += _elements(twin.get_delta_weight(name), rows, columns)
    return total


def _weight_update(layer: Any, rows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    module = layer.get_base_layer()
    if is_transposed(module) or isinstance(module, nn.Embedding):
        rows, columns = columns, rows
    distinct, order = columns.unique(return_inverse=True)
    outputs = _added_outputs(layer, distinct)
    return (outputs[1:] - outputs[0])[order, rows]


def _bias_update(layer: Any, rows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    return _added_outputs(layer, rows[:0])[0, rows]


def _added_outputs(layer: Any, places: torch.Tensor) -> torch.Tensor:
    """What the adapter adds to the outputs: for no input, and then for a one at each place."""
    twin = _in_float32(layer)
    module = twin.get_base_layer()
    device = module.weight.device
    if isinstance(module, nn.Embedding):
        ids = places[None].to(device)
        added = (twin(ids) - module(ids))[0] / getattr(module, "embed_scale", 1.0)
        return torch.cat([torch.zeros_like(added[:1]), added]).cpu()
    shape = module.weight.shape[:1] if is_transposed(module) else module.weight.shape[1:]
    inputs = torch.zeros(1 + len(places), *shape, dtype=torch.float32)
    inputs.view(len(inputs), -1)[torch.arange(1, len(inputs)), places] = 1.0
    if isinstance(module, _CONVOLUTIONS):
        inputs = torch.cat([inputs] * module.groups, dim=1)
    inputs = inputs.to(device)
    return (twin(inputs) - module(inputs)).flatten(1).cpu()


def _in_float32(layer: Any, only: torch.Tensor | None = None) -> Any:
    """The layer's twin. With `only`, the tensors of the base are mere placeholders."""
    module = layer.get_base_layer()
    largest = max(parameter.numel() for parameter in module.parameters())
    device = "cpu" if largest > _MAX_ELEMENTS_ON_DEVICE else None
    of_base = {id(each) for each in module.modules()} if only is not None else ()

    def convert(holder: Any, tensor: torch.Tensor) -> torch.Tensor:
        if id(holder) in of_base:
            return torch.empty(0, dtype=torch.float32, device=device or tensor.device)
        is_packed = is_quantised(holder) and tensor is holder._parameters.get("weight")
        if is_packed or not tensor.is_floating_point():
            return tensor
        return tensor.detach().to(device).to(torch.float32)

    twin = copied(layer, convert)
    if is_quantised(module):
        twin.base_layer = _as_plain(module, twin.base_layer.bias, device)
    for each in twin.modules():
        if isinstance(each, _CONVOLUTIONS):  # So that an input as large as the kernel reads it.
            each.padding, each.padding_mode = (0,) * len(each.stride), "zeros"
            each.dilation = (1,) * len(each.stride)
    return twin


def _as_plain(module: Any, bias: torch.Tensor | None, device: str | None) -> nn.Module:
    plain = nn.Linear(1, 1, device="meta")
    weight = dequantised(module).to(device).to(torch.float32)
    plain._parameters.update(weight=weight, bias=bias)  # type: ignore[call-overload]
    return plain


def scale_of(weight: Weight) -> float:
    """What LoRA multiplies its update by. It names a cause, and proves nothing."""
    scaling = getattr(weight.layer, "scaling", {})
    return sum(float(scaling[name]) for name in scaling if name in weight.layer.active_adapters)


def quantisation_of(weight: Weight) -> dict[str, Any] | None:
    """Says how a weight was quantised, fully enough to quantise the stored one in the same way."""
    if not (weight.name.endswith(".weight") and is_quantised(weight.module)):
        return None
    state = four_bit_state(weight.module)
    if state is None:
        # Each scale is an element of the weight as it was loaded, and so shows its dtype.
        scales = int8_scales(weight.module)
        is_bfloat16 = torch.equal(scales, scales.bfloat16().to(scales.dtype))
        return {
            "kind": "int8",
            "dtype": "bfloat16" if is_bfloat16 else "float16",
            "is_transposed": is_transposed(weight.module),
        }
    return {
        "kind": state.quant_type,
        "dtype": str(state.dtype).removeprefix("torch."),
        "block": state.blocksize,
        "table": state.code.tolist(),
        "scale_block": state.state2.blocksize if state.nested else None,
        "scale_table": state.state2.code.tolist() if state.nested else [],
        "is_transposed": is_transposed(weight.module),
    }
