"""Decides which of PEFT's methods besides LoRA can be released, and in which company.

The methods are those in PEFT's own registry. Each is taken for one that merges, unless it learns a
prompt or is listed here.
"""

import re
from collections.abc import Collection, Sequence

from weightship.errors import InputError
from weightship.model.lora.adapter import Adapter

# What each method does that no fixed weights can. They are known by name and not by trying them,
# since X-LoRA and ShadowPEFT fetch the further models that their configs name as they are set up.
_WITHOUT_MERGE = {
    "ADAPTION_PROMPT": "adds learnt tokens to the attention layers",
    "LILY": "mixes its experts anew for each input",
    "POLY": "mixes its factors anew for each task id",
    "SHADOW": "runs a second model beside the first",
    "XLORA": "mixes several adapters anew for each token",
}
# In a wrapped module: the base's own layer, and what LoRA keeps beside it.
_OF_BASE_OR_LORA = re.compile(r"base_layer$|lora_|trainable_tokens_")


def check_method(method: object, label: str) -> None:
    """Raises InputError unless PEFT knows the method, and weights can stand for it."""
    import peft

    config_class = peft.PEFT_TYPE_TO_CONFIG_MAPPING.get(str(method))
    if config_class is None:
        raise InputError(
            f"{label} has the peft_type {method!r}, which PEFT {peft.__version__} does not know.\n"
            "Merge it with the library that trained it, and release that folder."
        )
    is_prompt = issubclass(config_class, peft.PromptLearningConfig)
    cause = "puts learnt tokens before each input" if is_prompt else _WITHOUT_MERGE.get(str(method))
    if cause:
        raise InputError(
            f"{label} is an adapter of the method {method}, which {cause}. No weights do that, so "
            "it can be neither merged nor proven.\nServe it with PEFT."
        )


def check_no_other_method(names: Collection[str], label: str) -> None:
    """Raises InputError if a whole model's tensors show layers that a method other than LoRA wraps.

    Only LoRA's tensors are split off such a state dict, so that adapter would be lost.
    """
    wrapped = {name.partition(".base_layer.")[0] for name in names if ".base_layer." in name}
    for name in names if wrapped else ():
        parts = name.split(".")
        for depth, part in enumerate(parts):
            if ".".join(parts[:depth]) in wrapped and not _OF_BASE_OR_LORA.match(part):
                raise InputError(
                    f"{label} holds a whole model with an unmerged adapter that is no LoRA: {name}."
                    "\nLoad it into the PeftModel of training, call save_pretrained, and release "
                    "that folder."
                )


def check_alone(adapters: Sequence[Adapter], *, is_combined: bool) -> None:
    """Raises InputError if an adapter that is not a LoRA is weighted, combined or one of several.

    Args:
        is_combined: Whether the recipe sets `lora.combine`.
    """
    for adapter in (each for each in adapters if not each.is_lora):
        subject = f"{adapter.label} is an adapter of the method {adapter.method}"
        if len(adapters) > 1:
            raise InputError(
                f"{subject}, and only LoRAs are updates that can be added up or combined.\n"
                "Release one adapter. Then name that release as checkpoint, with the next under "
                "lora.adapters and allow_other_base: true."
            )
        if is_combined:
            raise InputError(f"{subject}, and only LoRAs can be pruned.\nRemove lora.combine.")
        if adapter.weight != 1:
            raise InputError(
                f"{subject}, and only a LoRA has a scale for a weight to multiply.\n"
                "Remove its weight from lora.adapters."
            )
