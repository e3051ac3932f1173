"""Builds the reference for an average of checkpoints, and for adapters combined by TIES or DARE.

Neither uses weightship's merge, which is under test; DARE shares only its seeds with it. Both
change a running model in place, and a streamed model's new weights are computed only when an
operation needs them.

- An average: a layer is linear in its weight, so the mean of the outputs of the checkpoints' PEFT
  layers is the output of their mean merged weight. Every other weight is replaced by its mean.
- TIES and DARE: PEFT's own updates are put together by PEFT's own functions.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from peft.tuners.lora import LoraLayer
from peft.tuners.lora.layer import ParamWrapper
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import merge_utils
from peft.utils.other import TrainableTokensWrapper

from weightship.checks.loaded_models import adapted_layers
from weightship.inference.on_disk import (
    OnDisk,
    WeightSession,
    on_disk,
    parts_of,
    read_values,
    source_of,
)
from weightship.model.lora.combining import layer_seed
from weightship.recipe.settings import Combine
from weightship.tensors.lazy import Observer, Reader, Tensor

# PEFT's functions hold a dozen copies of what they are given, so they get a piece at a time.
_PIECE_ELEMENTS = 1 << 17


def average_into_first(models: Sequence[Any]) -> None:
    """Changes `models[0]` in place, so that it computes as the average of all `models` would.

    Its PEFT layers return the mean of the outputs of all the models' layers, and its other weights
    become means. The other models must stay loaded.
    """
    first, session = models[0], WeightSession(is_loading=False)
    hooked = []
    for name, layer in adapted_layers(first).items():
        layers = [model.get_submodule(name) for model in models]
        if isinstance(layer, ParamWrapper):  # The experts around a raw parameter are not linear.
            for each in layers:
                _add_updates_to_parameters(each, session)
        elif isinstance(layer, BaseTunerLayer | TrainableTokensWrapper):
            layer.register_forward_hook(
                functools.partial(_mean_output, layers[1:]), with_kwargs=True
            )
            hooked.append(f"{name}.")
    for name, module in first.named_modules():
        if f"{name}.".startswith(tuple(hooked)) or ".lora_" in name:
            continue
        for key, own in [*module._parameters.items(), *module._buffers.items()]:
            if own is not None and own.is_floating_point():
                weights = [getattr(model.get_submodule(name), key) for model in models]
                if not (parts_of(own) and all(parts_of(w) == parts_of(own) for w in weights)):
                    _set_weight(module, key, _lazy_mean(weights), session)


def combine_adapters(model: Any, weights: Sequence[float], combine: Combine) -> None:
    """Merges the adapters of each LoRA layer in a loaded `model` by TIES or DARE, in place.

    The layer's base weight is replaced by the merged one, any `lora_bias` is added to its bias, and
    its adapters are switched off.

    Args:
        weights: The factor of each adapter, in the order in which the adapters were attached.
        combine: The recipe's method, with its density and seed.
    """
    session = WeightSession(is_loading=False)
    for name, layer in adapted_layers(model).items():
        if not isinstance(layer, LoraLayer):
            continue
        base_layer, own = layer.get_base_layer(), [*layer.lora_A, *layer.lora_embedding_A]
        weighted = {n: w for n, w in zip(layer.active_adapters, weights, strict=True) if n in own}
        for adapter in filter(layer.lora_bias.get, weighted):
            bias = base_layer.bias + layer.scaling[adapter] * layer.lora_B[adapter].bias
            base_layer.bias = torch.nn.Parameter(bias, requires_grad=False)
        for adapter in weighted:
            layer.set_scale(adapter, 1.0)
        seed = layer_seed(combine.seed, f"{name}.weight")
        compute = functools.partial(
            _combined_weight, base_layer.weight, _switch_off_lora(layer), weighted, combine, seed
        )
        _set_weight(
            base_layer,
            "weight",
            _ComputedTensor(tuple(base_layer.weight.shape), "float32", compute),
            session,
        )


def _mean_output(others: list[Any], _: Any, args: Any, kwargs: Any, own: torch.Tensor) -> Any:
    """Runs the layers in `others` on a layer's inputs, and averages their outputs with `own`.

    It is a forward hook, and `own` is the output of the hooked layer.
    """
    return torch.stack([own, *(other(*args, **kwargs) for other in others)]).mean(0)


def _add_updates_to_parameters(layer: Any, session: WeightSession) -> None:
    """Merges a layer's LoRA updates into the parameters that they target, such as stacked experts.

    The adapters are switched off, so that the parameters can be averaged like any other weight.
    """
    while isinstance(layer, ParamWrapper):
        weight = layer.get_param()
        total = functools.partial(_weight_plus_updates, weight, _switch_off_lora(layer))
        computed = _ComputedTensor(tuple(weight.shape), "float32", total)
        _set_weight(layer.get_base_layer(), layer.parameter_name, computed, session)
        layer = layer.base_layer


def _weight_plus_updates(weight: torch.Tensor, layer: Any) -> torch.Tensor:
    """Returns `weight` plus the LoRA updates that PEFT computes for all adapters of `layer`."""
    return sum(map(layer.get_delta_weight, layer.lora_A), read_values(weight))


def _lazy_mean(weights: list[torch.Tensor]) -> Tensor:
    """Returns the mean of the weights as a lazy tensor, read range by range if all are on disk."""
    shape, sources = tuple(weights[0].shape), tuple(filter(None, map(source_of, weights)))
    if len(sources) == len(weights):
        return _StreamedMean(shape, "float32", sources)
    return _ComputedTensor(
        shape, "float32", lambda: _mean_in_float64(list(map(read_values, weights)))
    )


@dataclass(frozen=True)
class _StreamedMean(Tensor):
    """The elementwise mean of lazy tensors, computed for one range at a time."""

    sources: tuple[Tensor, ...]

    def reader(self, on_read: Observer | None = None) -> Reader:
        """Returns a function that gives the mean of the source tensors over a range of elements."""
        readers = [source.reader(on_read) for source in self.sources]
        return lambda start, stop: _mean_in_float64([read(start, stop) for read in readers])


def _mean_in_float64(values: list[torch.Tensor]) -> torch.Tensor:
    """Returns the elementwise mean as float32, after summing in float64."""
    return torch.stack([each.double() for each in values]).mean(0).float()


def _combined_weight(
    base: torch.Tensor, layer: Any, weighted: dict[str, float], combine: Combine, seed: int
) -> torch.Tensor:
    """Returns `base` plus the LoRA updates of `layer`, pruned and merged by TIES or DARE.

    The result is flat. `weighted` has the factor of each adapter, by name, and `seed` fixes the
    elements that DARE drops.
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        updates = [_prune(layer.get_delta_weight(name).reshape(-1), combine) for name in weighted]
    weights = torch.tensor(list(weighted.values()), dtype=torch.float32)
    for pieces in zip(*(update.split(_PIECE_ELEMENTS) for update in updates), strict=True):
        if combine.elects_signs:
            stack = torch.stack(pieces)
            agreeing = merge_utils.calculate_majority_sign_mask(stack, combine.majority_sign_method)
            pieces[0].copy_(merge_utils.disjoint_merge(stack * weights[:, None], agreeing))
        else:
            pieces[0].copy_(merge_utils.task_arithmetic(list(pieces), weights))
    del updates[1:], pieces
    return updates[0].add_(read_values(base).reshape(-1))


