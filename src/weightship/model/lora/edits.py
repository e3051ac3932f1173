"""The interface of a LoRA variant: it is given an adapter and `Layers`, and yields `Edit`s."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from transformers.pytorch_utils import Conv1D

from weightship.checkpoints.keys import plain_name
from weightship.errors import InputError
from weightship.model.architecture import Architecture
from weightship.model.layout import renamed_to
from weightship.model.lora.adapter import Adapter
from weightship.model.lora.single_experts import slot_of
from weightship.tensors.lazy import Shape, Tensor

# The values of `Edit.cause` that the merge looks for. tensors.parquet stores them as spelt here.
LORA, DORA = "lora", "dora"
ADAPTABLE_LAYERS = (torch.nn.Linear, torch.nn.Embedding, Conv1D)


@dataclass(frozen=True)
class Edit:
    """One change that an adapter makes to one of the model's tensors.

    Attributes:
        target: The tensor's run-time name, or its stored name for a single expert.
        keys: The adapter's tensors that the edit uses.
        cause: The kind of change, as tensors.parquet records it.
        apply: Takes the tensor as it stands, and returns the changed one, lazily.
        through_ties: Whether the edit changes the shared storage, and so every tied name too.
    """

    target: str
    keys: tuple[str, ...]
    cause: str
    apply: Callable[[Tensor], Tensor]
    through_ties: bool = False


def replacement(
    target: str, keys: tuple[str, ...], cause: str, tensor: Tensor, *, through_ties: bool = False
) -> Edit:
    """Returns an edit that puts `tensor` in the place of the model's tensor `target`."""
    return Edit(target, keys, cause, lambda _: tensor, through_ties)


@dataclass(frozen=True)
class Layers:
    """Looks up the base's layers and tensors by the names that an adapter uses.

    Attributes:
        stored: The base's tensors, by stored name.
    """

    architecture: Architecture
    stored: Mapping[str, Tensor]

    def find(self, name: str) -> str | None:
        """Returns the name under which to edit the base's tensor that an adapter calls `name`.

        Usually that is its name in the loaded model, also if `name` is from an older transformers.
        Older adapters name experts one by one, although they are fused on loading now. Those are
        edited as the files store them, so their stored name is returned. Returns None if the base
        has no such tensor.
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
        """Tells whether the base has a layer, or one expert's, that is or was called `module`."""
        layer = plain_name(f"{module}.")[:-1]
        return layer in self.architecture.modules or bool(
            self.find(f"{layer}.weight") or slot_of(self.architecture, layer)
        )

    def shape(self, target: str) -> Shape:
        """Returns the shape of the base's tensor `target`, as loaded or else as stored."""
        shapes = self.architecture.shapes
        return shapes[target] if target in shapes else self.stored[target].shape

    def layer(self, target: str) -> torch.nn.Module | None:
        """Returns the torch module that owns the tensor `target`.

        Returns None for a single expert, which has no module once the experts are fused.
        """
        return self.architecture.modules.get(target.rpartition(".")[0])

    def is_transposed(self, target: str) -> bool:
        """Tells whether `target` is in an embedding or a Conv1D, whose weight is (in, out)."""
        return isinstance(self.layer(target), Conv1D | torch.nn.Embedding)


def required_tensor(adapter: Adapter, key: str, shape: Shape) -> Tensor:
    """Returns one of the adapter's tensors. Raises InputError unless it is there in this shape."""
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
