"""Merges adapters into a model as lazy tensors, and accounts for every one of their tensors.

An adapter's file, its config and the base must all agree. PEFT only warns where they do not, and
then runs a model that is partly untrained. Here that is an error.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from weightship.checkpoints.keys import plain_name
from weightship.errors import InputError, listed
from weightship.model.architecture import architecture_of
from weightship.model.layout import layout_of
from weightship.model.libraries import explained
from weightship.model.lora import peft_layers
from weightship.model.lora.adapter import FACTORS, LORA_A, Adapter
from weightship.model.lora.combining import combined_edits
from weightship.model.lora.config import peft_config
from weightship.model.lora.edits import (
    ADAPTABLE_LAYERS,
    DORA,
    Edit,
    Layers,
    replacement,
    required_tensor,
)
from weightship.model.lora.methods import check_alone
from weightship.model.lora.single_experts import slot_of
from weightship.model.lora.variants import VARIANTS
from weightship.model.model import Model
from weightship.model.runtime_tensors import runtime_tensors, with_runtime_tensors
from weightship.recipe.settings import Combine
from weightship.tensors.compare import same_values
from weightship.tensors.lazy import Tensor
from weightship.tensors.views import cast

# VeLoRA and MonteCLoRA keep state that only training uses.
_TRAINING_ONLY = (".lora_velora_embed", ".lora_monteclora_sampler")
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")


@dataclass(frozen=True)
class WeightUpdate:
    """One tensor before and after a merge.

    Attributes:
        after: The result before rounding. Sums are in float32.
        dtype: The serving dtype, to which `after` is rounded.
    """

    before: Tensor
    after: Tensor
    dtype: str


@dataclass(frozen=True)
class MergeResult:
    """The outcome of a merge.

    Attributes:
        model: The merged model, in its serving dtypes.
        updates: Each tensor that an adapter edits, before and after, by name.
        causes: Pairs of a tensor's name and what changed it, for `Plan.causes`.
    """

    model: Model
    updates: Mapping[str, WeightUpdate]
    causes: tuple[tuple[str, str], ...]


def merge(
    source: Model, adapters: Sequence[Adapter], release: Model, combine: Combine | None = None
) -> MergeResult:
    """Merges the adapters into the model, lazily, so that each changed tensor is rounded only once.

    Tensors that an adapter saved in full, such as `modules_to_save`, replace the model's first. The
    adapters' updates are applied on top: a LoRA's by its variants, and any other by PEFT's layers.

    Args:
        source: The model as it was trained. The sums start from its weights.
        release: The same model in its serving dtypes. The result is this model with the changed
            tensors replaced.
        combine: How to combine the adapters' updates (TIES or DARE). None adds them up.

    Raises:
        InputError: An adapter disagrees with the base, with its own config, or with another
            adapter.
    """
    check_alone(adapters, is_combined=combine is not None)
    layers, runtime = Layers(architecture_of(source), source.tensors), runtime_tensors(source)
    before = {**source.tensors, **runtime}
    weights = dict(before)
    saved = [list(_replacement_edits(adapter, layers)) for adapter in adapters]
    if replaced := {edit.target for edits in saved for edit in edits}:
        _check_editable(replaced, runtime, layers, source)
    causes = _apply_edits([edit for edits in saved for edit in edits], weights, layers)

    updates = [
        [edit for edits in VARIANTS for edit in edits(adapter, layers)]
        if adapter.is_lora
        else list(peft_layers.edits(adapter, source, weights))
        for adapter in adapters
    ]
    for adapter, own_saved, own_updates in zip(adapters, saved, updates, strict=True):
        _check_all_used(adapter, [*own_saved, *own_updates], layers, source.label)
        _check_as_configured(adapter, [*own_saved, *own_updates], layers)
    combined = combine and combined_edits(adapters, updates, layers, combine)
    _check_stackable(adapters, saved, updates)
    edited = {edit.target for edits in (*saved, *updates) for edit in edits}
    _check_editable(edited, runtime, layers, source)
    causes += _apply_edits(
        combined or [edit for edits in updates for edit in edits], weights, layers
    )

    serving = {**release.tensors, **runtime_tensors(release)}
    rounded = {name: cast(weights[name], serving[name].dtype) for name, _ in causes}
    on_disk = {name: tensor for name, tensor in rounded.items() if name not in runtime}
    model = with_runtime_tensors(
        replace(release, tensors={**release.tensors, **on_disk}),
        {name: tensor for name, tensor in rounded.items() if name in runtime},
    )
    sums = {n: WeightUpdate(before[n], weights[n], serving[n].dtype) for n in sorted(edited)}
    return MergeResult(model, sums, tuple(causes))


def _replacement_edits(adapter: Adapter, layers: Layers) -> Iterator[Edit]:
    """Yields an edit for each tensor that the adapter saved in full, to replace the base's with it.

    Examples are `modules_to_save`, trained biases and resized embeddings. A tensor that the base
    lacks is skipped.
    """
    for key in adapter.saved():
        if target := layers.find(plain_name(key)):
            saved = required_tensor(adapter, key, layers.shape(target))
            # PEFT trains a copy of a module to save; all else it loads into the shared storage.
            is_copy = _is_module_to_save(adapter, key)
            shared = not is_copy or bool(adapter.config.get("ensure_weight_tying"))
            yield replacement(target, (key,), "saved in adapter", saved, through_ties=shared)


def _is_module_to_save(adapter: Adapter, key: str) -> bool:
    """Tells whether a tensor lies in a module that the adapter's `modules_to_save` names."""
    return any(f".{name}." in f".{key}" for name in adapter.config.get("modules_to_save") or ())


