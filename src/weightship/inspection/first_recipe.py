"""Drafts a recipe from what a checkpoint holds, for `weightship init`."""

import json
import os
import re
from pathlib import Path

from weightship.checkpoints.base import resolve_named_base
from weightship.checkpoints.checkpoint import Checkpoint, open_checkpoint
from weightship.checkpoints.files.known_names import ADAPTER_CONFIG, CONFIG
from weightship.checkpoints.keys import has_lora
from weightship.checkpoints.trainers.hf_trainer import (
    TRAINER_STATE,
    logged_metrics,
    read_trainer_state,
    recorded_best,
)
from weightship.checkpoints.training.picking import list_step_folders
from weightship.checkpoints.training.steps import glob_for_series
from weightship.checkpoints.training_settings import read_training_config
from weightship.progress import counted
from weightship.references import path_or_hub_id
from weightship.storage.paths import file_at

_OPTIONS = """
# vocab:
#   add_tokens: ["<laugh>"]
#   pad_to_multiple: 64
# serving:
#   dtype: bfloat16
# schedule: "0 3 * * *"
"""


def draft_recipe(reference: str, folder: Path) -> tuple[str, list[str]]:
    """Returns the text of a first recipe, and the keys that the user still has to fill in.

    Args:
        reference: A checkpoint, or a training run's folder. For a run, the recipe gets a pattern
            that matches all its checkpoints.
        folder: Where the recipe will lie. Nearby paths are written relative to it.
    """
    run = path_or_hub_id(reference, Path.cwd())
    saves = list_step_folders(run)
    # A Trainer writes its state last, so a save that has none may still be under way.
    save = next((each for each in saves if file_at(f"{each}/{TRAINER_STATE}")), None)
    checkpoint = open_checkpoint(save or next(iter(saves), reference))
    origin, weights, questions = checkpoint.origin, checkpoint.weights, []

    def path(text: str) -> str:
        """Formats a location as a YAML value, relative to the recipe unless that needs `../../`."""
        relative = os.path.relpath(text, folder) if text.startswith("/") else text
        return _as_yaml_value(text if relative.startswith("../../") else relative)

    is_numbered = origin.step is not None or origin.name in ("final_model", "last", "model")
    name = Path(origin.location).parent.name if is_numbered else origin.name
    series = f"{run}/{glob_for_series(Path(saves[0]).name)}" if saves else None
    lines = [
        f"# {counted(len(weights.tensors), 'tensor')} ({weights.format}): "
        f"{_describe_kind(checkpoint)}.",
        f"name: {_as_yaml_value(name.lstrip('.')[:100] or 'model')}",
        f"checkpoint: {path(series or origin.location)}",
    ]
    if saves:
        lines += _pick_lines(save) if save else []
    elif origin.step is not None:
        parent, _, last = origin.location.rpartition("/")
        pattern = f"{parent}/{re.sub(r'[0-9]+', '*', last)}"
        lines.append(f"# For the newest one each time, use: {path(pattern)}")
    if checkpoint.is_adapter_alone or CONFIG not in checkpoint.files:
        # A base that the checkpoint names is only a comment, since a run finds it anyway. Setting
        # `base` would keep a QLoRA from being merged as it was trained.
        base = resolve_named_base(checkpoint, checkpoint.files.get(ADAPTER_CONFIG))
        lines.append(f"# base: {path(base)}" if base else "base:  # The model's folder or Hub id.")
        questions += [] if base else ["base"]
    if has_lora(checkpoint.weights.tensors):
        lines += ["lora:", "  merge: true"]
        if ADAPTER_CONFIG not in checkpoint.files and not read_training_config(checkpoint):
            lines.append("  alpha:  # The lora_alpha used in training.")
            questions.append("lora.alpha")
    lines += ["output: releases/{name}/{id}", "latest: releases/{name}/latest"]
    return "\n".join(lines) + "\n" + _OPTIONS, questions


def _pick_lines(newest: str) -> list[str]:
    """Returns the lines of a drafted recipe that choose which of a run's checkpoints to release.

    They follow from the trainer_state.json in the checkpoint `newest`. If that records a best
    checkpoint, the line is `pick: best`. If it only has an `eval_loss`, the lines are a comment
    that suggests picking by it. Otherwise there are none.
    """
    state = read_trainer_state(newest)
    if recorded_best(state):
        return ["pick: best  # As the Trainer recorded it. Or: newest."]
    if "eval_loss" in logged_metrics(state):
        return ["# For the best one in place of the newest:", "# pick: {metric: eval_loss}"]
    return []


def _describe_kind(checkpoint: Checkpoint) -> str:
    """Says whether a checkpoint is an adapter, a model with its LoRA, or a whole model."""
    if checkpoint.is_adapter_alone:
        return "an adapter"
    return "a model with its LoRA" if has_lora(checkpoint.weights.tensors) else "a whole model"


def _as_yaml_value(text: str) -> str:
    """Writes text as a recipe's value: bare if that is safe, and else quoted, with `${` escaped."""
    is_plain = re.fullmatch(r"[\w./][\w./*@=-]*", text) and text.lower() != "null"
    return text if is_plain else json.dumps(text.replace("${", "$${"), ensure_ascii=False)
