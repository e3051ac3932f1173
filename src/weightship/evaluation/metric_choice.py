"""Lists the built-in metrics, and finds the one for a model, a dataset or a stored scorecard."""

from collections.abc import Iterator
from typing import Any

from weightship.errors import CheckFailed, InputError
from weightship.metrics import accuracy, loss, wer
from weightship.metrics.metric import (
    Comparisons,
    Example,
    Examples,
    Metric,
    UnfitError,
    compare_each_score,
)
from weightship.release.scores import Scorecard
from weightship.storage.files import File

# A model gets the first that suits it.
METRICS: tuple[Metric[Any], ...] = (loss.METRIC, accuracy.METRIC, wer.METRIC)


def metric_for(module: Any) -> Metric[Any]:
    """Returns the first metric that suits a model, or raises UnfitError. No weights are needed."""
    for metric in METRICS:
        if metric.suits(module):
            return metric
    *tasks, last = (metric.task for metric in METRICS)
    raise UnfitError(
        f"evaluate.dataset scores models that {', '.join(tasks)}, or {last}. This "
        f"{type(module).__name__} does none of those.\nName an evaluate.command."
    )


def examples_for(metric: Metric[Example], dataset: File) -> Examples[Example]:
    """Returns a lazy iterable over those records of `dataset` that `metric` can use."""
    # With every metric's columns, so that another metric's table reads as unusable, not as broken.
    columns = tuple(column for each in METRICS for column in each.records.columns)
    return Examples(dataset, metric.records, columns)


def check_dataset(dataset: File) -> None:
    """Raises InputError unless at least one metric can read at least one record of the dataset."""
    if all(next(iter(examples_for(metric, dataset)), None) is None for metric in METRICS):
        wanted = "; or ".join(metric.records.description for metric in METRICS)
        raise InputError(f"{dataset.label} has no record to evaluate on.\nIt should hold {wanted}.")


def linked_files(dataset: File) -> Iterator[File]:
    """Yields the files that the dataset's records name, such as recordings."""
    for metric in METRICS:
        yield from metric.linked_files(examples_for(metric, dataset))


def compare_on_dataset(own: Scorecard, baseline: Scorecard | None) -> Comparisons:
    """Compares a release's scores on the held-out dataset, `own`, with the baseline's.

    The metric that made the scores does the comparing. Returns a comparison for each score, and
    separately the comparison of a language model's chance of ending a response, or None. Raises
    CheckFailed if the two models were scored by different metrics.
    """
    if baseline and own.scores.keys() != baseline.scores.keys():
        raise CheckFailed(
            f"One model is scored by {', '.join(own.scores)}, one by {', '.join(baseline.scores)}."
        )
    metric = _metric_of(own)
    return (metric.compare if metric else compare_each_score)(own, baseline)


def check_most_records_scored(card: Scorecard, label: str) -> None:
    """Raises UnfitError if a model's scorecard covers less than half of the held-out records.

    A few records would otherwise decide the gate. `label` names the model in the error. Only
    scorecards of loss and of accuracy are checked.
    """
    metric = _metric_of(card)
    if metric and metric.why_unscored:
        counts = card.scores[metric.name].counts
        if 2 * (taken := sum(map(bool, counts))) < len(counts):
            raise UnfitError(
                f"Only {taken:,} of the {len(counts):,} held-out records can score {label}. "
                f"{metric.why_unscored}\nMend the records, or take them out."
            )


def _metric_of(card: Scorecard) -> Metric[Any] | None:
    """Returns the built-in metric whose score is in `card`, or None if there is no such metric."""
    return next((metric for metric in METRICS if metric.name in card.scores), None)
