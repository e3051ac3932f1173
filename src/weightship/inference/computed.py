"""Puts other weights into a running model. They are computed when an operation needs them."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from weightship.inference.on_disk import OnDisk, Session, on_disk
from weightship.tensors.lazy import Observer, Reader, Tensor


@dataclass(frozen=True)
class Computed(Tensor):
    """Is held whole for as long as it is being read."""

    compute: Callable[[], torch.Tensor]

    def reader(self, observe: Observer | None = None) -> Reader:
        with torch.no_grad():
            values = self.compute().reshape(-1)
        return lambda start, stop: values[start:stop]


def values_of(weight: torch.Tensor) -> torch.Tensor:
    return weight.read() if isinstance(weight, OnDisk) else weight


def set_weight(module: Any, name: str, tensor: Tensor, session: Session) -> None:
    """In this module alone: a weight that was tied to the old one stays as it is."""
    is_streamed = isinstance(getattr(module, name), OnDisk)
    weight = on_disk(tensor, session) if is_streamed else tensor.load()
    if name in module._parameters:
        weight = torch.nn.Parameter(weight, requires_grad=False)
    setattr(module, name, weight)


def switched_off(layer: Any) -> Any:
    """Sets a LoRA layer's scales to zero. Returns a twin that still gives its updates."""
    twin = copy.copy(layer)
    layer.scaling = dict.fromkeys(layer.scaling, 0.0)
    return twin
