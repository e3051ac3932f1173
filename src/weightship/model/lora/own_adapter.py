"""The checkpoint's own adapter, with its settings from wherever training left them."""

from collections.abc import Mapping

from weightship.checkpoints import keys
from weightship.checkpoints.inputs import Inputs
from weightship.checkpoints.training_config import read_training_config
from weightship.errors import InputError
from weightship.model.lora.adapter import Adapter
from weightship.model.lora.patterns import in_trained_order
from weightship.model.lora.settings import check_settings, settings_for, settings_from_recipe
from weightship.recipe.model import Loading
from weightship.storage.text import read_json_object
from weightship.tensors.lazy import Tensor


def own_adapter(recipe: Loading, inputs: Inputs, tensors: Mapping[str, Tensor]) -> Adapter:
    checkpoint = inputs.checkpoint
    assert checkpoint is not None
    training = read_training_config(checkpoint)
    copies = keys.copied_modules(checkpoint.weights.tensors)
    if inputs.adapter_config:
        config = read_json_object(inputs.adapter_config)
        if "target_modules" not in config:  # A trainer's own record. The tensors tell the rest.
            config = settings_for(checkpoint.label, tensors, copies, config)
    elif training and training.lora:
        given = {key: value for key, value in training.lora.items() if key != "adapter_path"}
        config = settings_for(checkpoint.label, tensors, copies, given)
    else:
        given = settings_from_recipe(recipe.lora, checkpoint.label)
        config = settings_for(checkpoint.label, tensors, copies, given)
    check_settings(config, checkpoint.label)
    config["lora_alpha"] = config["lora_alpha"] or recipe.lora.alpha or 0
    if recipe.lora.alpha not in (None, config["lora_alpha"]):
        raise InputError(
            f"lora.alpha is {recipe.lora.alpha:g}, but {checkpoint.label} was trained with "
            f"{config['lora_alpha']}.\nRemove lora.alpha; it is for tensors with no config."
        )
    if not checkpoint.is_adapter_alone:
        # Its base weights are the ones that the adapter was trained against, whatever the init.
        config |= {"init_lora_weights": True}
    adapter = Adapter(checkpoint.label, config, tensors)
    return in_trained_order(adapter, recipe.lora) if inputs.adapter_config else adapter
