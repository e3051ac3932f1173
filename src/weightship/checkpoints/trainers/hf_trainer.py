"""transformers' Trainer, and all that is built on it: `checkpoint-N/`, with trainer_state.json.

Only this trainer keeps a log in each checkpoint. That log identifies a training, so the package
`training` reads it through this module.
"""

import contextlib
import re
from collections.abc import Mapping
from typing import Any

from weightship.checkpoints.files.ignored import TRAINING_STATE
from weightship.checkpoints.formats.pickles import Inert, as_dict
from weightship.checkpoints.formats.torch_file import read_torch_file
from weightship.checkpoints.trainers.trainer import (
    Scores,
    Trainer,
    as_number,
    finite_only,
    recorded_basename,
)
from weightship.checkpoints.training.origin import TrainerLog, has_log_prefix, log_fingerprint
from weightship.errors import InputError, listed
from weightship.recipe.settings import Metric
from weightship.references import parent_of
from weightship.storage.files import File
from weightship.storage.paths import file_at
from weightship.storage.text import read_json_object

TRAINER_STATE = "trainer_state.json"
TRAINING_ARGUMENTS = "training_args.bin"
WRITTEN_BEFORE_THE_STATE = (TRAINING_ARGUMENTS, "adapter_model.safetensors", "model.safetensors")
RANDOM_STATE = re.compile(r"rng_state(_\d+)?\.pth")

Json = Mapping[str, Any]

_NOT_A_SCORE = re.compile(r"step|epoch|learning_rate|total_flos|.*_(runtime|per_second)")


def checkpoint_name(step: int | None) -> str:
    """Returns the name of the folder into which the Trainer saves a step."""
    return f"checkpoint-{step}"


def read_log(folder: str) -> TrainerLog | None:
    """Returns the `log_history` in a folder's trainer_state.json, or None if it cannot be read."""
    with contextlib.suppress(InputError):  # Damaged, or rotated away just now.
        state = file_at(f"{folder}/{TRAINER_STATE}")
        log = read_json_object(state).get("log_history") if state else None
        return log if isinstance(log, list) else None
    return None


def read_trainer_state(checkpoint: str) -> Json:
    """Reads a checkpoint's trainer_state.json, or the output folder's if that continues its log.

    The output folder's state goes further where the Trainer has removed its last checkpoint. Raises
    InputError if the checkpoint's own state cannot be read.
    """
    own = read_json_object(_open_required(f"{checkpoint}/{TRAINER_STATE}"))
    log, final_log = log_of(own), read_log(parent_of(checkpoint)) or []
    if len(final_log) > len(log) and has_log_prefix(final_log, log_fingerprint(log)):
        return read_json_object(_open_required(f"{parent_of(checkpoint)}/{TRAINER_STATE}"))
    return own


def log_of(state: Json) -> TrainerLog:
    """Returns the `log_history` of a Trainer's state, or an empty list if it has none."""
    log = state.get("log_history")
    return log if isinstance(log, list) else []


def recorded_best(state: Json) -> str | None:
    """Returns the name of the checkpoint that the Trainer recorded as its best, if any."""
    return recorded_basename(state.get("best_model_checkpoint"))


def has_ended_on_its_best(checkpoint: str, state: Json) -> bool:
    """Tells whether training is over, and `load_best_model_at_end` loaded a best checkpoint.

    `state` is the parsed trainer_state.json, and `checkpoint` is the folder with training_args.bin.
    """
    control = as_dict(as_dict(state.get("stateful_callbacks")).get("TrainerControl"))
    step, last = (as_number(state.get(key)) for key in ("global_step", "max_steps"))
    is_over = as_dict(control.get("args")).get("should_training_stop") or step >= last
    return bool(
        is_over
        and recorded_best(state)
        and _read_training_arguments(checkpoint).get("load_best_model_at_end")
    )


def logged_metrics(state: Json) -> dict[str, dict[str, float]]:
    """Returns the finite values of the metrics in a Trainer's log, by metric and then by step.

    An example is `{"eval_loss": {"checkpoint-5": 0.3}}`. Step N has the key `checkpoint-N` even if
    no checkpoint was saved at it, and only its first value counts. Entries that are no score, such
    as `learning_rate`, are left out.
    """
    metrics: dict[str, dict[str, float]] = {}
    for entry in map(as_dict, log_of(state)):
        for key, value in entry.items() if type(entry.get("step")) is int else ():
            if not _NOT_A_SCORE.fullmatch(key):
                # A step's first value counts: an evaluation after training is logged at the last
                # step too, although the best checkpoint has been loaded by then.
                values = metrics.setdefault(key, {})
                values.setdefault(checkpoint_name(entry["step"]), as_number(value))
    return {key: finite for key, values in metrics.items() if (finite := finite_only(values))}


def _read_scores(newest: str, wanted: Metric | None) -> Scores | None:
    """Reads one metric's value at each step from the trainer_state.json in the folder `newest`.

    The metric is `wanted`, or else the one by which the Trainer chose its best checkpoint. Its name
    comes from training_args.bin or is inferred from the best score; if both fail, the result names
    the best checkpoint and has no values. Returns None if there is no trainer_state.json. Raises
    InputError if `wanted` was not logged, or if it is None and no best is recorded.
    """
    if not file_at(f"{newest}/{TRAINER_STATE}"):
        return None
    state = read_trainer_state(newest)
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
    arguments, score = _read_training_arguments(newest), as_number(state.get("best_metric"))
    name = "eval_" + str(arguments.get("metric_for_best_model")).removeprefix("eval_")
    if name in metrics:
        direction = "max" if arguments.get("greater_is_better") else "min"
        return Scores(name, direction, metrics[name], best)
    for name, values in metrics.items():
        if name.startswith("eval_") and score in values.values():
            return Scores(name, "min" if score == min(values.values()) else "max", values, best)
    return Scores(None, "min", {}, best)


def _read_training_arguments(checkpoint: str) -> Json:
    """Reads a checkpoint's training_args.bin as a mapping, which is empty if it cannot be read."""
    with contextlib.suppress(InputError):  # People leave this file out of a copy.
        saved = read_torch_file(_open_required(f"{checkpoint}/{TRAINING_ARGUMENTS}"))
        return as_dict(saved.state if isinstance(saved, Inert) else saved)
    return {}


def _open_required(location: str) -> File:
    """Opens the file at a path or URL. Raises InputError if it cannot be opened."""
    if file := file_at(location):
        return file
    raise InputError(f"Cannot read {location}.")


TRAINER = Trainer(
    name="a Trainer",
    step_folder=r"checkpoint-(\d+)",
    last_file=TRAINER_STATE,
    read_scores=_read_scores,
    why_no_scores=f"has no {TRAINER_STATE}",
    argument_files=(TRAINING_ARGUMENTS,),
    ignored_files={TRAINING_STATE: f"{re.escape(TRAINER_STATE)}|{re.escape(TRAINING_ARGUMENTS)}"},
)
