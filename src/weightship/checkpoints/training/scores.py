"""The scores that a trainer recorded for its checkpoints: a Trainer's, or Lightning's."""

import contextlib
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from weightship.checkpoints.files.rotation import TRAINER_STATE
from weightship.checkpoints.formats.pickles import Inert, as_dict
from weightship.checkpoints.formats.torch_file import is_torch_file, read_torch_file
from weightship.checkpoints.training.trainer_log import continues, log_mark, read_log
from weightship.errors import InputError, listed
from weightship.recipe.model import Metric
from weightship.references import parent_of
from weightship.storage.files import File
from weightship.storage.places import file_at
from weightship.storage.text import read_json_object
from weightship.tensors.dtypes import PLAIN_FLOATS
from weightship.tensors.lazy import Tensor

Json = Mapping[str, Any]

_NOT_A_SCORE = re.compile(r"step|epoch|learning_rate|total_flos|.*_(runtime|per_second)")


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
        """Lower is better, whatever the direction."""
        if name not in self.values:
            return math.inf
        return self.values[name] if self.direction == "min" else -self.values[name]


def read_scores(newest: str, wanted: Metric | None) -> Scores:
    """From a training's newest checkpoint. With no metric, by the one that the trainer chose by."""
    if file_at(f"{newest}/{TRAINER_STATE}"):
        return _trainer_scores(newest, wanted)
    if monitors := _lightning_scores(newest):
        return _one_monitor(monitors, newest, wanted)
    raise InputError(
        f"{newest} records no score: it has no {TRAINER_STATE}, and is no file that Lightning's "
        "ModelCheckpoint saved with a `monitor`.\nRemove pick, or name one checkpoint."
    )


def trainer_state(checkpoint: str) -> Json:
    """The run's own, where that goes further: the Trainer may have removed its last checkpoint."""
    own = read_json_object(_opened(f"{checkpoint}/{TRAINER_STATE}"))
    log, whole = log_of(own), read_log(parent_of(checkpoint)) or []
    if len(whole) > len(log) and continues(whole, log_mark(log)):
        return read_json_object(_opened(f"{parent_of(checkpoint)}/{TRAINER_STATE}"))
    return own


def log_of(state: Json) -> list[Any]:
    log = state.get("log_history")
    return log if isinstance(log, list) else []


def recorded_best(state: Json) -> str | None:
    return _last_name(state.get("best_model_checkpoint"))


def has_ended_on_its_best(checkpoint: str, state: Json) -> bool:
    """Whether training is over, and the Trainer then loaded its best checkpoint as the result."""
    control = as_dict(as_dict(state.get("stateful_callbacks")).get("TrainerControl"))
    step, last = (_number(state.get(key)) for key in ("global_step", "max_steps"))
    is_over = as_dict(control.get("args")).get("should_training_stop") or step >= last
    return bool(
        is_over
        and recorded_best(state)
        and _trainer_arguments(checkpoint).get("load_best_model_at_end")
    )


def logged_metrics(state: Json) -> dict[str, dict[str, float]]:
    """Each metric's finite values, by the name that a checkpoint of that step has."""
    metrics: dict[str, dict[str, float]] = {}
    for entry in map(as_dict, log_of(state)):
        for key, value in entry.items() if type(entry.get("step")) is int else ():
            if not _NOT_A_SCORE.fullmatch(key):
                # The first counts: an evaluation after training is logged at the last step,
                # although it is of the best checkpoint by then.
                values = metrics.setdefault(key, {})
                values.setdefault(f"checkpoint-{entry['step']}", _number(value))
    return {key: finite for key, values in metrics.items() if (finite := _finite(values))}


