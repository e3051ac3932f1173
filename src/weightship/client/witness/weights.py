"""The weights of a running model, with an adapter's update apart from the weight that it updates.

An update is measured, not derived: a float32 twin of PEFT's own layer is run on known inputs.
The recorder reads the trained model this way, and the check reads the release.
"""

import collections
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from .sketch import RowSums, column_factors
from .wrappers import (
    copy_module,
    dequantise,
    four_bit_state,
    gather_tensor,
    int8_scales,
    is_quantised,
    unwrapped,
)

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
# The float32 twin of a larger layer, such as an embedding, might not fit beside a training.
_MAX_ELEMENTS_ON_DEVICE = 1 << 28
_EMBEDDING_TILE_ELEMENTS = 1 << 24

# Takes the row and the column of each element that is wanted.
Sampler = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Update:
    """What an adapter adds to a weight, as two functions that spare building the whole of it.

    Attributes:
        at: Returns the update's elements at the given rows and columns.
        times: Multiplies the update, laid out as `Weight.matrix`, by a few columns.
    """

    at: Sampler
    times: Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Weight:
    """A model's tensor, seen as a matrix: its first axis gives the rows, all others the columns.

    Attributes:
        name: The tensor's name in the model without PEFT.
        shape: Its shape, as it is when not quantised.
        values: Returns the whole tensor, without the update.
        is_trained: Whether training may change it: it requires a gradient, or is a buffer.
        module: The plain module that holds it.
        update: What an adapter adds to it, if anything.
        layer: PEFT's layer around that module, if there is an update.
    """

    name: str
    shape: tuple[int, ...]
    values: Callable[[], torch.Tensor]
    is_trained: bool
    module: Any
    update: Update | None = None
    layer: Any = None

    @property
    def width(self) -> int:
        """Returns the number of columns: the product of all axes but the first."""
        return math.prod(self.shape[1:])

    @property
    def is_input_first(self) -> bool:
        """Tells whether this is a matrix stored as (inputs, outputs), as in GPT-2's Conv1D."""
        return is_transposed(self.module) and len(self.shape) == 2

    @property
    def row_length(self) -> int:
        """Returns the length of a row when `matrix` lays the weight out with a row per output.

        That is the number of inputs to one output, or 1 for a vector.
        """
        if self.is_input_first:
            return self.shape[0]
        is_stack = len(self.shape) > 2 and not isinstance(self.module, _CONVOLUTIONS)
        return self.shape[-1] if is_stack else self.width

    def base(self, rows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
        """Returns the weight's elements at each (row, column) pair, as float32.

        An adapter's update is not included.
        """
        return _elements(self.values(), rows, columns)

    def matrix(self) -> torch.Tensor:
        """Returns the weight as a matrix with a row for each output.

        GPT-2's Conv1D is transposed, and stacked experts come one below the other. An adapter's
        update is not included.
        """
        values = self.values()
        return values.T if self.is_input_first else values.reshape(-1, self.row_length)

    def with_update(self, sums: RowSums) -> RowSums:
        """Adds an adapter's update to `sums`, the randomly weighted sums of this weight's rows.

        Returns the new sums, or `sums` itself if the weight has no update. The sums of squares stay
        those of the base weight.
        """
        if self.update is None:
            return sums
        added = self.update.times(column_factors(self.row_length))
        return replace(sums, products=sums.products + added)


def weights_of(module: Any, prefix: str = "") -> Iterator[Weight]:
    """Yields each float or quantised weight in a module, with any adapter's update beside it.

    Buffers count as weights, unless they are non-persistent. Under FSDP, every rank must iterate to
    the end, and each weight is readable only until the next one is yielded.
    """
    with unwrapped(module) as inner:
        children = inner._modules
        if "token_adapter" in children:
            yield from weights_of(inner.token_adapter, prefix)
        elif "modules_to_save" in children:
            yield from weights_of(
                _running_copy(inner, "modules_to_save", "original_module"), prefix
            )
        elif "ln_tuning_layers" in children and not inner.merged:
            yield from weights_of(_running_copy(inner, "ln_tuning_layers", "base_layer"), prefix)
        elif "ln_tuning_layers" in children:
            yield from weights_of(inner.base_layer, prefix)
        elif "base_layer" in children:
            yield from _adapted_weights(
                copy_module(inner, lambda _, tensor: gather_tensor(tensor)), prefix
            )
        else:
            yield from _plain_weights(inner, prefix)


def _running_copy(wrapper: Any, copies: str, original: str) -> Any:
    """Returns the module that runs in a PEFT wrapper which trains whole copies of a module.

    `copies` and `original` name the wrapper's children.
    """
    names = [] if wrapper.disable_adapters else wrapper.active_adapters
    trained = wrapper._modules[copies]
    return next((trained[name] for name in names if name in trained), wrapper._modules[original])


def _is_additive(layer: Any) -> bool:
    """Tells whether a PEFT layer is LoRA's or that of trainable tokens, which leave the bias alone.

    Other methods may also scale or rotate the weight and the bias.
    """
    return hasattr(layer, "lora_A") or hasattr(layer, "trainable_tokens_delta")


def is_rescaled(weight: Weight) -> bool:
    """Tells whether a weight's update may depend on the weight itself, as DoRA's and OFT's do."""
    is_dora = bool(getattr(weight.layer, "lora_magnitude_vector", None))
    return is_dora or not _is_additive(weight.layer)


def is_transposed(module: Any) -> bool:
    """Tells whether a module is GPT-2's Conv1D, which stores its weight as (inputs, outputs).

    A bitsandbytes layer that has replaced a Conv1D counts too.
    """
    return getattr(module, "source_cls", type(module)).__name__ == "Conv1D"


def _plain_weights(module: Any, prefix: str) -> Iterator[Weight]:
    """Yields the float or quantised weights of a non-PEFT module, and then those of its children.

    Buffers count as weights, unless they are non-persistent.
    """
    skipped = module._non_persistent_buffers_set
    for key, tensor in (*module._parameters.items(), *module._buffers.items()):
        if key == "weight" and is_quantised(module):
            shape = (module.out_features, module.in_features)[:: -1 if is_transposed(module) else 1]
            decoded = functools.cache(functools.partial(_decode_weight, module))
            yield Weight(prefix + key, shape, decoded, False, module)
        elif tensor is not None and tensor.is_floating_point() and key not in skipped:
            is_trained = tensor.requires_grad or key in module._buffers
            yield Weight(
                prefix + key, tuple(tensor.shape), gather_tensor(tensor).detach, is_trained, module
            )
    for key, child in module._modules.items():
        if child is not None:
            yield from weights_of(child, f"{prefix}{key}.")


def _elements(tensor: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """Returns a tensor's elements at pairs of a row and a column, as float32 on the CPU.

    The tensor's first axis gives the rows, and its other axes, flattened, give the columns.
    """
    matrix = tensor if tensor.ndim == 2 else tensor.reshape(len(tensor) if tensor.ndim else 1, -1)
    distinct, order = rows.to(tensor.device).unique(return_inverse=True)
    # Not by indexing: a weight that stays on disk can give rows without being read whole.
    picked = functional.embedding(distinct, matrix)
    return picked[order, columns.to(tensor.device)].to("cpu", torch.float32)


def _decode_weight(module: Any) -> torch.Tensor:
    """Dequantises a module's weight, into the layout that it had before quantisation."""
    weight = dequantise(module)
    return weight.T if is_transposed(module) else weight


def _adapted_weights(layer: Any, prefix: str) -> Iterator[Weight]:
    """Yields the weights of a PEFT layer's base module, each with the layer's update to it."""
    updates: dict[str, Update] = {}
    if hasattr(layer, "parameter_name"):
        wrappers, inner = collections.defaultdict(list), layer
        while hasattr(inner, "parameter_name"):
            wrappers[inner.parameter_name].append(inner)
            inner = inner.base_layer
        updates = {key: _parameter_update(each) for key, each in wrappers.items()}
    else:
        updates["weight"] = Update(
            functools.partial(_weight_update, layer), functools.partial(_update_times, layer)
        )
        if any(getattr(layer, "lora_bias", {}).values()) or not _is_additive(layer):
            updates["bias"] = Update(
                lambda rows, _: _bias_update(layer)[rows],
                lambda columns: _bias_update(layer)[:, None] * columns,
            )
    for found in _plain_weights(layer.get_base_layer(), prefix):
        update = updates.get(found.name.removeprefix(prefix))
        yield replace(found, update=update, layer=layer) if update else found


def _parameter_update(wrappers: list[Any]) -> Update:
    """Returns the update that PEFT's wrappers add to a raw parameter, such as a stack of experts.

    Such a parameter has no forward pass to measure, so the update is PEFT's own `get_delta_weight`.
    """

    def deltas() -> Iterator[torch.Tensor]:
        """Yields the update of each active, unmerged LoRA on the parameter, in float32."""
        for layer in wrappers:
            twin = _float32_twin(layer, only=layer.get_param())
            for name in () if twin.merged or twin.disable_adapters else twin.active_adapters:
                if name in twin.lora_A:
                    yield twin.get_delta_weight(name)

    def at(rows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
        """Returns the summed LoRA updates' elements at each (row, column) pair."""
        return sum((_elements(delta, rows, columns) for delta in deltas()), torch.zeros(len(rows)))

    def times(columns: torch.Tensor) -> torch.Tensor:
        """Returns the summed LoRA updates times `columns`, with stacked experts' rows in turn."""
        products = ((delta @ columns.to(delta)).flatten(0, -2).cpu() for delta in deltas())
        return sum(products, columns.new_zeros(()))

    return Update(at, times)


def _weight_update(layer: Any, rows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """Returns what a PEFT layer's adapter adds to its weight, at each (row, column) pair.

    It measures this by running the layer. A one-hot input gives a column of the update, and for an
    embedding, a token id gives a row.
    """
    module = layer.get_base_layer()
    if isinstance(module, nn.Embedding):
        distinct, order = rows.unique(return_inverse=True)
        return _added_rows(_float32_twin(layer), distinct).cpu()[order, columns]
    if is_transposed(module):
        rows, columns = columns, rows
    distinct, order = columns.unique(return_inverse=True)
    twin = _float32_twin(layer)
    one_hots = functional.one_hot(distinct, math.prod(_input_shape(twin))).float()
    outputs = _added_outputs(twin, one_hots)
    return (outputs[1:] - outputs[0])[order, rows]


def _update_times(layer: Any, columns: torch.Tensor) -> torch.Tensor:
    """Returns `update @ columns`, where `update` is what a PEFT layer's adapter adds to its weight.

    It runs the layer, and never builds the whole update. The result has a row for each output, or
    for an embedding, for each token.
    """
    twin = _float32_twin(layer)
    module = twin.get_base_layer()
    if not isinstance(module, nn.Embedding):
        outputs = _added_outputs(twin, columns.T)
        return (outputs[1:] - outputs[0]).T
    height, width = module.weight.shape
    ids = torch.tensor(trained_tokens(layer) or range(height), device="cpu")
    products = columns.new_zeros(height, columns.shape[1])
    for some in ids.split(max(_EMBEDDING_TILE_ELEMENTS // width, 1)):
        added = _added_rows(twin, some)
        products[some] = (added @ columns.to(added)).cpu()
    return products


def _bias_update(layer: Any) -> torch.Tensor:
    """Measures what a PEFT layer adds to the bias, which is what it adds for an input of zeros."""
    twin = _float32_twin(layer)
    return _added_outputs(twin, torch.zeros(0, math.prod(_input_shape(twin))).float())[0]


def trained_tokens(layer: Any) -> list[int]:
    """Lists the ids that PEFT's `trainable_token_indices` gave this layer, if any."""
    return [index for ids in getattr(layer, "token_indices", {}).values() for index in ids]


def _added_rows(twin: Any, ids: torch.Tensor) -> torch.Tensor:
    """Returns what the adapter adds to the rows `ids` of `twin`, a copy of a PEFT embedding."""
    module = twin.get_base_layer()
    ids = ids[None].to(module.weight.device)
    return (twin(ids) - module(ids))[0] / getattr(module, "embed_scale", 1.0)


def _added_outputs(twin: Any, flat_inputs: torch.Tensor) -> torch.Tensor:
    """Returns what the adapter adds to the outputs of `twin`, a float32 copy of a PEFT layer.

    The first row is for an input of zeros, and then comes one for each row of `flat_inputs`.
    """
    module = twin.get_base_layer()
    inputs = functional.pad(flat_inputs, (0, 0, 1, 0)).reshape(-1, *_input_shape(twin))
    if isinstance(module, _CONVOLUTIONS):
        inputs = torch.cat([inputs] * module.groups, dim=1)
    inputs = inputs.to(module.weight.device)
    return (twin(inputs) - module(inputs)).flatten(1).cpu()


def _input_shape(layer: Any) -> torch.Size:
    """Returns the shape of an input that has one element per column of a PEFT layer's weight.

    That is `(in_features,)` for a linear layer, and the channels and kernel size for a convolution.
    """
    module = layer.get_base_layer()
    return module.weight.shape[:1] if is_transposed(module) else module.weight.shape[1:]


def _float32_twin(layer: Any, only: torch.Tensor | None = None) -> Any:
    """Returns a dequantised float32 copy of a PEFT layer, on which to measure its adapter's update.

    Its convolutions have no padding or dilation. If `only` is not None, just the adapter's tensors
    are copied, and the base module's are left empty.
    """
    module = layer.get_base_layer()
    largest = max(parameter.numel() for parameter in module.parameters())
    device = "cpu" if largest > _MAX_ELEMENTS_ON_DEVICE else None
    of_base = {id(each) for each in module.modules()} if only is not None else ()

    def convert(holder: Any, tensor: torch.Tensor) -> torch.Tensor:
        """Returns the copied layer's version of `tensor`, which the module `holder` owns.

        That is in float32, unless it is quantised or not a float. With `only`, a tensor of the base
        module becomes an empty one.
        """
        if id(holder) in of_base:
            return torch.empty(0, dtype=torch.float32, device=device or tensor.device)
        is_packed = is_quantised(holder) and tensor is holder._parameters.get("weight")
        if is_packed or not tensor.is_floating_point():
            return tensor
        if holder is module and not _is_additive(layer):  # Its forward pass may write to it.
            own = torch.empty(tensor.shape, dtype=torch.float32, device=device or tensor.device)
            return own.copy_(tensor.detach())
        return tensor.detach().to(device).to(torch.float32)

    twin = copy_module(layer, convert)
    if "dtype" in vars(twin):  # AdaMSS remembers the base's, and casts its inputs to that.
        twin.dtype = torch.float32
    if is_quantised(module):
        twin.base_layer = _as_plain_linear(module, twin.base_layer.bias, device)
    for each in twin.modules():
        if isinstance(each, _CONVOLUTIONS):  # So that an input as large as the kernel reads it.
            each.padding, each.padding_mode = (0,) * len(each.stride), "zeros"
            each.dilation = (1,) * len(each.stride)
    return twin


def _as_plain_linear(module: Any, bias: torch.Tensor | None, device: str | None) -> nn.Module:
    """Returns a plain Linear that holds a quantised module's weight, dequantised to float32."""
    plain = nn.Linear(1, 1, device="meta")
    weight = dequantise(module).to(device).to(torch.float32)
    plain._parameters.update(weight=weight, bias=bias)  # type: ignore[call-overload]
    return plain


def lora_scale_of(weight: Weight) -> float:
    """Returns the sum of the LoRA scales of the active adapters on `weight`, or 0 for none."""
    scaling = getattr(weight.layer, "scaling", None)
    scaling = scaling if isinstance(scaling, dict) else {}
    return sum(float(scaling[name]) for name in scaling if name in weight.layer.active_adapters)


def quantisation_of(weight: Weight) -> dict[str, Any] | None:
    """Describes how a weight was quantised, or returns None if it was not.

    The description is full enough to quantise the stored weight in the same way.
    """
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
