"""Plans the sums that fold the adapters into the weights, or the release of the adapter itself."""

import copy
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from weightship.changes import Change, action, remark
from weightship.checkpoints.base import check_bases
from weightship.checkpoints.checkpoint import Checkpoint
from weightship.checkpoints.files.known_names import CONFIG
from weightship.errors import InputError, listed
from weightship.model.architecture import architecture_of
from weightship.model.assembly import base_model
from weightship.model.lora.accounting import check_fit
from weightship.model.lora.adapter import FACTORS, Adapter
from weightship.model.lora.edits import Layers
from weightship.model.lora.fitting import fitted_to_adapter
from weightship.model.lora.merge import Update, merge
from weightship.model.lora.releasing import with_trained_tensors
from weightship.model.lora.settings import check_mergeable
from weightship.model.lora.survival import changes_anything, surviving_share
from weightship.model.plan import Adapted, Plan
from weightship.model.private_settings import scrub
from weightship.model.runtime import TIE_FLAG
from weightship.progress import counted
from weightship.recipe.model import Loading
from weightship.recipe.privacy import public_location
from weightship.references import hub_id_in_cache, is_hub_id
from weightship.tensors.dtypes import PLAIN_FLOATS
from weightship.tensors.finite import fault_in
from weightship.tensors.lazy import bytes_of
from weightship.tensors.threads import repeatable_arithmetic

_MOST_SURVIVES = 0.5


def plan_merge(plan: Plan) -> Plan:
    plan = _with_adapters(plan.inputs.settings, plan)
    # Afterwards, since allow_other_base is no way out for a base of the wrong shape.
    return plan.after(plan.release, map(remark, check_bases(plan.inputs)))


def check_survival(plan: Plan, updates: Collection[Update]) -> list[Change]:
    """Refuses where rounding erases most of the update, and says how much is left."""
    with repeatable_arithmetic():
        share = surviving_share(updates)
    dtypes = " and ".join(sorted({update.dtype for update in updates}))
    if share < _MOST_SURVIVES and not plan.inputs.settings.lora.allow_erased_update:
        raise InputError(
            f"Only {share:.0%} of the update of {plan.source.adapters[0].label} survives rounding "
            f"to {dtypes}.\nSet serving.dtype: float32, or accept the loss with "
            "lora.allow_erased_update: true."
        )
    return [remark(f"{share:.1%} of the update survives rounding to {dtypes}.")] if updates else []


def _with_adapters(recipe: Loading, plan: Plan) -> Plan:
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
    return _keep_adapter(recipe, plan) if recipe.lora.merge is False else _merge(recipe, plan)


def _merge(recipe: Loading, plan: Plan) -> Plan:
    adapters = plan.source.adapters
    for adapter in adapters:
        check_mergeable(adapter, base_is_residual=recipe.lora.base_is_residual)
    with repeatable_arithmetic():
        merged = merge(plan.source.model, adapters, plan.release.model, plan.source.combine)
        is_idle = not recipe.lora.allow_erased_update and not changes_anything(
            merged.updates.values()
        )
    if is_idle:
        raise InputError(
            f"Merging {adapters[0].label} changes no weight, so the release would be its base.\n"
            "Check how it was saved, or accept that with lora.allow_erased_update: true."
        )
    changes = [_describe(adapter) for adapter in adapters]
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
        changes += check_survival(plan, merged.updates.values())
    if merged.model.json().get(TIE_FLAG) != plan.release.model.json().get(TIE_FLAG):
        changes.append(
            action(
                "Untied", "untie", "the embeddings, because the adapter changes one side of them."
            )
        )
    return plan.after(Adapted(merged.model), changes, merged.causes)


def _keep_adapter(recipe: Loading, plan: Plan) -> Plan:
    (adapter,), model, inputs = plan.source.adapters, plan.source.model, plan.inputs
    assert inputs.checkpoint and inputs.base
    check_fit(adapter, Layers(architecture_of(model), model.tensors), model.label)
    if not inputs.checkpoint.is_adapter_alone:
        # Whoever loads the adapter gets the named base's weights, not the checkpoint's.
        files = {**model.files, CONFIG: inputs.base.files[CONFIG]}
        base, _ = base_model(replace(model, files=files), inputs)
        adapter = with_trained_tensors(adapter, model, base)
        model = fitted_to_adapter(base, adapter)
    config = copy.deepcopy(dict(adapter.config))
    scrub(config)
    config |= _base_for_loaders(recipe, inputs.base, adapter.config)
    return plan.after(
        Adapted(model, (replace(adapter, config=config),)),
        [action("Kept", "keep", f"the adapter unmerged, for the base {inputs.base.label}.")],
    )


def _base_for_loaders(
    recipe: Loading, base: Checkpoint, trained: Mapping[str, Any]
) -> dict[str, str | None]:
    """The base as another machine can find it: by Hub id and revision, wherever that is known."""
    named, revision = str(trained.get("base_model_name_or_path") or ""), trained.get("revision")
    location = base.origin.location
    if base.commit:
        asked = recipe.base.partition("@")[2] if recipe.base else revision
        name, revision = location, asked if asked and asked != "main" else base.commit
    elif in_cache := hub_id_in_cache(location):
        name, _, revision = in_cache.partition("@")
    elif is_hub_id(named) and recipe.base and not recipe.allow_other_base:
        name = named  # The recipe's base is a copy of it.
    else:
        name, revision = location, None
    name = name if name == named and is_hub_id(name) else public_location(name, recipe)
    return {"base_model_name_or_path": name, "revision": revision}


def _check_values(adapter: Adapter, *, allow_zero: bool) -> None:
    broken, is_zero = [], True
    for key, tensor in adapter.tensors.items():
        for tile in tensor.tiles() if tensor.dtype in PLAIN_FLOATS else ():
            if fault := fault_in(bytes_of(tile.contiguous()), tensor.dtype):
                broken.append(f"{key} holds {fault}")
                break
            # One factor of each pair starts at zero, so the other says nothing of training.
            if is_zero and not key.endswith((FACTORS[0], FACTORS[3], ".base_layer.weight")):
                is_zero = not tile.any()
    if broken:
        raise InputError(
            f"{adapter.label} is not finite:{listed(broken)}\n"
            "Training diverged or the file is damaged; use an earlier checkpoint."
        )
    modules = adapter.modules(*FACTORS)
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


def _describe(adapter: Adapter) -> Change:
    config = adapter.config
    kind = "DoRA" if config.get("use_dora") else "rsLoRA" if config.get("use_rslora") else "LoRA"
    weight = f", weight {adapter.weight:g}" if adapter.weight != 1 else ""
    saved = f", with {counted(len(adapter.saved()), 'saved tensor')}" if adapter.saved() else ""
    return action(
        "Merged",
        "merge",
        f"a {kind} (r={config['r']}, alpha={config['lora_alpha']:g}{weight}) into "
        f"{counted(len(adapter.modules(*FACTORS)), 'module')}{saved}.",
    )
