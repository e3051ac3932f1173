"""Folds adapters into a model, accounting for every one of their tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from weightship.errors import InputError, listed
from weightship.model.architecture import architecture_of
from weightship.model.layout import layout_of
from weightship.model.lora.accounting import check_all_used, check_as_configured
from weightship.model.lora.adapter import Adapter
from weightship.model.lora.combining import combined_edits
from weightship.model.lora.edits import DORA, Edit, Layers
from weightship.model.lora.saved import replacements
from weightship.model.lora.variants import VARIANTS
from weightship.model.model import Model
from weightship.model.runtime import runtime_tensors, with_runtime_tensors
from weightship.recipe.model import Combine
from weightship.tensors.compare import same_values
from weightship.tensors.lazy import Tensor
from weightship.tensors.views import cast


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


def merge(
    source: Model, adapters: Sequence[Adapter], release: Model, combine: Combine | None = None
) -> Merged:
    """Edits `release`, which is `source` in its serving dtypes. Sums start from `source`."""
    layers = Layers(architecture_of(source), source.tensors)
    saved = [list(replacements(adapter, layers)) for adapter in adapters]
    updates = [[e for edits in VARIANTS for e in edits(adapter, layers)] for adapter in adapters]
    for adapter, own_saved, own_updates in zip(adapters, saved, updates, strict=True):
        check_all_used(adapter, [*own_saved, *own_updates], layers, source.label)
        check_as_configured(adapter, [*own_saved, *own_updates], layers)
    combined = combine and combined_edits(adapters, updates, layers, combine)
    _check_stackable(adapters, saved, updates)

    runtime = runtime_tensors(source)
    before = {**source.tensors, **runtime}
    weights = dict(before)
    edited = {edit.target for edits in (*saved, *updates) for edit in edits}
    _check_placed(edited, runtime, layers, source)
    causes = _apply([edit for edits in saved for edit in edits], weights, layers)
    causes += _apply(combined or [edit for edits in updates for edit in edits], weights, layers)

    serving = {**release.tensors, **runtime_tensors(release)}
    rounded = {name: cast(weights[name], serving[name].dtype) for name, _ in causes}
    on_disk = {name: tensor for name, tensor in rounded.items() if name not in runtime}
    model = with_runtime_tensors(
        replace(release, tensors={**release.tensors, **on_disk}),
        {name: tensor for name, tensor in rounded.items() if name in runtime},
    )
    sums = {n: Update(before[n], weights[n], serving[n].dtype) for n in sorted(edited)}
    return Merged(model, sums, tuple(causes))


def _apply(edits: list[Edit], weights: dict[str, Tensor], layers: Layers) -> list[tuple[str, str]]:
    causes, own = [], {(edit.target, edit.cause) for edit in edits}
    for edit in edits:
        old = weights[edit.target]
        tied = [
            name
            for group in (layers.architecture.ties if edit.through_ties else ())
            if edit.target in group
            for name in group
            if weights.get(name) == old and (name, edit.cause) not in own
        ]
        new = edit.apply(old)
        for name in (edit.target, *tied):
            weights[name] = new
            causes.append((name, edit.cause))
    return causes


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
            if edit.cause == DORA and edit.target in updated:
                raise InputError(
                    f"{adapter.label} is a DoRA on {edit.target}, which an earlier adapter changes "
                    "too; PEFT would not scale their sum.\nPut the DoRA first."
                )
        updated |= {edit.target for edit in own_updates}


def _check_placed(
    edited: set[str], runtime: Mapping[str, Tensor], layers: Layers, model: Model
) -> None:
    if reordered := sorted(edited & layers.architecture.shapes.keys() - runtime.keys()):
        raise InputError(
            f"{model.label} lacks these tensors, or transformers reorders them when loading in a "
            f"way that cannot be streamed:{listed(reordered)}\n"
            "Merge with PEFT's merge_and_unload, and release that folder."
        )
    sources = layout_of(layers.architecture, model.tensors).sources
    if both := sorted(name for name in edited if (edited - {name}) & set(sources.get(name, ()))):
        raise InputError(
            f"These experts are adapted both fused and one by one:{listed(both)}\n"
            "Merge one adapter, then use that release as the base of the other."
        )