def _trainer_scores(newest: str, wanted: Metric | None) -> Scores:
    state = trainer_state(newest)
    metrics = logged_metrics(state)
    choices = f"It has logged:{listed(metrics)}" if metrics else "It has logged no metric."
    if wanted:
        # The Trainer's own metric_for_best_model may leave out the prefix, so `loss` is eval_loss.
        name = next((n for n in (f"eval_{wanted.metric}", wanted.metric) if n in metrics), None)
        if name is None:
            raise InputError(f"{newest}/{TRAINER_STATE} has no {wanted.metric}. {choices}")
        return Scores(name, wanted.best_is, metrics[name])
    best = recorded_best(state)
    if best is None:
        raise InputError(
            f"{newest}/{TRAINER_STATE} records no best checkpoint.\nTrain with evaluations and "
            f"metric_for_best_model, or name a metric, as in pick: {{metric: eval_loss}}. {choices}"
        )
    # The state has the best score, but not the metric's name.
    arguments, score = _trainer_arguments(newest), _number(state.get("best_metric"))
    name = "eval_" + str(arguments.get("metric_for_best_model")).removeprefix("eval_")
    if name in metrics:
        direction = "max" if arguments.get("greater_is_better") else "min"
        return Scores(name, direction, metrics[name], best)
    for name, values in metrics.items():
        if name.startswith("eval_") and score in values.values():
            return Scores(name, "min" if score == min(values.values()) else "max", values, best)
    return Scores(None, "min", {}, best)


def _trainer_arguments(checkpoint: str) -> Json:
    with contextlib.suppress(InputError):  # People leave this file out of a copy.
        saved = read_torch_file(_opened(f"{checkpoint}/training_args.bin"))
        return as_dict(saved.state if isinstance(saved, Inert) else saved)
    return {}


def _lightning_scores(path: str) -> list[Scores]:
    """One for each ModelCheckpoint that monitors a metric."""
    if not ((file := file_at(path)) and is_torch_file(file)):
        return []
    found = []
    for key, callback in as_dict(as_dict(read_torch_file(file)).get("callbacks")).items():
        state = as_dict(callback)
        best, metric = _last_name(state.get("best_model_path")), state.get("monitor")
        if best and isinstance(metric, str):
            saved = as_dict(state.get("best_k_models")) or {best: state.get("best_model_score")}
            values = {_last_name(name) or "": _number(score) for name, score in saved.items()}
            # The callback's key is the only place that has its mode.
            direction = "max" if "'mode': 'max'" in str(key) else "min"
            found.append(Scores(metric, direction, _finite(values), best))
    return [scores for scores in found if scores.values]


def _one_monitor(monitors: list[Scores], newest: str, wanted: Metric | None) -> Scores:
    found = [each for each in monitors if wanted is None or each.metric == wanted.metric]
    choices = listed(sorted({str(each.metric) for each in monitors}))
    if wanted is None and len({each.metric for each in found}) == 1:
        return max(found, key=lambda each: len(each.values))
    if wanted is None:
        raise InputError(f"{newest} has a best checkpoint by each of:{choices}\nSet pick.metric.")
    if not found:
        raise InputError(f"{newest} has no scores of {wanted.metric}. It monitors:{choices}")
    values = {name: value for each in found for name, value in each.values.items()}
    return Scores(wanted.metric, wanted.best_is, values)


def _opened(place: str) -> File:
    if file := file_at(place):
        return file
    raise InputError(f"Cannot read {place}.")


def _last_name(path: object) -> str | None:
    """The folder may have moved since, or come from another system."""
    return re.split(r"[/\\]", path.rstrip("/\\"))[-1] or None if isinstance(path, str) else None


def _number(value: object) -> float:
    """NaN for anything that is not one number."""
    if isinstance(value, Tensor) and value.numel == 1:
        from weightship.tensors.arrays import converted

        values = value.array_reader()(0, 1)
        is_narrow = value.dtype in PLAIN_FLOATS and value.dtype != "float64"
        return float((converted(values, value.dtype, "float32") if is_narrow else values)[0])
    with contextlib.suppress(OverflowError):
        if isinstance(value, int | float) and not isinstance(value, bool):
            return float(value)
    return math.nan


def _finite(values: Mapping[str, float]) -> dict[str, float]:
    return {name: value for name, value in values.items() if math.isfinite(value)}
