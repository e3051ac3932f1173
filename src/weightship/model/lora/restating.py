"""Restates an adapter for the model as transformers builds it today.

It may have been trained on modules that have since been renamed or removed, or on the text model
alone of one that also sees.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from weightship.changes import Change, action
from weightship.checkpoints.keys import plain_name
from weightship.model.architecture import Architecture, architecture_of
from weightship.model.layout import renamed_to
from weightship.model.lora.accounting import ADAPTABLE, peft_config
from weightship.model.lora.adapter import FACTORS, Adapter
from weightship.model.lora.edits import Layers
from weightship.model.model import Model
from weightship.progress import counted
from weightship.recipe.model import Lora


def with_current_modules(adapter: Adapter, base: Model, lora: Lora) -> tuple[Adapter, list[Change]]:
    """Renames an adapter's modules to those of `base`, and drops absent ones that never ran."""
    layers = Layers(architecture_of(base), base.tensors)
    names, adapted = _present_names(adapter, layers), adapter.modules(*FACTORS)
    absent = {module for module in adapted if module not in names and not layers.has_layer(module)}
    if len(absent) == len(adapted) or not all(_never_ran(adapter, module) for module in absent):
        return adapter, []  # It is for another class of this model, or for another model.
    changes = []
    if absent:
        tensors = {key: t for key, t in adapter.tensors.items() if _module_of(key) not in absent}
        adapter = replace(adapter, tensors=tensors)
        rest = f"out {counted(len(absent), 'module')} that never ran, such as `{min(absent)}`."
        changes.append(action("Left", "leave", rest))
    # An adapter that stays unmerged must load as it did for whoever trained it.
    if names and lora.merge is not False:
        adapter, (old, new) = _renamed(adapter, names, layers.architecture), min(names.items())
        rest = f"{len(names)} of the adapter's modules, such as `{old}` to `{new}`."
        changes.append(action("Renamed", "rename", rest))
    return adapter, changes


def _never_ran(adapter: Adapter, module: str) -> bool:
    """No gradient has reached it, so its B is still zero."""
    factor = adapter.tensors.get(module + FACTORS[1])
    return factor is not None and not factor.load().any()


def _module_of(key: str) -> str:
    """Of a factor, or of a whole tensor."""
    for marker in (".lora_", ".token_adapter."):
        if marker in key:
            return plain_name(f"{key.partition(marker)[0]}.")[:-1]
    return plain_name(key).rpartition(".")[0]


def _present_names(adapter: Adapter, layers: Layers) -> dict[str, str]:
    architecture, names = layers.architecture, {}
    for module in dict.fromkeys(map(_module_of, adapter.tensors)):
        if module in architecture.modules:
            continue
        match renamed_to(architecture, f"{module}.weight"):
            case (_, True):
                return {}  # Experts that are named one by one, which PEFT converts itself.
            case (target, False):
                names[module] = target.removesuffix(".weight")
            case None if inner := _in_text_model(module, architecture):
                names[module] = inner
    return names


def _in_text_model(module: str, architecture: Architecture) -> str | None:
    """AutoModelForCausalLM loads the text model alone, which has its decoder under `model`."""
    if not hasattr(architecture.config, "text_config") or not module.startswith("model."):
        return None
    decoder = architecture.skeleton.get_decoder()
    path = next((name for name, layer in architecture.modules.items() if layer is decoder), "")
    inner = path + module.removeprefix("model")
    return inner if inner in architecture.modules else None


def _renamed(adapter: Adapter, names: Mapping[str, str], architecture: Architecture) -> Adapter:
    tensors = {}
    for key, tensor in adapter.tensors.items():
        module = _module_of(key)
        tensors[names.get(module, module) + key.removeprefix(module)] = tensor
    adapted = adapter.modules(*FACTORS)

    def by_module(field: str) -> dict[str, Any]:
        found = {names.get(module, module): adapter.matches(field, module) for module in adapted}
        return {module: next(iter(each.values())) for module, each in found.items() if each}

    def present(name: str) -> list[str]:
        """An entry of `modules_to_save` is the end of a module's name."""
        inside = {old: f".{old}.".partition(f".{name}.") for old in names}
        found = {
            f".{names[old]}.".removesuffix(parts[2]) for old, parts in inside.items() if parts[1]
        }
        return sorted(each.strip(".") for each in found) or [name]

    config = dict(adapter.config) | {
        "target_modules": sorted(
            {names.get(module, module) for module in adapted}
            | _targets(adapter, names, architecture)
        ),
        "rank_pattern": by_module("rank_pattern"),
        "alpha_pattern": by_module("alpha_pattern"),
        **dict.fromkeys(
            ("exclude_modules", "layers_to_transform", "layers_pattern", "auto_mapping")
        ),
    }
    if saved := config.get("modules_to_save"):
        config["modules_to_save"] = [each for name in saved for each in present(name)]
    return replace(adapter, config=config, tensors=tensors)


def _targets(adapter: Adapter, names: Mapping[str, str], architecture: Architecture) -> set[str]:
    """The layers that the config names by their old names, so that lost factors are still seen."""
    from peft.tuners.tuners_utils import check_target_module_exists

    config, starts = peft_config(adapter), {_starts(old, new) for old, new in names.items()}
    return {
        name
        for name, layer in architecture.modules.items()
        for old, new in starts
        if isinstance(layer, ADAPTABLE) and name.startswith(new) and config.target_modules
        if check_target_module_exists(config, old + name.removeprefix(new))
    }


def _starts(old: str, new: str) -> tuple[str, str]:
    """Two names, each up to the first of the words that they end with alike."""
    before, after = old.split("."), new.split(".")
    while min(len(before), len(after)) > 1 and before[-2:] == after[-2:]:
        del before[-1], after[-1]
    return ".".join(before), ".".join(after)
