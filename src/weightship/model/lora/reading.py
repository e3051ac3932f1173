"""Makes an `Adapter` from a checkpoint's tensors and from whichever settings training left.

The checkpoint's own adapter may come with no PEFT config. A further adapter, which is an entry of
`lora.adapters`, must be a PEFT folder.
"""

from collections.abc import Mapping
from typing import Any

from weightship.checkpoints import keys
from weightship.checkpoints.checkpoint import Checkpoint
from weightship.checkpoints.files.known_names import ADAPTER_CONFIG
from weightship.checkpoints.inputs import Inputs
from weightship.checkpoints.training_settings import read_training_config
from weightship.errors import InputError
from weightship.model.architecture import architecture_of
from weightship.model.lora.adapter import Adapter
from weightship.model.lora.config import (
    check_adapter_config,
    infer_adapter_config,
    scale_settings_from_recipe,
    with_patterns_in_trained_order,
)
from weightship.model.model import Model
from weightship.recipe.settings import Loading
from weightship.storage.text import read_json_object
from weightship.tensors.lazy import Tensor


def own_adapter(recipe: Loading, inputs: Inputs, tensors: Mapping[str, Tensor]) -> Adapter:
    """Returns the adapter that the checkpoint itself holds, with a checked config.

    The config comes from an adapter config file, or else from the trainer's config, or else from
    the recipe. Unless it is PEFT's own, it is completed from the tensors' names and shapes.

    Args:
        tensors: The adapter's tensors, named as PEFT saves them.

    Raises:
        InputError: The config is invalid or cannot be inferred, or `lora.alpha` contradicts it.
    """
    checkpoint = inputs.checkpoint
    assert checkpoint is not None
    training = read_training_config(checkpoint)
    copies = keys.copied_modules(checkpoint.weights.tensors)
    if inputs.adapter_config:
        config = read_json_object(inputs.adapter_config)
        if "target_modules" not in config and config.get("peft_type", "LORA") == "LORA":
            # A trainer's own record. The tensors tell the rest.
            config = infer_adapter_config(checkpoint.label, tensors, copies, config)
    elif training and training.lora:
        given = {key: value for key, value in training.lora.items() if key != "adapter_path"}
        config = infer_adapter_config(checkpoint.label, tensors, copies, given)
    else:
        given = scale_settings_from_recipe(recipe.lora, checkpoint.label)
        config = infer_adapter_config(checkpoint.label, tensors, copies, given)
    check_adapter_config(config, checkpoint.label)
    _fill_in_alpha(config, recipe)
    if recipe.lora.alpha not in (None, config.get("lora_alpha")):
        raise InputError(
            f"lora.alpha is {recipe.lora.alpha:g}, but {checkpoint.label} was trained with "
            f"{config.get('lora_alpha', 'no lora_alpha')}.\n"
            "Remove lora.alpha; it is for tensors with no config."
        )
    if not checkpoint.is_adapter_alone:
        # Its base weights are the ones that the adapter was trained against, whatever the init.
        config |= {"init_lora_weights": True}
    adapter = Adapter(checkpoint.label, config, tensors)
    return (
        with_patterns_in_trained_order(adapter, recipe.lora) if inputs.adapter_config else adapter
    )


def read_further_adapter(recipe: Loading, found: Checkpoint, weight: float, base: Model) -> Adapter:
    """Returns the adapter in a PEFT folder, such as an entry of `lora.adapters`.

    Args:
        found: The opened folder.
        weight: The factor on the adapter's update.
        base: The model that the adapter goes on.

    Raises:
        InputError: The folder holds no PEFT adapter, or its config is invalid.
    """
    config = found.json(ADAPTER_CONFIG)
    if config is None or not found.is_adapter_alone:
        raise InputError(f"lora.adapters: {found.label} is not a PEFT adapter folder.")
    check_adapter_config(config, found.label)
    _fill_in_alpha(config, recipe)
    adapter = Adapter(found.label, config, read_adapter_tensors(found, base), weight)
    return with_patterns_in_trained_order(adapter, recipe.lora)


def read_adapter_tensors(checkpoint: Checkpoint, base: Model) -> dict[str, Tensor]:
    """Returns an adapter's tensors under the names that PEFT saves, without `base_model.model.`.

    Any prefix that a trainer added is found by matching the names against the base's modules, and
    removed.
    """
    tensors = keys.strip_wrappers(checkpoint.weights.tensors, checkpoint.label)
    architecture = architecture_of(base)

    def is_adapted_layer(key: str) -> bool:
        """Tells whether the part of `key` before any `.lora_` names a module of the base."""
        return key.partition(".lora_")[0] in architecture.modules

    prefix = keys.find_prefix(list(tensors), is_adapted_layer, checkpoint.label)
    # What lies outside the prefix is kept, so that the merge lists it as unused.
    inside = {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}
    return keys.as_saved_by_peft(inside, checkpoint.label)


def _fill_in_alpha(config: dict[str, Any], recipe: Loading) -> None:
    """Gives a LoRA's config the recipe's `lora.alpha`, in place, if its own is zero."""
    if config.get("peft_type", "LORA") == "LORA":
        config["lora_alpha"] = config["lora_alpha"] or recipe.lora.alpha or 0
