"""Plans the merge of a model's adapters, or the release of the adapter itself.

This module decides whether to merge, and refuses adapters and merges that would lose the training.
merge.py builds the merged tensors.
"""

import contextlib
import copy
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch

from weightship.changes import Change, action, remark
from weightship.checkpoints.base import check_bases
from weightship.checkpoints.checkpoint import Checkpoint
from weightship.checkpoints.files.known_names import CONFIG
from weightship.errors import InputError, listed
from weightship.model.architecture import architecture_of
from weightship.model.assembly import base_model
from weightship.model.lora import peft_layers
from weightship.model.lora.adapter import (
    EMBEDDING_B,
    EMBEDDING_FACTORS,
    FACTORS,
    LINEAR_FACTORS,
    LORA_A,
    Adapter,
)
from weightship.model.lora.config import check_mergeable, without_idle_settings
from weightship.model.lora.edits import Layers
from weightship.model.lora.extra_weights import with_trained_tensors
from weightship.model.lora.fitting import fitted_to_adapter, without_idle_towers
from weightship.model.lora.merge import MergeResult, WeightUpdate, merge
from weightship.model.lora.packing import needs_packing
from weightship.model.model import Model
from weightship.model.plan import Adapted, Plan
from weightship.model.private_settings import scrub
from weightship.model.runtime_tensors import TIE_FLAG, runtime_tensors
from weightship.progress import counted
from weightship.recipe.privacy import public_location
from weightship.recipe.settings import Loading
from weightship.references import hub_id_in_cache, is_hub_id
from weightship.tensors.arithmetic import repeatable_arithmetic
from weightship.tensors.byte_scans import find_non_finite
from weightship.tensors.compare import same_values
from weightship.tensors.dtypes import PLAIN_FLOATS, torch_dtype
from weightship.tensors.lazy import bytes_of

_MIN_RETAINED_SHARE = 0.5
_SLICES_PER_TENSOR = 4
_SLICE_ELEMENTS = 1 << 13


def plan_merge(plan: Plan) -> Plan:
    """Returns the plan with its adapters merged, or kept as an adapter if `lora.merge` is false.

    It also checks that each adapter's base is the one that it was trained on. A plan with no
    adapter keeps its model.

    Raises:
        InputError: An adapter is damaged, cannot be merged, changes nothing, or was trained on
            another base. Or `lora.merge` is true and there is no adapter.
    """
    plan = _merge_or_keep(plan.inputs.settings, plan)
    # Bases come last, since their hint, allow_other_base, cannot help a base of the wrong shape.
    return plan.after(plan.release, map(remark, check_bases(plan.inputs)))


def check_retained_share(plan: Plan, updates: Collection[WeightUpdate]) -> list[Change]:
    """Checks that most of the adapters' update survives rounding to the serving dtype.

    Args:
        updates: Each changed tensor before the merge and after it, not yet rounded.

    Returns:
        A remark that states the surviving share, or nothing if `updates` is empty.

    Raises:
        InputError: Rounding erases more than half, and `lora.allow_erased_update` is not set.
    """
    with repeatable_arithmetic():
        share = _retained_share(updates)
    dtypes = " and ".join(sorted({update.dtype for update in updates}))
    if share < _MIN_RETAINED_SHARE and not plan.inputs.settings.lora.allow_erased_update:
        raise InputError(
            f"Only {share:.0%} of the update of {plan.source.adapters[0].label} survives rounding "
            f"to {dtypes}.\nSet serving.dtype: float32, or accept the loss with "
            "lora.allow_erased_update: true."
        )
    return [remark(f"{share:.1%} of the update survives rounding to {dtypes}.")] if updates else []


def can_merge(plan: Plan) -> bool:
    """Tells whether an adapter that is planned to stay unmerged could be merged instead."""
    source, lora = plan.source, plan.inputs.settings.lora
    try:
        check_mergeable(source.adapters[0], base_is_residual=lora.base_is_residual)
        with repeatable_arithmetic():
            return _has_any_effect(
                merge(source.model, source.adapters, source.model).updates.values()
            )
    except InputError:
        return False


