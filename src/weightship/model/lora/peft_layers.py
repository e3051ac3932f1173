"""Merges an adapter of any method but LoRA with PEFT's own layers, one module at a time.

PEFT wraps the whole model, since some methods share tensors between layers or number the layers.
That model's matrices are read only while an operation needs them. To merge a module, its layer is
copied with the real weights, and the copy's own `merge` is called. So memory holds the adapter and
one module, and no method's arithmetic is repeated here.

The checks load the adapter by other code (inference/building.py), and run its layers unmerged.
"""

import copy
import functools
import json
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from weightship.errors import InputError, first_line, listed
from weightship.model.architecture import architecture_of
from weightship.model.libraries import explained, isolated
from weightship.model.lora.adapter import Adapter, name_in_file
from weightship.model.lora.config import peft_config
from weightship.model.lora.edits import Edit, replacement
from weightship.model.lora.plain_torch import in_plain_torch
from weightship.model.model import Model
from weightship.model.runtime_tensors import runtime_tensors
from weightship.tensors.arithmetic import repeatable_arithmetic
from weightship.tensors.lazy import Observer, Reader, Tensor
from weightship.tensors.views import cast

# A module's own weights, as pairs of a name such as "bias" and a tensor.
_Weights = tuple[tuple[str, Tensor], ...]

# A cluster's worker writes shards on several threads, and wrapping changes torch's global state.
_wrapping = threading.Lock()


class CannotMerge(InputError):
    """PEFT runs a layer of the adapter, but fails to merge it."""


def edits(adapter: Adapter, base: Model, weights: Mapping[str, Tensor]) -> Iterator[Edit]:
    """Yields an edit for each weight and bias of each module that PEFT wraps for the adapter.

    Args:
        weights: The base's tensors by run-time name, with those that the adapter saved in place.

    Raises:
        InputError: The adapter's tensors, its config and the base do not agree.
    """
    wrapped, keys = _WrappedModel(adapter, base), adapter.keys_by_module()
    for module, layer in wrapped.layers.items():
        used = (*keys.get(module, ()), *keys.get("", ()))
        names = [name for name, _ in layer.get_base_layer().named_parameters()]
        before = tuple((n, weights[f"{module}.{n}"]) for n in names if f"{module}.{n}" in weights)
        own = tuple(adapter.tensors[key] for key in used)
        for name in names:
            shape = tuple(layer.get_base_layer().get_parameter(name).shape)
            merged = MergedByPeft(shape, "float32", before, own, wrapped, module, name)
            yield replacement(f"{module}.{name}", used, adapter.method.lower(), merged)


@dataclass(frozen=True)
class MergedByPeft(Tensor):
    """One weight of a module, after PEFT's layer has merged an adapter into it in float32.

    Attributes:
        before: The module's weights before the merge.
        adapter_tensors: What the layer takes from the adapter, so that the digest covers it.
        name: Which of the module's weights this is, such as "bias".
    """

    tag = "MergedByPeft"
    before: _Weights
    adapter_tensors: tuple[Tensor, ...]
    model: "_WrappedModel"
    module: str
    name: str

    def reader(self, on_read: Observer | None = None) -> Reader:
        """Merges the whole module, and returns a reader that holds this weight in memory."""
        values = self.model.merged(self.module, self.name, self.before, on_read).reshape(-1)
        return lambda start, stop: values[start:stop]


class _WrappedModel:
    """A base model with PEFT's layers for one adapter, which are set up when first needed."""

    def __init__(self, adapter: Adapter, base: Model) -> None:
        self._adapter, self._base = adapter, base
        # A merge yields a module's weight and bias at once. The one not asked for waits here.
        self._unread: dict[tuple[str, str], torch.Tensor] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the description alone, from which a cluster's worker sets up its own layers."""
        return _WrappedModel, (self._adapter, self._base)

    def __repr__(self) -> str:
        """Returns what decides a merge besides its tensors. A release's id is made from this."""
        import peft

        config = dict(self._adapter.config)
        config.pop("base_model_name_or_path", None)
        return f"PEFT {peft.__version__} {json.dumps(config, sort_keys=True)}"

    @functools.cached_property
    def layers(self) -> dict[str, Any]:
        """PEFT's layers with the adapter's tensors in them, by the names of the base's modules."""
        with _wrapping, isolated(), repeatable_arithmetic(), torch.no_grad():
            return _loaded_layers(self._adapter, self._base)

    def merged(
        self, module: str, name: str, before: _Weights, on_read: Observer | None
    ) -> torch.Tensor:
        """Returns the weight `name` of `module`, whose weights are `before`, after the merge.

        Raises:
            CannotMerge: PEFT's layer raises an error.
        """
        if (waiting := self._unread.pop((module, name), None)) is not None:
            return waiting
        self._unread = {}
        layer = self.layers[module]
        real = {
            id(layer.get_base_layer().get_parameter(key)): _frozen(
                cast(tensor, "float32").load(on_read).contiguous()
            )
            for key, tensor in before
        }
        try:
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                twin = copy.deepcopy(layer, real)
                _merge_in_place(twin)
        except Exception as error:  # Each method raises what it likes.
            raise CannotMerge(
                f"PEFT cannot merge {self._adapter.label} into {module}: {first_line(error)}\n"
                "Release the adapter itself with lora.merge: false."
            ) from error
        after = {
            (module, key): values.detach().float().contiguous()
            for key, values in twin.get_base_layer().named_parameters()
        }
        result = after.pop((module, name))
        self._unread = after
        return result


