"""The description of a trainer, and the list of all trainers that general code consults."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from weightship.checkpoints import trainers

if TYPE_CHECKING:  # These modules consult the list of trainers themselves.
    from weightship.checkpoints.formats.weights import Hints, Weights
    from weightship.checkpoints.trainers.scores import Scores
    from weightship.recipe.model import Metric
    from weightship.storage.folders import Location


@dataclass(frozen=True, kw_only=True)
class Trainer:
    """Where one trainer's checkpoints differ from what general code assumes.

    A trainer sets only the fields that it needs. Patterns are regular expressions that match a
    whole name or path. Every trainer is asked about every checkpoint, so a pattern or a reader
    must answer only for what that trainer wrote. None of them may import torch.

    Attributes:
        name: What a sentence calls the trainer.
        step_folder: A pattern for the name of a checkpoint's folder, with the step as its first
            group. Common names, such as `step_100` or `epoch-3`, are known without it.
        step_file: The same, for a checkpoint that is one file.
        suffix: Marks its checkpoints, where their names have nothing else in common.
        model_path: A pattern for the path of a model that lies below its step's folder, with the
            path of that folder as its first group.
        last_file: The file that it writes last into a `step_folder`, which is unfinished without.
        read_weights: Opens its weights, config and adapter, where no general format finds them.
            Returns None for another trainer's checkpoint.
        read_scores: Reads the scores of a training, given its newest checkpoint and the metric
            that the recipe names, if any. Returns None for another trainer's checkpoint.
        why_no_scores: What a checkpoint lacks for `read_scores`, as a clause that follows "it".
        argument_files: The files that hold its arguments, as JSON, YAML or `torch.save` wrote them.
        left_files: For each reason in `files.ignored`, a pattern of the files that stay behind.
        left_folders: The same, for folders.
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
    left_files: Mapping[str, str] = field(default_factory=dict)
    left_folders: Mapping[str, str] = field(default_factory=dict)
    merged_marker: str | None = None
    unmerged_adapter: str | None = None


@functools.cache
def all_trainers() -> tuple[Trainer, ...]:
    """Returns the `TRAINER` of each module in this package that has one, by the module's name."""
    names = sorted(each.name for each in pkgutil.iter_modules(trainers.__path__))
    modules = (importlib.import_module(f"{trainers.__name__}.{name}") for name in names)
    return tuple(module.TRAINER for module in modules if hasattr(module, "TRAINER"))
