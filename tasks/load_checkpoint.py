"""load-checkpoint: from a checkpoint to a first plan, with every shape checked."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from weightship.checkpoints.inputs import Inputs
from weightship.checkpoints.opening import open_model
from weightship.checkpoints.training import picking
from weightship.model.libraries import torch_lock
from weightship.model.plan import Plan
from weightship.recipe.loading import from_arguments
from weightship.recipe.model import Files, Loading, Lora, Metric, Serving
from weightship.release.lineage import EarlierReleases
from weightship.tasks._step import step


@step("load-checkpoint")
@torch_lock()
def load_checkpoint(
    checkpoint: str | Path | Sequence[str | Path] | Inputs,
    *,
    dtype: str = "keep",
    pick: str | Metric | Mapping[str, Any] | None = None,
    average: int = 1,
    base: str | Path | None = None,
    state_key: str | None = None,
    lora: Lora | Mapping[str, Any] | None = None,
    files: Files | Mapping[str, Any] | None = None,
    config: Mapping[str, Any] | None = None,
    generation: Mapping[str, Any] | None = None,
    value_head: str | None = None,
    allow_other_base: bool = False,
    fill_missing_from_base: bool = False,
    trust_remote_code: bool = False,
) -> Plan:
    """Reads a checkpoint's names, shapes and settings. No weight moves until the plan is saved.

    The keywords are the recipe's keys of those names, and `dtype` is its `serving.dtype`. The
    `Inputs` of a recipe's run were opened with the recipe's, and take only `dtype`.
    """
    label = "The call of load_checkpoint"
    serving = from_arguments(Serving, {"dtype": dtype}, label)
    if not isinstance(checkpoint, Inputs):
        given = {
            "checkpoint": checkpoint or "",
            "pick": pick,
            "average": average,
            "base": base,
            "state_key": state_key,
            "lora": lora,
            "files": files,
            "config": config,
            "generation": generation,
            "value_head": value_head,
            "allow_other_base": allow_other_base,
            "fill_missing_from_base": fill_missing_from_base,
            "trust_remote_code": trust_remote_code,
        }
        settings = from_arguments(Loading, given, label)
        settings = settings.model_copy(update={"folder": str(Path.cwd())})
        checkpoint = open_model(picking.pick(settings), settings, EarlierReleases())
    from weightship.model.load import first_plan

    return first_plan(checkpoint, serving.dtype)