def _apply_edits(
    edits: list[Edit], weights: dict[str, Tensor], layers: Layers
) -> list[tuple[str, str]]:
    """Applies the edits to `weights` in place, and returns a (name, cause) pair for each change.

    A cause is the edit's kind, such as "lora". An edit that is marked as changing shared storage
    also changes the names that are tied to its target and still hold the same tensor, except those
    that have an edit of the same cause themselves.
    """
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


def _check_all_used(adapter: Adapter, edits: Sequence[Edit], layers: Layers, base: str) -> None:
    """Raises InputError unless the edits use every tensor of the adapter, and no two collide.

    Two edits collide if they make the same kind of change to one tensor from different modules.
    State that only training uses may be left over. `base` is the base's label.
    """
    used = {key for edit in edits for key in edit.keys}
    unused = [
        key
        for key in adapter.tensors
        if key not in used and not any(part in key for part in _TRAINING_ONLY)
    ]
    if unused:
        raise InputError(
            f"{len(unused)} of the {len(adapter.tensors)} tensors of {adapter.label} have no "
            f"place in {base} ({layers.architecture.name}):{listed(unused)}\n"
            "Check that this is the base that it was trained on, and that its config is its own."
        )
    first_edits: dict[tuple[str, str], Edit] = {}
    for edit in edits:
        other = first_edits.setdefault((edit.target, edit.cause), edit)
        if other is not edit and plain_name(other.keys[0]) != plain_name(edit.keys[0]):
            raise InputError(
                f"{adapter.label}: {other.keys[0]} and {edit.keys[0]} both land on {edit.target}."
            )


