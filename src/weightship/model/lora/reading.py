"""Reads an adapter's folder against the model that it is for."""

from weightship.checkpoints import keys
from weightship.checkpoints.checkpoint import Checkpoint
from weightship.checkpoints.files.known_names import ADAPTER_CONFIG
from weightship.errors import InputError
from weightship.model.architecture import architecture_of
from weightship.model.lora.adapter import Adapter
from weightship.model.lora.patterns import in_trained_order
from weightship.model.lora.settings import check_settings
from weightship.model.model import Model
from weightship.recipe.model import Loading
from weightship.tensors.lazy import Tensor


def adapter_tensors(checkpoint: Checkpoint, base: Model) -> dict[str, Tensor]:
    tensors = keys.strip_wrappers(checkpoint.weights.tensors, checkpoint.label)
    architecture = architecture_of(base)

    def is_adapted_layer(key: str) -> bool:
        return key.partition(".lora_")[0] in architecture.modules

    prefix = keys.find_prefix(list(tensors), is_adapted_layer, checkpoint.label)
    # What lies outside the prefix is kept, so that the merge lists it as a leftover.
    inside = {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}
    return keys.as_saved_by_peft(inside, checkpoint.label)


def further_adapter(recipe: Loading, found: Checkpoint, weight: float, base: Model) -> Adapter:
    config = found.json(ADAPTER_CONFIG)
    if config is None or not found.is_adapter_alone:
        raise InputError(f"lora.adapters: {found.label} is not a PEFT adapter folder.")
    check_settings(config, found.label)
    config["lora_alpha"] = config["lora_alpha"] or recipe.lora.alpha or 0
    adapter = Adapter(found.label, config, adapter_tensors(found, base), weight)
    return in_trained_order(adapter, recipe.lora)
