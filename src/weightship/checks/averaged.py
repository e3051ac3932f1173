"""The reference for an average: one model that runs on the layers of all its checkpoints.

A LoRA layer is linear, so the mean of what the checkpoints' layers answer under PEFT is the answer
of their mean merged weight. Nothing is merged here. Every other weight is replaced by its mean.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from peft.tuners.lora.layer import ParamWrapper
from peft.utils.other import TrainableTokensWrapper

from weightship.checks.load_parity import tensor_verdicts
from weightship.checks.per_module import adapted_layers
from weightship.errors import CheckFailed, listed
from weightship.inference.building import Pair
from weightship.inference.computed import Computed, set_weight, switched_off, values_of
from weightship.inference.on_disk import Session, parts_of, source_of
from weightship.progress import counted
from weightship.release.manifest import Check, passed
from weightship.tensors.lazy import Observer, Reader, Tensor

NAME = "behaviour of the average"


def average_into_first(models: Sequence[Any]) -> None:
    first, session = models[0], Session(is_loading=False)
    answering = []
    for name, layer in adapted_layers(first).items():
        twins = [model.get_submodule(name) for model in models]
        if isinstance(layer, ParamWrapper):  # The experts around a raw parameter are not linear.
            for twin in twins:
                _add_updates_to_parameters(twin, session)
        elif isinstance(layer, LoraLayer | TrainableTokensWrapper):
            layer.register_forward_hook(
                functools.partial(_mean_answer, twins[1:]), with_kwargs=True
            )
            answering.append(f"{name}.")
    for name, module in first.named_modules():
        if f"{name}.".startswith(tuple(answering)) or ".lora_" in name:
            continue
        for key, own in [*module._parameters.items(), *module._buffers.items()]:
            if own is not None and own.is_floating_point():
                weights = [getattr(model.get_submodule(name), key) for model in models]
                if not (parts_of(own) and all(parts_of(w) == parts_of(own) for w in weights)):
                    set_weight(module, key, _mean(weights), session)


def check(count: int, pair: Pair) -> list[Check]:
    """The per-module check takes the layers that adapters change, and this all other tensors."""
    verdicts = dict(tensor_verdicts(pair))
    if faults := [name for name, is_same in verdicts.items() if not is_same]:
        raise CheckFailed(
            f"These released tensors are not the mean of the {count} checkpoints:{listed(faults)}"
        )
    detail = (
        f"the reference runs on the mean of {count} checkpoints, each loaded on its own; slices "
        f"of {counted(len(verdicts), 'tensor')} that no merge changes agree"
    )
    return [passed(NAME, detail)]


def _mean_answer(others: list[Any], _: Any, args: Any, kwargs: Any, own: torch.Tensor) -> Any:
    return torch.stack([own, *(other(*args, **kwargs) for other in others)]).mean(0)


def _add_updates_to_parameters(layer: Any, session: Session) -> None:
    while isinstance(layer, ParamWrapper):
        weight = layer.get_param()
        total = functools.partial(_with_updates, weight, switched_off(layer))
        computed = Computed(tuple(weight.shape), "float32", total)
        set_weight(layer.get_base_layer(), layer.parameter_name, computed, session)
        layer = layer.base_layer


def _with_updates(weight: torch.Tensor, layer: Any) -> torch.Tensor:
    return sum(map(layer.get_delta_weight, layer.lora_A), values_of(weight))


def _mean(weights: list[torch.Tensor]) -> Tensor:
    shape, sources = tuple(weights[0].shape), tuple(filter(None, map(source_of, weights)))
    if len(sources) == len(weights):
        return _MeanOfRanges(shape, "float32", sources)
    return Computed(shape, "float32", lambda: _mean_of(list(map(values_of, weights))))


@dataclass(frozen=True)
class _MeanOfRanges(Tensor):
    sources: tuple[Tensor, ...]

    def reader(self, observe: Observer | None = None) -> Reader:
        readers = [source.reader(observe) for source in self.sources]
        return lambda start, stop: _mean_of([read(start, stop) for read in readers])


def _mean_of(values: list[torch.Tensor]) -> torch.Tensor:
    return torch.stack([each.double() for each in values]).mean(0).float()