def _prune(update: torch.Tensor, combine: Combine) -> torch.Tensor:
    """Keeps the fraction `combine.density` of a flat LoRA update, and zeroes the rest in place.

    DARE drops elements at random and rescales the others. Otherwise the largest magnitudes stay.
    Returns `update`.
    """
    if combine.density == 1:
        return update
    pieces = update.split(_PIECE_ELEMENTS)
    if combine.drops_at_random:
        for piece in pieces:
            piece.copy_(merge_utils.random_pruning(piece, combine.density, rescale=True))
        return update
    # PEFT's own magnitude pruning uses `topk`, which needs eight times the layer's memory.
    sizes, cutoff = update.abs().numpy(), len(update) - int(combine.density * len(update))
    if cutoff == len(update):
        return update.zero_()
    sizes.partition(cutoff)
    for piece in pieces:
        piece.mul_(torch.from_numpy(np.abs(piece.numpy()) >= sizes[cutoff]))
    return update


@dataclass(frozen=True)
class _ComputedTensor(Tensor):
    """A lazy tensor whose values come from one call of `compute`."""

    compute: Callable[[], torch.Tensor]

    def reader(self, on_read: Observer | None = None) -> Reader:
        """Computes the whole tensor, and returns a reader that holds it in memory."""
        with torch.no_grad():
            values = self.compute().reshape(-1)
        return lambda start, stop: values[start:stop]


def _set_weight(module: Any, name: str, tensor: Tensor, session: WeightSession) -> None:
    """Replaces a module's parameter or buffer `name` with `tensor`.

    The new weight stays on disk if the old one did, and is otherwise loaded. Only this module
    changes: a weight that was tied to the old one stays as it is.
    """
    is_streamed = isinstance(getattr(module, name), OnDisk)
    weight = on_disk(tensor, session) if is_streamed else tensor.load()
    if name in module._parameters:
        weight = torch.nn.Parameter(weight, requires_grad=False)
    setattr(module, name, weight)


def _switch_off_lora(layer: Any) -> Any:
    """Sets a LoRA layer's scales to zero, and returns a shallow copy that keeps the old scales."""
    original = copy.copy(layer)
    layer.scaling = dict.fromkeys(layer.scaling, 0.0)
    return original
