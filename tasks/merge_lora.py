"""merge-LoRA: plans the sums that fold the adapters into the weights."""

from collections.abc import Mapping
from typing import Any

from weightship.errors import InputError
from weightship.model.libraries import torch_lock
from weightship.model.plan import Plan
from weightship.recipe.loading import from_arguments
from weightship.recipe.model import Loading, Lora
from weightship.tasks._step import step
from weightship.tasks.load_checkpoint import load_checkpoint


@step("merge-LoRA")
@torch_lock()
def merge_lora(plan: Plan, lora: Lora | Mapping[str, Any] | None = None) -> Plan:
    """Merges any adapters, and then takes any average. `lora` is by default load_checkpoint's."""
    from weightship.model.average import plan_average
    from weightship.model.lora.planning import plan_merge

    if plan.edits:
        raise InputError("merge_lora takes the plan that load_checkpoint returned, and runs once.")
    settings = plan.inputs.settings
    wanted = settings.lora if lora is None else from_arguments(Lora, lora, "merge_lora's lora")
    if wanted != settings.lora:  # Its further adapters and its alpha are read while loading.
        same = {key: getattr(settings, key) for key in Loading.model_fields if key != "lora"}
        del same["written"], same["folder"], same["pick"]  # They have been picked.
        reloaded = load_checkpoint(**same, lora=wanted, dtype=plan.dtype)
        plan.inputs.check_unchanged()
        plan = reloaded.replace(inputs=reloaded.inputs.replace(ranking=plan.inputs.ranking))
    plan = plan_merge(plan)
    return (plan_average(plan) if plan.averaged else plan).replace(edits=(merge_lora.name,))