def _check_as_configured(adapter: Adapter, edits: Sequence[Edit], layers: Layers) -> None:
    """Raises InputError unless the adapter's tensors cover just the layers that its config names.

    Every targeted linear or embedding layer must have factors, and every parameter in
    `modules_to_save` must have been saved. Another layer may have factors only if it is tied, or
    the config sets `target_parameters`.
    """
    from peft.tuners.tuners_utils import check_target_module_exists

    architecture, config = layers.architecture, peft_config(adapter)
    tied = {name for group in architecture.ties for name in group}
    edited = {edit.target for edit in edits}
    edited |= {name for group in architecture.ties if edited & set(group) for name in group}
    faults = [
        f"lacks {name}, which modules_to_save names"
        for name in sorted(architecture.parameters - edited)
        if _is_module_to_save(adapter, name)
    ]
    adapted = {edit.target for edit in edits if edit.keys and edit.keys[0].endswith(FACTORS)}
    # PEFT itself has matched the layers of any other method with their tensors.
    has_targets = adapter.is_lora and config.target_modules
    with explained(f"PEFT cannot match the target_modules of {adapter.label}"):
        for name in _experts_without_factors(adapter, layers, config) if has_targets else ():
            faults.append(f"lacks lora_A and lora_B for {name}, which the config targets")
        for name, layer in architecture.skeleton.named_modules() if has_targets else ():
            if isinstance(layer, ADAPTABLE_LAYERS):
                weight, is_target = f"{name}.weight", check_target_module_exists(config, name)
                if is_target and weight not in adapted:
                    faults.append(f"lacks lora_A and lora_B for {name}, which the config targets")
                # PEFT also adapts a tied layer, and `target_parameters` is matched separately.
                is_excused = weight in tied or config.target_parameters
                if not is_target and f"{name}{LORA_A}" in adapter.tensors and not is_excused:
                    faults.append(f"adapts {name}, which the config does not target")
    if faults:
        raise InputError(
            f"{adapter.label} disagrees with its own config. It:{listed(faults)}\n"
            "It was not saved whole, or is for another base."
        )


def _experts_without_factors(adapter: Adapter, layers: Layers, config: Any) -> Iterator[str]:
    """Yields the single experts' projections that PEFT's `config` targets, and the adapter lacks.

    The model has no modules for them. Their names are those of the adapted ones, with the other
    numbers of a layer and of an expert.
    """
    from peft.tuners.tuners_utils import check_target_module_exists

    architecture, adapted = layers.architecture, set(adapter.adapted())
    examples = {_NUMBER.sub("{}", name): name for name in adapted - architecture.modules.keys()}
    for spelling, example in sorted(examples.items()):
        slot = slot_of(architecture, example)
        if slot is None or spelling.count("{}") != 2:
            continue
        for layer in sorted(set(_NUMBER.findall(".".join(architecture.shapes)))):
            for expert in range(architecture.shapes[slot.target][0]):
                name = spelling.replace("{}", layer, 1).replace("{}", str(expert))
                is_lacking = name not in adapted and check_target_module_exists(config, name)
                if is_lacking and slot_of(architecture, name):
                    yield name


def _check_stackable(
    adapters: Sequence[Adapter], saved: list[list[Edit]], updates: list[list[Edit]]
) -> None:
    """Raises InputError unless the adapters can be merged one after another.

    Two adapters may not bring different copies of one whole tensor, and a DoRA may not follow
    another adapter's update of the same weight.

    Args:
        saved: For each adapter, the edits that replace whole tensors.
        updates: For each adapter, its other edits.
    """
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


def _check_editable(
    edited: set[str], runtime: Mapping[str, Tensor], layers: Layers, model: Model
) -> None:
    """Raises InputError unless every tensor named in `edited` can be read and written back lazily.

    It cannot if the model lacks it, or if transformers reorders it on loading in a way that strides
    cannot express. Nor can experts be edited both as one fused tensor and one by one.
    """
    sources = layout_of(layers.architecture, model.tensors).sources
    unread = edited & layers.architecture.shapes.keys() - runtime.keys()
    if absent := sorted(unread - sources.keys()):
        raise InputError(
            f"{model.label} lacks these tensors, which the adapter changes:{listed(absent)}\n"
            "Set base to the whole model that was trained on."
        )
    if unread:
        raise InputError(
            f"transformers reorders these tensors of {model.label} when loading, in a way that "
            f"cannot be streamed:{listed(sorted(unread))}\n"
            "Merge with PEFT's merge_and_unload, and release that folder."
        )
    if both := sorted(name for name in edited if (edited - {name}) & set(sources.get(name, ()))):
        raise InputError(
            f"These experts are adapted both fused and one by one:{listed(both)}\n"
            "Merge one adapter, then use that release as the base of the other."
        )