def _merge_or_keep(recipe: Loading, plan: Plan) -> Plan:
    """Plans the adapters' merge, or if `lora.merge` is false their release as an adapter.

    An adapter that holds a NaN or an infinity is refused first, as is one whose update is zero
    unless the recipe allows that. Under `lora.merge: auto` or false, a plan with no adapter is
    returned unchanged.

    Raises:
        InputError: `lora.merge` is true and there is no adapter, or an adapter is refused.
    """
    adapters = plan.source.adapters
    if not adapters:
        if recipe.lora.merge is True:
            raise InputError(
                f"lora.merge is true, but {plan.source.model.label} has no adapter.\n"
                "Check the checkpoint, or set lora.merge: auto."
            )
        return plan
    for adapter in adapters:
        _check_values(adapter, allow_zero=recipe.lora.allow_erased_update)
    return (
        _plan_unmerged_adapter(recipe, plan)
        if recipe.lora.merge is False
        else _plan_merged_model(recipe, plan)
    )


def _plan_merged_model(recipe: Loading, plan: Plan) -> Plan:
    """Returns the plan with all its adapters merged into the release, and the merge reported.

    Raises:
        InputError: An adapter cannot be merged. Or, without `lora.allow_erased_update`, the merge
            changes no weight or rounding erases most of the update.
    """
    adapters = plan.source.adapters
    for adapter in adapters:
        check_mergeable(adapter, base_is_residual=recipe.lora.base_is_residual)
    with repeatable_arithmetic():
        merged = merge(plan.source.model, adapters, plan.release.model, plan.source.combine)
        is_idle = not recipe.lora.allow_erased_update and not _has_any_effect(
            merged.updates.values()
        )
    if is_idle:
        raise _idle_error(adapters[0])
    changes = [_describe_merge(adapter, merged) for adapter in adapters]
    if how := plan.source.combine:
        seed = f", seed {how.seed}" if how.drops_at_random else ""
        changes.append(
            action(
                "Combined",
                "combine",
                f"their updates by `{how.method}` (density {how.density:g}{seed}).",
            )
        )
    if recipe.average == 1:  # Otherwise it is the mean that is rounded.
        updates = merged.updates if adapters[0].is_lora else _two_of_each_kind(merged.updates)
        changes += check_retained_share(plan, updates.values())
    if merged.model.json().get(TIE_FLAG) != plan.release.model.json().get(TIE_FLAG):
        changes.append(
            action(
                "Untied", "untie", "the embeddings, because the adapter changes one side of them."
            )
        )
    return plan.after(Adapted(merged.model), changes, merged.causes)


def _plan_unmerged_adapter(recipe: Loading, plan: Plan) -> Plan:
    """Plans the release as the adapter itself, with its base named so that others can find it.

    If the checkpoint holds base weights too, its trained biases and resized embeddings join the
    adapter, and any other changed weight raises InputError. The config's credentials are removed,
    and its local paths cut to a name.
    """
    (adapter,), model, inputs = plan.source.adapters, plan.source.model, plan.inputs
    assert inputs.checkpoint and inputs.base
    if adapter.is_lora:
        _check_factors_fit(adapter, Layers(architecture_of(model), model.tensors), model.label)
    else:
        _check_layers_load(adapter, model, allow_idle=recipe.lora.allow_erased_update)
    if not inputs.checkpoint.is_adapter_alone:
        # Whoever loads the adapter gets the named base's weights, not the checkpoint's.
        files = {**model.files, CONFIG: inputs.base.files[CONFIG]}
        base, _ = base_model(replace(model, files=files), inputs)
        adapter = with_trained_tensors(adapter, model, base)
        model = fitted_to_adapter(base, adapter)
    changes = [action("Kept", "keep", f"the adapter unmerged, for the base {inputs.base.label}.")]
    if adapter.is_lora:
        adapter, tower_changes = without_idle_towers(adapter, model)
        plain = without_idle_settings(adapter, base_is_residual=recipe.lora.base_is_residual)
        reset = [f"`{key}`" for key, value in plain.config.items() if value != adapter.config[key]]
        rest = f"{' and '.join(reset)} in the adapter's config, which only training needed."
        adapter = plain
        changes += [*tower_changes, *([action("Reset", "reset", rest)] if reset else [])]
    config = copy.deepcopy(dict(adapter.config))
    scrub(config)
    config |= _base_for_loaders(recipe, inputs.base, adapter.config)
    return plan.after(Adapted(model, (replace(adapter, config=config),)), changes)