def _merge_in_place(layer: Any) -> None:
    """Has one of PEFT's layers merge its adapter into its base layer's weights."""
    from peft.tuners.oft.layer import Linear

    rotations = list(layer.oft_R.values()) if isinstance(layer, Linear) else []
    if rotations and hasattr(rotations[0], "rotate"):
        # OFT's `merge` builds the whole rotation, almost all zeros: 0.8 GB for 14,336 inputs.
        weight = layer.get_base_layer().weight
        weight.data = rotations[0].rotate(weight.T).T
    else:
        layer.merge()


def _loaded_layers(adapter: Adapter, base: Model) -> dict[str, Any]:
    """Has PEFT wrap `base` and load the adapter's own tensors, and returns its layers by name.

    Raises:
        InputError: PEFT fails, leaves a tensor unused, or would save one that the adapter lacks.
    """
    import peft
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    if not adapter.adapted() and hasattr(architecture_of(base).config, "text_config"):
        raise InputError(
            f"The tensors of {adapter.label} name no layer, so nothing tells whether it was "
            f"trained on the whole of {base.label} or on its language model.\nMerge it with PEFT's "
            "merge_and_unload, and release that folder."
        )
    model, saved = _unread_model(base), adapter.saved()
    own = {name_in_file(k): t.load() for k, t in adapter.tensors.items() if k not in saved}
    hint = "Check that this is the base that it was trained on, and that its config is its own."
    with explained(f"PEFT cannot load {adapter.label} on {base.label}", hint):
        with in_plain_torch():
            wrapped = peft.PeftModel(model, peft_config(adapter))
        for name, layer in list(model.named_modules()):
            if isinstance(layer, AuxiliaryTrainingWrapper):  # The merge puts such copies in itself.
                model.set_submodule(name, layer.original_module)
        unused = peft.set_peft_model_state_dict(wrapped, own).unexpected_keys
        expected = peft.get_peft_model_state_dict(wrapped, save_embedding_layers=False)
    faults = [f"lacks {k}" for k in expected.keys() - map(name_in_file, adapter.tensors)]
    faults += [f"holds {key}, for which the base has no place" for key in unused]
    if faults:
        raise InputError(
            f"{adapter.label} disagrees with its own config. It:{listed(sorted(faults))}\n"
            "It was not saved whole, or is for another base."
        )
    modules = wrapped.eval().get_base_model().named_modules()
    return {name: layer for name, layer in modules if isinstance(layer, BaseTunerLayer)}


def _unread_model(base: Model) -> Any:
    """Returns the base as a transformers model in float32, whose matrices are not in memory.

    Some methods derive state from the weights as they wrap a layer, such as its singular vectors.
    """
    architecture = architecture_of(base)
    model = copy.deepcopy(architecture.skeleton)
    shared: dict[int, torch.nn.Parameter] = {}
    tensors = runtime_tensors(base)
    for name in architecture.parameters & tensors.keys():
        if id(tensors[name]) not in shared:
            wide = cast(tensors[name], "float32")
            shared[id(tensors[name])] = _frozen(
                _Unread(wide) if len(wide.shape) > 1 else wide.load()
            )
        module, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(module), leaf, shared[id(tensors[name])])
    return model


def _frozen(values: torch.Tensor) -> torch.nn.Parameter:
    """Returns `values` as a parameter that takes no gradient."""
    return torch.nn.Parameter(values, requires_grad=False)


class _Unread(torch.Tensor):
    """A torch tensor without storage, which reads a lazy tensor whole for each operation."""

    source: Tensor

    @staticmethod
    def __new__(cls: Any, source: Tensor) -> "_Unread":
        self = torch.Tensor._make_wrapper_subclass(cls, source.shape, dtype=torch.float32)
        self.source = source
        return self

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return _frozen(_Unread(self.source))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Runs an operation on the real values. A change in place would be lost, and is refused."""
        if func.overloadpacket in (torch.ops.aten.detach, torch.ops.aten.alias):
            return _Unread(args[0].source)
        if func._schema.is_mutable and isinstance(args[0], _Unread):
            raise NotImplementedError(f"it changes a matrix of the base in place ({func})")
        args, kwargs = tree_map_only(_Unread, lambda each: each.source.load(), (args, kwargs or {}))
        return func(*args, **kwargs)
