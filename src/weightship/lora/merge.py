"""Folds adapters into a model, accounting for every one of their tensors."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from weightship.checkpoints.keys import plain_name
from weightship.errors import InputError, listed
from weightship.lora.adapter import FACTORS, Adapter
from weightship.lora.edits import Edit, Targets
from weightship.lora.saved import replacements
from weightship.lora.variants import VARIANTS, dora
from weightship.model.architecture import architecture_of
from weightship.model.layout import layout_of
from weightship.model.libraries import explained
from weightship.model.model import Model
from weightship.model.runtime import runtime_tensors, same_values, with_runtime_tensors
from weightship.tensors.lazy import Tensor
from weightship.tensors.views import cast

# VeLoRA and MonteCLoRA keep state that only training uses.
_TRAINING_ONLY = (".lora_velora_embed", ".lora_monteclora_sampler")


@dataclass(frozen=True)
class Update:
    """One tensor before the merge, after it in float32, and the dtype that it is rounded to."""

    before: Tensor
    after: Tensor
    dtype: str


@dataclass(frozen=True)
class Merged:
    model: Model
    updates: Mapping[str, Update]
    causes: tuple[tuple[str, str], ...]


def merge(source: Model, adapters: Sequence[Adapter], release: Model) -> Merged:
    """Edits `release`, which is `source` in its serving dtypes. Sums start from `source`."""
    targets = Targets(architecture_of(source), source.tensors)
    saved = [list(replacements(adapter, targets)) for adapter in adapters]
    updates = [[e for edits in VARIANTS for e in edits(adapter, targets)] for adapter in adapters]
    for adapter, own_saved, own_updates in zip(adapters, saved, updates, strict=True):
        _check_all_used(adapter, [*own_saved, *own_updates], source)
        _check_none_missing(adapter, own_updates, targets)
    _check_stackable(adapters, saved, updates)

    runtime = runtime_tensors(source)
    weights = {**source.tensors, **runtime}
    edited = {edit.target for edits in (*saved, *updates) for edit in edits}
    _check_placed(edited, runtime, targets, source)
    causes = _apply([edit for edits in saved for edit in edits], weights, targets)
    before = dict(weights)
    summed = [edit for edits in updates for edit in edits]
    causes += _apply(summed, weights, targets)

    serving = {**release.tensors, **runtime_tensors(release)}
    rounded = {name: cast(weights[name], serving[name].dtype) for name, _ in causes}
    on_disk = {name: tensor for name, tensor in rounded.items() if name not in runtime}
    model = with_runtime_tensors(
        replace(release, tensors={**release.tensors, **on_disk}),
        {name: tensor for name, tensor in rounded.items() if name in runtime},
    )
    sums = {
        edit.target: Update(before[edit.target], weights[edit.target], serving[edit.target].dtype)
        for edit in summed
    }
    return Merged(model, sums, tuple(causes))


def check_fit(model: Model, adapter: Adapter) -> None:
    """For an adapter that stays unmerged: its factors come in pairs and name real layers."""
    targets = Targets(architecture_of(model), model.tensors)
    faults = []
    for down, up in (FACTORS[:2], FACTORS[2:]):
        for module in adapter.modules(down, up):
            faults += [
                f"{module}{s} is missing" for s in (down, up) if module + s not in adapter.tensors
            ]
            layer = plain_name(f"{module}.")[:-1]
            if layer not in targets.architecture.modules and not targets.find(f"{layer}.weight"):
                faults.append(f"{module} is no layer of the base")
    if faults:
        raise InputError(f"{adapter.label} does not fit {model.label}:{listed(faults)}")


def peft_config(adapter: Adapter) -> Any:
    """The adapter's config as PEFT's own object, set to leave the base as it is."""
    from peft import LoraConfig

    known = {field.name for field in dataclasses.fields(LoraConfig) if field.init}
    for_init = ("eva_config", "corda_config", "astra_config", "loftq_config", "lora_ga_config")
    settings = {k: v for k, v in adapter.config.items() if k in known and k not in for_init}
    settings.pop("runtime_config", None)
    with explained(f"PEFT cannot read the settings of {adapter.label}"):
        return LoraConfig(**settings | {"init_lora_weights": True, "inference_mode": True})


def _apply(
    edits: list[Edit], weights: dict[str, Tensor], targets: Targets
) -> list[tuple[str, str]]:
    causes = []
    for edit in edits:
        old = weights[edit.target]
        own = (
            {other.target for other in edits if other.cause == edit.cause}
            if edit.through_ties
            else ()
        )
        tied = [
            name
            for group in (targets.architecture.ties if edit.through_ties else ())
            if edit.target in group
            for name in group
            if name not in own and weights.get(name) == old
        ]
        new = edit.apply(old)
        for name in (edit.target, *tied):
            weights[name] = new
            causes.append((name, edit.cause))
    return causes


def _check_all_used(adapter: Adapter, edits: list[Edit], model: Model) -> None:
    used = {key for edit in edits for key in edit.keys}
    leftovers = [
        key
        for key in adapter.tensors
        if key not in used and not any(part in key for part in _TRAINING_ONLY)
    ]
    if leftovers:
        raise InputError(
            f"{len(leftovers)} of the {len(adapter.tensors)} tensors of {adapter.label} have no "
            f"place in {model.label} ({architecture_of(model).name}):{listed(leftovers)}\n"
            "Check that this is the base that it was trained on, and that its config is its own."
        )
    landings: dict[tuple[str, str], Edit] = {}
    for edit in edits:
        other = landings.setdefault((edit.target, edit.cause), edit)
        if other is not edit and plain_name(other.keys[0]) != plain_name(edit.keys[0]):
            raise InputError(
                f"{adapter.label}: {other.keys[0]} and {edit.keys[0]} both land on {edit.target}."
            )


def _check_none_missing(adapter: Adapter, edits: list[Edit], targets: Targets) -> None:
    """PEFT only warns when a layer that the config targets has no factors in the file."""
    import torch
    from peft.tuners.tuners_utils import check_target_module_exists
    from transformers.pytorch_utils import Conv1D

    config, adapted = peft_config(adapter), {edit.target for edit in edits}
    if not config.target_modules:
        return
    with explained(f"PEFT cannot match the target_modules of {adapter.label}"):
        missing = [
            name
            for name, layer in targets.architecture.skeleton.named_modules()
            if isinstance(layer, torch.nn.Linear | torch.nn.Embedding | Conv1D)
            and f"{name}.weight" not in adapted
            and check_target_module_exists(config, name)
        ]
    if missing:
        raise InputError(
            f"{adapter.label} lacks {FACTORS[0][1:]} and {FACTORS[1][1:]} for layers that its "
            f"config targets:{listed(missing)}\nIt was not saved whole, or is for another base."
        )


def _check_stackable(
    adapters: Sequence[Adapter], saved: list[list[Edit]], updates: list[list[Edit]]
) -> None:
    replaced: dict[str, Tensor] = {}
    updated: set[str] = set()
    for adapter, own_saved, own_updates in zip(adapters, saved, updates, strict=True):
        for edit in own_saved:
            tensor = adapter.tensors[edit.keys[0]]
            if not same_values(replaced.setdefault(edit.target, tensor), tensor):
                raise InputError(
                    f"{adapter.label} and an earlier adapter each bring their own {edit.target}, "
                    "and only one can be kept.\nRelease them separately."
                )
        for edit in own_updates:
            if edit.cause == dora.CAUSE and edit.target in updated:
                raise InputError(
                    f"{adapter.label} is a DoRA on {edit.target}, which an earlier adapter changes "
                    "too; PEFT would not scale their sum.\nPut the DoRA first."
                )
        updated |= {edit.target for edit in own_updates}


def _check_placed(
    edited: set[str], runtime: Mapping[str, Tensor], targets: Targets, model: Model
) -> None:
    if reordered := sorted(edited & targets.architecture.shapes.keys() - runtime.keys()):
        raise InputError(
            f"{model.label} lacks these tensors, or transformers reorders them when loading in a "
            f"way that cannot be streamed:{listed(reordered)}\n"
            "Merge with PEFT's merge_and_unload, and release that folder."
        )
    sources = layout_of(targets.architecture, model.tensors).sources
    if both := sorted(name for name in edited if (edited - {name}) & set(sources.get(name, ()))):
        raise InputError(
            f"These experts are adapted both fused and one by one:{listed(both)}\n"
            "Merge one adapter, then use that release as the base of the other."
        )
