"""Lightning: a `.ckpt` file for each save, in which ModelCheckpoint keeps its scores."""

from weightship.checkpoints.formats.pickles import as_dict
from weightship.checkpoints.formats.torch_file import is_torch_file, read_torch_file
from weightship.checkpoints.trainers.trainer import (
    Scores,
    Trainer,
    as_number,
    finite_only,
    recorded_basename,
)
from weightship.errors import InputError, listed
from weightship.recipe.settings import Metric
from weightship.storage.paths import file_at


def _read_scores(newest: str, wanted: Metric | None) -> Scores | None:
    """Reads the checkpoints' scores that ModelCheckpoint recorded in the `.ckpt` file `newest`.

    The metric is `wanted`, or else the only monitored one. Returns None if the file records no
    scores.
    """
    monitors = _read_monitors(newest)
    return _choose_monitor(monitors, newest, wanted) if monitors else None


def _read_monitors(path: str) -> list[Scores]:
    """Reads from a `.ckpt` file the scores of each ModelCheckpoint callback that has a `monitor`.

    A callback records only the scores of the best checkpoints that it keeps, and is left out if
    none is finite. Returns an empty list for anything but a Lightning checkpoint.
    """
    if not ((file := file_at(path)) and is_torch_file(file)):
        return []
    found = []
    for key, callback in as_dict(as_dict(read_torch_file(file)).get("callbacks")).items():
        state = as_dict(callback)
        best, metric = recorded_basename(state.get("best_model_path")), state.get("monitor")
        if best and isinstance(metric, str):
            saved = as_dict(state.get("best_k_models")) or {best: state.get("best_model_score")}
            values = {
                recorded_basename(name) or "": as_number(score) for name, score in saved.items()
            }
            # The callback's key is the only place that has its mode.
            direction = "max" if "'mode': 'max'" in str(key) else "min"
            found.append(Scores(metric, direction, finite_only(values), best))
    return [scores for scores in found if scores.values]


def _choose_monitor(monitors: list[Scores], newest: str, wanted: Metric | None) -> Scores:
    """Returns the scores of the metric `wanted`, or of the only monitored metric if that is None.

    `monitors` has the scores of each ModelCheckpoint callback in the file `newest`. Raises
    InputError if `wanted` is not monitored, or if it is None and several metrics are.
    """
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


TRAINER = Trainer(
    name="Lightning",
    suffix=".ckpt",
    read_scores=_read_scores,
    why_no_scores="is no file that Lightning's ModelCheckpoint saved with a `monitor`",
)
