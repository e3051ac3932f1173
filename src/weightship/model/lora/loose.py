"""Layers that were trained in full and saved beside an adapter, such as a projector."""

from weightship.checkpoints import keys
from weightship.checkpoints.checkpoint import Checkpoint
from weightship.checkpoints.files.integrity import check_whole
from weightship.checkpoints.files.inventory import unplaced_error
from weightship.checkpoints.files.known_names import ADAPTER_CONFIG
from weightship.model.architecture import architecture_of
from weightship.model.layout import runtime_name
from weightship.model.lora.adapter import FACTORS, Adapter
from weightship.model.lora.releasing import with_saved
from weightship.model.model import Model
from weightship.model.runtime import runtime_tensors
from weightship.recipe.model import Loading
from weightship.tensors.compare import same_values
from weightship.tensors.lazy import Tensor


def with_loose_tensors(
    recipe: Loading, checkpoint: Checkpoint, adapter: Adapter, base: Model
) -> Adapter:
    """The adapter, with the layers that were trained in full and saved beside it."""
    for path, found in checkpoint.loose.items():
        if ADAPTER_CONFIG in found.files:
            raise unplaced_error(
                checkpoint,
                {path: "is a second adapter"},
                "To merge it too, list it under lora.adapters.",
            )
        check_whole(found, recipe.files)
        try:
            adapter = with_saved(adapter, _fitting_tensors(found, adapter, base))
        except _Misfit as misfit:
            raise unplaced_error(checkpoint, {path: str(misfit)}) from None
    return adapter


class _Misfit(Exception):
    """Why a file's tensors cannot go into the model."""


def _fitting_tensors(found: Checkpoint, adapter: Adapter, base: Model) -> dict[str, Tensor]:
    """By run-time name, less those that the base has as they are."""
    architecture, original = architecture_of(base), runtime_tensors(base)
    tensors = keys.strip_wrappers(found.weights.tensors, found.label)
    if keys.has_lora(tensors):
        raise _Misfit("holds other LoRA tensors than the adapter's own")
    saved = {keys.plain_name(key): tensor for key, tensor in adapter.saved().items()}
    adapted = {f"{module}.weight" for module in adapter.modules(*FACTORS)}
    fitting = {}
    for key, tensor in tensors.items():
        name = runtime_name(architecture, keys.plain_name(key.removeprefix(keys.PEFT_PREFIX)))
        if name is None or name not in original:
            raise _Misfit(f"holds {key}, for which {architecture.name} has no place")
        if tensor.shape != saved.get(name, original[name]).shape:
            raise _Misfit(f"holds {key} in another shape than the model's")
        if same_values(tensor, saved.get(name, original[name])) or ".original_module." in key:
            continue
        if name in saved:
            raise _Misfit(f"holds another {name} than the adapter or an earlier file")
        if name in adapted and ".base_layer." not in key:
            raise _Misfit(f"holds its own {name}, which may have the adapter merged in")
        fitting[name] = tensor
    return fitting
