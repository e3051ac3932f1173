"""Reads the losses that a Trainer logged, as a curve that is small enough to store in a release."""

import contextlib
import itertools
import re
import statistics

from weightship.checkpoints.checkpoint import Checkpoint
from weightship.checkpoints.inputs import Inputs
from weightship.checkpoints.trainers.hf_trainer import (
    TRAINER_STATE,
    Json,
    logged_metrics,
    read_trainer_state,
)
from weightship.checkpoints.training.origin import TrainerLog
from weightship.checkpoints.training.run import TrainingRun
from weightship.checkpoints.training.steps import step_folder
from weightship.errors import InputError
from weightship.storage.text import read_json_object

MAX_POINTS = 150
MAX_SERIES = 4

# The values of each loss, by the loss's name and then by step.
Curve = dict[str, dict[int, float]]


def read_training_curve(inputs: Inputs) -> Curve:
    """Returns the training and evaluation losses that the Trainer logged, by name and then step.

    They go as far as training has, which may be past the checkpoint being released. At most
    `MAX_SERIES` losses are kept, each averaged down to at most `MAX_POINTS` points. The result is
    empty if no trainer_state.json can be read.
    """
    assert inputs.checkpoint and inputs.training
    with contextlib.suppress(InputError):  # Only a Trainer writes a state.
        metrics = logged_metrics(_read_furthest_state(inputs.checkpoint, inputs.training))
        losses = [name for name in metrics if re.fullmatch(r"(eval_\w*)?loss", name, re.ASCII)]
        return {name: _downsample(metrics[name]) for name in losses[:MAX_SERIES]}
    return {}


def is_curve_of(curve: Curve, log: TrainerLog) -> bool | None:
    """Tells whether the loss curve stored in a release was computed from the Trainer's `log`.

    Only the steps that both cover are compared. Returns None if there are none.
    """
    logged, verdicts = logged_metrics({"log_history": log}), []
    for name, points in curve.items():
        values = dict(_by_step(logged.get(name, {})))
        ends = [step for step in sorted(points) if step <= max(values, default=-1)]
        for start, end in itertools.pairwise([-1, *ends]):
            group = [value for step, value in values.items() if start < step <= end]
            verdicts.append(bool(group) and _rounded_mean(group) == points[end])
    return all(verdicts) if verdicts else None


def _read_furthest_state(checkpoint: Checkpoint, training: TrainingRun) -> Json:
    """Reads the trainer_state.json of the highest step of `training`, or else of `checkpoint`.

    Returns {} if no highest step is known and the checkpoint has no such file.
    """
    if training.furthest is None:
        found = checkpoint.location.folder.find(TRAINER_STATE)
        return read_json_object(found.open()) if found else {}
    with contextlib.suppress(InputError):  # Rotated away just now.
        return read_trainer_state(training.furthest)
    return read_trainer_state(step_folder(checkpoint.label))


def _downsample(by_checkpoint: dict[str, float]) -> dict[int, float]:
    """Reduces losses keyed by `checkpoint-N` to at most `MAX_POINTS` points, keyed by step.

    Each point is the mean of a run of consecutive values, placed at the run's last step.
    """
    points = _by_step(by_checkpoint)
    size = -(-len(points) // MAX_POINTS)
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return {group[-1][0]: _rounded_mean([value for _, value in group]) for group in groups}


def _by_step(by_checkpoint: dict[str, float]) -> list[tuple[int, float]]:
    """Turns `{"checkpoint-5": 0.3, ...}` into `[(5, 0.3), ...]`, sorted by step."""
    return sorted((int(name.partition("-")[2]), value) for name, value in by_checkpoint.items())


def _rounded_mean(values: list[float]) -> float:
    """Returns the mean of `values`, rounded to five significant digits."""
    return float(f"{statistics.mean(values):.5g}")