def _base_for_loaders(
    recipe: Loading, base: Checkpoint, trained: Mapping[str, Any]
) -> dict[str, str | None]:
    """Returns the adapter config's `base_model_name_or_path` and `revision` for the release.

    They name the base by Hub id and revision wherever that is known, so that another machine can
    find it. Otherwise they give the base's location in a form that does not reveal this machine's
    folders.

    Args:
        trained: The adapter's config as training saved it.
    """
    named, revision = str(trained.get("base_model_name_or_path") or ""), trained.get("revision")
    location = base.origin.location
    is_copy = recipe.base and not (recipe.allow_other_base or recipe.lora.base_is_residual)
    if base.commit:
        asked = recipe.base.partition("@")[2] if recipe.base else revision
        name, revision = location, asked if asked and asked != "main" else base.commit
    elif in_cache := hub_id_in_cache(location):
        name, _, revision = in_cache.partition("@")
    elif is_hub_id(named) and is_copy:
        name = named
    else:
        name, revision = location, None
    name = name if name == named and is_hub_id(name) else public_location(name, recipe)
    return {"base_model_name_or_path": name, "revision": revision}


def _check_values(adapter: Adapter, *, allow_zero: bool) -> None:
    """Raises InputError if an adapter holds a NaN or an infinity, or if its update is zero.

    The update is zero if `lora_alpha` is, or if all its tensors are zero apart from those that
    start out non-zero, such as `lora_A`.

    Args:
        allow_zero: Whether to accept an update of zero.
    """
    broken, is_zero = [], adapter.is_lora  # Other methods start from other values than zero.
    for key, tensor in adapter.tensors.items():
        for tile in tensor.tiles() if tensor.dtype in PLAIN_FLOATS else ():
            if fault := find_non_finite(bytes_of(tile.contiguous()), tensor.dtype):
                broken.append(f"{key} holds {fault}")
                break
            # One factor of each pair starts at zero, so the other says nothing of training.
            if is_zero and not key.endswith((LORA_A, EMBEDDING_B, ".base_layer.weight")):
                is_zero = not tile.any()
    if broken:
        raise InputError(
            f"{adapter.label} is not finite:{listed(broken)}\n"
            "Training diverged or the file is damaged; use an earlier checkpoint."
        )
    modules = adapter.modules(*FACTORS) if adapter.is_lora else ()
    if modules and not allow_zero and not any(map(replace(adapter, weight=1).scale, modules)):
        raise InputError(
            f"{adapter.label} changes nothing: its config gives lora_alpha as 0, as some trainers "
            "write when they do not know it.\nSet lora.alpha to the lora_alpha used in training."
        )
    if is_zero and not allow_zero:
        raise InputError(
            f"{adapter.label} changes nothing: every lora_B is zero, as before training.\n"
            "Check how it was saved, or accept that with lora.allow_erased_update: true."
        )


def _check_factors_fit(adapter: Adapter, layers: Layers, base: str) -> None:
    """Raises InputError unless the adapter's factors come in pairs and name layers of the base.

    This is for an adapter that stays unmerged; a merge checks more. `base` is the base's label.
    """
    faults = []
    for pair in (LINEAR_FACTORS, EMBEDDING_FACTORS):
        for module in adapter.modules(*pair):
            faults += [f"{module}{s} is missing" for s in pair if module + s not in adapter.tensors]
            if not layers.has_layer(module):
                faults.append(f"{module} is no layer of the base")
    if faults:
        raise InputError(f"{adapter.label} does not fit {base}:{listed(faults)}")
    if needs_packing(adapter, layers.architecture):
        raise InputError(
            f"{adapter.label} has factors for single experts or routers, which are no layers in "
            f"{layers.architecture.name}, and PEFT cannot convert them.\nSet lora.merge: true."
        )


def _check_layers_load(adapter: Adapter, base: Model, *, allow_idle: bool) -> None:
    """Raises InputError unless PEFT loads all of an adapter that is no LoRA, and it has an effect.

    This is for an adapter that stays unmerged. With `allow_idle`, it need not have an effect.
    """
    weights = runtime_tensors(base)
    edits = list(peft_layers.edits(adapter, base, weights))
    pairs = ((weights[e.target], e.apply(weights[e.target])) for e in edits if e.target in weights)
    # A layer that PEFT cannot merge is a reason to keep the adapter, and shows nothing here.
    with contextlib.suppress(peft_layers.CannotMerge), repeatable_arithmetic():
        if not (allow_idle or adapter.saved()) and all(same_values(*pair) for pair in pairs):
            raise _idle_error(adapter)


