"""What a variant of LoRA is given, and what it returns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from transformers.pytorch_utils import Conv1D

from weightship.checkpoints.keys import plain_name
from weightship.errors import InputError
from weightship.model.architecture import Architecture
from weightship.model.layout import renamed_to
from weightship.model.lora.adapter import Adapter
from weightship.tensors.lazy import Shape, Tensor

# Causes by which edits are told apart. tensors.parquet stores each as it is spelt here.
LORA, DORA = "lora", "dora"


@dataclass(frozen=True)
class Edit:
    """One change to one tensor.

    Attributes:
        keys: The adapter's tensors that it uses up.
        cause: Its name in tensors.parquet.
        through_ties: It changes the shared storage, and so every name that is tied to it.
    """

    target: str
    keys: tuple[str, ...]
    cause: str
    apply: Callable[[Tensor], Tensor]
    through_ties: bool = False


@dataclass(frozen=True)
class Layers:
    """The tensors that an adapter can land on."""

    architecture: Architecture
    stored: Mapping[str, Tensor]

    def find(self, name: str) -> str | None:
        """The tensor that an adapter means, by today's run-time name or an older one.

        Older adapters name experts one by one. Those are edited as they lie on disk.
        """
        if name in self.architecture.shapes:
            return name
        match renamed_to(self.architecture, name):
            case (target, False):
                return target
            case (_, True) if name in self.stored:
                return name
        return None

    def has_layer(self, module: str) -> bool:
        layer = plain_name(f"{module}.")[:-1]
        return layer in self.architecture.modules or self.find(f"{layer}.weight") is not None

    def shape(self, target: str) -> Shape:
        shapes = self.architecture.shapes
        return shapes[target] if target in shapes else self.stored[target].shape

    def layer(self, target: str) -> torch.nn.Module | None:
        return self.architecture.modules.get(target.rpartition(".")[0])

    def is_transposed(self, target: str) -> bool:
        """Whether a weight is stored as (in, out)."""
        return isinstance(self.layer(target), Conv1D | torch.nn.Embedding)


def tensor_of(adapter: Adapter, key: str, shape: Shape) -> Tensor:
    """The adapter's tensor, which must be there and have this shape."""
    if key not in adapter.tensors:
        raise InputError(f"{adapter.label} lacks {key}. It was not saved whole.")
    found = adapter.tensors[key].shape
    if found != shape:
        raise InputError(
            f"{adapter.label}: {key} has the shape {list(found)}, where the base and the "
            f"adapter's config call for {list(shape)}.\n"
            "Check that this is the base that it was trained on, and that shards were gathered."
        )
    return adapter.tensors[key]
