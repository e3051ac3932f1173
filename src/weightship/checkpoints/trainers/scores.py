"""The scores that a trainer recorded for its checkpoints, by which `pick` finds the best."""

import contextlib
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

from weightship.checkpoints.trainers.trainer import all_trainers
from weightship.errors import InputError
from weightship.recipe.model import Metric
from weightship.tensors.dtypes import PLAIN_FLOATS
from weightship.tensors.lazy import Tensor


@dataclass(frozen=True)
class Scores:
    """One metric over a training.

    Attributes:
        metric: None where the trainer names its best checkpoint, and nothing tells by what.
        values: The finite scores, by the name of a checkpoint, which may be gone by now.
        best: The name of the one that the trainer recorded as best, if that was asked for.
    """

    metric: str | None
    direction: str
    values: Mapping[str, float]
    best: str | None = None

    def cost(self, name: str) -> float:
        """Returns a checkpoint's score such that lower is better. With none, it is infinite."""
        if name not in self.values:
            return math.inf
        return self.values[name] if self.direction == "min" else -self.values[name]


def read_scores(newest: str, wanted: Metric | None) -> Scores:
    """Reads a training's scores from its newest checkpoint, whichever trainer saved that.

    With no `wanted` metric, they are those by which the trainer chose its own best checkpoint.
    """
    for trainer in all_trainers():
        if trainer.read_scores and (scores := trainer.read_scores(newest, wanted)):
            return scores
    lacks = ", and ".join(each.why_no_scores for each in all_trainers() if each.why_no_scores)
    raise InputError(
        f"{newest} records no score: it {lacks}.\nRemove pick, or name one checkpoint."
    )


def last_name(path: object) -> str | None:
    """Returns the last name in a recorded path, which may be outdated or of another system."""
    return re.split(r"[/\\]", path.rstrip("/\\"))[-1] or None if isinstance(path, str) else None


def as_number(value: object) -> float:
    """Returns a recorded value as a float, or NaN if it is not one number."""
    if isinstance(value, Tensor) and value.numel == 1:
        from weightship.tensors.arrays import converted

        values = value.array_reader()(0, 1)
        is_narrow = value.dtype in PLAIN_FLOATS and value.dtype != "float64"
        return float((converted(values, value.dtype, "float32") if is_narrow else values)[0])
    with contextlib.suppress(OverflowError):
        if isinstance(value, int | float) and not isinstance(value, bool):
            return float(value)
    return math.nan


def finite_only(values: Mapping[str, float]) -> dict[str, float]:
    """Drops the scores that are NaN or infinite."""
    return {name: value for name, value in values.items() if math.isfinite(value)}
