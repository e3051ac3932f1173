"""Makes sure that an adapter's file, its config and the base all tell the same story.

PEFT only warns about any of this, and then runs a model that is partly untrained.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from weightship.checkpoints.keys import plain_name
from weightship.errors import InputError, listed
from weightship.model.libraries import explained
from weightship.model.lora.adapter import FACTORS, Adapter
from weightship.model.lora.edits import Edit, Layers
from weightship.model.lora.saved import is_module_to_save

ADAPTABLE = (torch.nn.Linear, torch.nn.Embedding, Conv1D)
# VeLoRA and MonteCLoRA keep state that only training uses.
_TRAINING_ONLY = (".lora_velora_embed", ".lora_monteclora_sampler")
_FOR_INIT_ONLY = ("eva", "corda", "astra", "loftq", "lora_ga", "runtime")


def peft_config(adapter: Adapter) -> Any:
    """The adapter's config as PEFT's own object, set to leave the base as it is."""
    from peft import LoraConfig

    known = {field.name for field in dataclasses.fields(LoraConfig) if field.init}
    known -= {f"{name}_config" for name in _FOR_INIT_ONLY}
    settings = {key: value for key, value in adapter.config.items() if key in known}
    with explained(f"PEFT cannot read the settings of {adapter.label}"):
        return LoraConfig(**settings | {"init_lora_weights": True, "inference_mode": True})


def check_all_used(adapter: Adapter, edits: Sequence[Edit], layers: Layers, base: str) -> None:
    used = {key for edit in edits for key in edit.keys}
    leftovers = [
        key
        for key in adapter.tensors
        if key not in used and not any(part in key for part in _TRAINING_ONLY)
    ]
    if leftovers:
        raise InputError(
            f"{len(leftovers)} of the {len(adapter.tensors)} tensors of {adapter.label} have no "
            f"place in {base} ({layers.architecture.name}):{listed(leftovers)}\n"
            "Check that this is the base that it was trained on, and that its config is its own."
        )
    landings: dict[tuple[str, str], Edit] = {}
    for edit in edits:
        other = landings.setdefault((edit.target, edit.cause), edit)
        if other is not edit and plain_name(other.keys[0]) != plain_name(edit.keys[0]):
            raise InputError(
                f"{adapter.label}: {other.keys[0]} and {edit.keys[0]} both land on {edit.target}."
            )


def check_as_configured(adapter: Adapter, edits: Sequence[Edit], layers: Layers) -> None:
    """Raises unless the file adapts and saves just the layers that the config names."""
    from peft.tuners.tuners_utils import check_target_module_exists

    architecture, config = layers.architecture, peft_config(adapter)
    tied = {name for group in architecture.ties for name in group}
    edited = {edit.target for edit in edits}
    edited |= {name for group in architecture.ties if edited & set(group) for name in group}
    faults = [
        f"lacks {name}, which modules_to_save names"
        for name in sorted(architecture.parameters - edited)
        if is_module_to_save(adapter, name)
    ]
    adapted = {edit.target for edit in edits if edit.keys[0].endswith(FACTORS)}
    with explained(f"PEFT cannot match the target_modules of {adapter.label}"):
        for name, layer in architecture.skeleton.named_modules() if config.target_modules else ():
            if isinstance(layer, ADAPTABLE):
                weight, is_target = f"{name}.weight", check_target_module_exists(config, name)
                if is_target and weight not in adapted:
                    faults.append(f"lacks lora_A and lora_B for {name}, which the config targets")
                # Tying adapts the other side unasked, and parameters are targeted apart.
                is_excused = weight in tied or config.target_parameters
                if not is_target and f"{name}{FACTORS[0]}" in adapter.tensors and not is_excused:
                    faults.append(f"adapts {name}, which the config does not target")
    if faults:
        raise InputError(
            f"{adapter.label} disagrees with its own config. It:{listed(faults)}\n"
            "It was not saved whole, or is for another base."
        )


def check_fit(adapter: Adapter, layers: Layers, base: str) -> None:
    """For an adapter that stays unmerged: its factors come in pairs and name real layers."""
    faults = []
    for pair in (FACTORS[:2], FACTORS[2:]):
        for module in adapter.modules(*pair):
            faults += [f"{module}{s} is missing" for s in pair if module + s not in adapter.tensors]
            if not layers.has_layer(module):
                faults.append(f"{module} is no layer of the base")
    if faults:
        raise InputError(f"{adapter.label} does not fit {base}:{listed(faults)}")
