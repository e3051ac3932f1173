"""`Trainer`, which describes one trainer's checkpoints, and the list of all trainers.

General code consults `all_trainers()`. `Scores` is what a trainer recorded about its checkpoints,
by which the recipe's `pick` finds the best. The last three functions help a trainer's module to
read its scores.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import math
import pkgutil
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from weightship.checkpoints import trainers
from weightship.errors import InputError
from weightship.tensors.dtypes import PLAIN_FLOATS
from weightship.tensors.lazy import Tensor

if TYPE_CHECKING:  # `formats` imports this module, so importing it here would be a cycle.
    from weightship.checkpoints.formats.weights import Hints, Weights
    from weightship.recipe.settings import Metric
    from weightship.storage.folders import Location


@dataclass(frozen=True, kw_only=True)
class Trainer:
    """Describes where one trainer's checkpoints differ from what general code assumes.

    A trainer sets only the fields that it needs. Patterns are regular expressions that match a
    whole name or path. Every trainer is asked about every checkpoint, so a pattern or a reader must
    answer only for what that trainer wrote. No reader may import torch.

    Attributes:
        name: What a sentence calls the trainer.
        step_folder: A pattern for the name of a checkpoint's folder, with the step as its first
            group. Common names, such as `step_100` or `epoch-3`, are known without it.
        step_file: The same, for a checkpoint that is one file.
        suffix: The file suffix of its checkpoints, where their names have nothing else in common.
        model_path: A pattern for the path of a model that lies below its step's folder, with the
            path of that folder as its first group.
        last_file: The file that it writes last into a step's folder. A pattern passes over a folder
            without this file if a sibling has it. Without such a sibling, the folder may be another
            tool's, so only the integrity of its files decides.
        read_weights: Opens its weights, config and adapter, where no general format finds them.
            Returns None for another trainer's checkpoint.
        read_scores: Reads the scores of a training, given its newest checkpoint and the metric that
            the recipe names, if any. Returns None for another trainer's checkpoint.
        why_no_scores: What a checkpoint lacks for `read_scores`, as a clause that follows "it",
            such as "has no trainer_state.json".
        argument_files: The files that hold its arguments, as JSON, YAML or `torch.save` wrote them.
        ignored_files: For each reason in `files.ignored`, a pattern of the files that stay out of a
            release.
        ignored_folders: The same, for folders.
        merged_marker: A file which shows that the model in its folder has the adapter merged.
        unmerged_adapter: The subfolder in which it saves an adapter beside the frozen base.
    """

    name: str
    step_folder: str | None = None
    step_file: str | None = None
    suffix: str | None = None
    model_path: str | None = None
    last_file: str | None = None
    read_weights: Callable[[Location, Hints], Weights | None] | None = None
    read_scores: Callable[[str, Metric | None], Scores | None] | None = None
    why_no_scores: str | None = None
    argument_files: tuple[str, ...] = ()
    ignored_files: Mapping[str, str] = field(default_factory=dict)
    ignored_folders: Mapping[str, str] = field(default_factory=dict)
    merged_marker: str | None = None
    unmerged_adapter: str | None = None


@dataclass(frozen=True)
class Scores:
    """The values of one metric over the checkpoints of a training.

    Attributes:
        metric: The metric's name. None where the trainer names its best checkpoint, and nothing
            tells by which metric.
        direction: "min" if a lower score is better, or "max".
        values: The finite scores, by the name of a checkpoint, which may have been deleted by now.
        best: The name of the checkpoint that the trainer recorded as best. None if the recipe names
            a metric of its own.
    """

    metric: str | None
    direction: str
    values: Mapping[str, float]
    best: str | None = None

    def cost(self, name: str) -> float:
        """Returns a checkpoint's score, negated if higher is better, or infinity if it has none."""
        if name not in self.values:
            return math.inf
        return self.values[name] if self.direction == "min" else -self.values[name]


@functools.cache
def all_trainers() -> tuple[Trainer, ...]:
    """Returns the `TRAINER` of each module in this package, in the order of the modules' names."""
    names = sorted(each.name for each in pkgutil.iter_modules(trainers.__path__))
    modules = (importlib.import_module(f"{trainers.__name__}.{name}") for name in names)
    return tuple(module.TRAINER for module in modules if hasattr(module, "TRAINER"))


def read_scores(newest: str, wanted: Metric | None) -> Scores:
    """Reads one metric's value for each checkpoint of a training, as `newest` records them.

    `newest` is the path of the newest checkpoint, from any supported trainer. The metric is
    `wanted`, or else the one by which the trainer chose its own best checkpoint. Raises InputError
    if no scores are recorded.
    """
    for trainer in all_trainers():
        if trainer.read_scores and (scores := trainer.read_scores(newest, wanted)):
            return scores
    lacks = ", and ".join(each.why_no_scores for each in all_trainers() if each.why_no_scores)
    raise InputError(
        f"{newest} records no score: it {lacks}.\nRemove pick, or name one checkpoint."
    )


def recorded_basename(path: object) -> str | None:
    """Returns the last component of a path that a trainer recorded, or None if there is no path.

    Only that component is of use: the folder may have moved since, or have been on Windows.
    """
    return re.split(r"[/\\]", path.rstrip("/\\"))[-1] or None if isinstance(path, str) else None


def as_number(value: object) -> float:
    """Returns a number or a one-element tensor as a float, and anything else as NaN."""
    if isinstance(value, Tensor) and value.numel == 1:
        from weightship.tensors.arrays import convert_dtype

        values = value.array_reader()(0, 1)
        is_narrow = value.dtype in PLAIN_FLOATS and value.dtype != "float64"
        return float((convert_dtype(values, value.dtype, "float32") if is_narrow else values)[0])
    with contextlib.suppress(OverflowError):
        if isinstance(value, int | float) and not isinstance(value, bool):
            return float(value)
    return math.nan


def finite_only(values: Mapping[str, float]) -> dict[str, float]:
    """Drops the scores that are NaN or infinite."""
    return {name: value for name, value in values.items() if math.isfinite(value)}