def _idle_error(adapter: Adapter) -> InputError:
    """Returns the error for an adapter whose merge leaves every weight as it is."""
    return InputError(
        f"Merging {adapter.label} changes no weight, so the release would be its base.\n"
        "Check how it was saved, or accept that with lora.allow_erased_update: true."
    )


def _two_of_each_kind(updates: Mapping[str, WeightUpdate]) -> dict[str, WeightUpdate]:
    """Returns the first and last update of each kind of tensor, such as every `q_proj.weight`.

    PEFT's layers merge a whole module for any sample of it, so sampling all would double the work.
    A kind of layer that PEFT cannot merge still shows here, before anything is written.
    """
    kinds: dict[object, list[str]] = {}
    for name, update in updates.items():
        kinds.setdefault((*name.split(".")[-2:], update.before.shape), []).append(name)
    return {name: updates[name] for names in kinds.values() for name in (names[0], names[-1])}


def _describe_merge(adapter: Adapter, merged: MergeResult) -> Change:
    """Returns the change that reports one adapter's merge: its kind, rank, alpha and modules.

    It reads like "Merged a LoRA (r=8, alpha=16) into 14 modules."
    """
    config = adapter.config
    kind = "DoRA" if config.get("use_dora") else "rsLoRA" if config.get("use_rslora") else "LoRA"
    weight = f", weight {adapter.weight:g}" if adapter.weight != 1 else ""
    saved = f", with {counted(len(adapter.saved()), 'saved tensor')}" if adapter.saved() else ""
    if not adapter.is_lora:
        cause = adapter.method.lower()
        count = len({name.rpartition(".")[0] for name, why in merged.causes if why == cause})
        rest = f"an adapter of the method {adapter.method} into {counted(count, 'module')}{saved}."
        return action("Merged", "merge", rest)
    return action(
        "Merged",
        "merge",
        f"a {kind} (r={config['r']}, alpha={config['lora_alpha']:g}{weight}) into "
        f"{counted(len(adapter.modules(*FACTORS)), 'module')}{saved}.",
    )


def _has_any_effect(updates: Iterable[WeightUpdate]) -> bool:
    """Tells whether any tensor differs after its update, before rounding.

    Reading stops at the first piece that differs, which is usually the very first.
    """
    return not all(same_values(update.before, update.after) for update in updates)


def _retained_share(updates: Iterable[WeightUpdate]) -> float:
    """Estimates the share of the updates, from 0 to 1, that is retained after rounding.

    The share is `1 - sum(rounding error ** 2) / sum(update ** 2)`, taken on a few slices of each
    tensor. It is 1 if the slices show no update.
    """
    update_energy = error_energy = 0.0
    for update in updates:
        if update.dtype not in PLAIN_FLOATS or not update.after.numel:
            continue
        before, after, total = update.before.reader(), update.after.reader(), update.after.numel
        size = min(_SLICE_ELEMENTS, math.ceil(total / _SLICES_PER_TENSOR))
        # Not `slice_bounds`: here each slice stands for the quarter of the tensor that it starts.
        for start in range(0, total, math.ceil(total / _SLICES_PER_TENSOR)):
            stop = min(start + size, total)
            exact = after(start, stop).float()
            weight = total / (_SLICES_PER_TENSOR * size)
            change = _sum_of_squares(exact - before(start, stop).float())
            if not change:
                continue  # A saved copy of the base's tensor, or rows that training never met.
            update_energy += weight * change
            error = exact.to(torch_dtype(update.dtype)).float() - exact
            # An overflow is reported by name when the tensor is written.
            error_energy += weight * _sum_of_squares(error.nan_to_num(0.0, 0.0, 0.0))
    return max(0.0, 1.0 - error_energy / update_energy) if update_energy > 0 else 1.0


def _sum_of_squares(values: torch.Tensor) -> float:
    """Returns the sum of the values' squares, taken in float64."""
    return float(values.double().square().sum())
