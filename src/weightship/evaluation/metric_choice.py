"""Finds the built-in metric for a model, a dataset or a stored scorecard.

Each `ModelTask` names its metric, so there is no list of them here.
"""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from weightship.datasets.records import NoKnownColumnError, read_records
from weightship.errors import CheckFailed, InputError, listed
from weightship.metrics import accuracy, loss
from weightship.metrics.metric import (
    MAX_RECORDS,
    Comparisons,
    Example,
    Examples,
    Metric,
    RecordFormat,
    UnfitError,
    compare_each_score,
    describe_columns,
    has_audio_input,
)
from weightship.model.model import Model
from weightship.model.vocabulary.tokenizer import has_tokenizer
from weightship.model_tasks.reading import all_formats, check_renames, columns_to_read
from weightship.model_tasks.registry import all_tasks
from weightship.model_tasks.task import AnyTask
from weightship.release.scores import Scorecard
from weightship.storage.files import File

_USE_A_COMMAND = "Name an evaluate.command."


def all_metrics() -> list[Metric[Any]]:
    """Returns the metric of every task, each once."""
    return list(dict.fromkeys(task.metric for task in all_tasks()))


def metric_for(model: Model, task: AnyTask | None) -> Metric[Any]:
    """Returns the metric of the model's task, or raises UnfitError if that cannot score the model.

    No weights are needed.
    """
    from weightship.model.architecture import architecture_of

    architecture = architecture_of(model)
    metric = task.metric if task else _metric_without_task(model, architecture.skeleton)
    if why := metric.why_unfit(architecture.skeleton):
        raise UnfitError(
            f"evaluate.dataset scores by {metric.name}, but this {architecture.name} {why}.\n"
            f"{_USE_A_COMMAND}"
        )
    return metric


def _metric_without_task(model: Model, module: Any) -> Metric[Any]:
    """Returns the metric for a model of no known task, such as T5, or raises UnfitError."""
    name = type(module).__name__
    if not has_tokenizer(model):
        raise UnfitError(f"{model.label} has no tokenizer, which evaluate.dataset needs.")
    if module.main_input_name == "input_ids" and module.can_generate():
        return loss.METRIC
    if name.endswith("ForSequenceClassification") and not has_audio_input(module):
        return accuracy.METRIC
    tasks = ", ".join(task.name for task in all_tasks())
    raise UnfitError(
        f"evaluate.dataset has no score for this {name}, whose task is unknown.\n"
        f"{_USE_A_COMMAND} Or set task to one of {tasks}."
    )


def examples_for(
    metric: Metric[Example], dataset: File, renames: Mapping[str, str]
) -> Examples[Example]:
    """Returns a lazy iterable over those records of `dataset` that `metric` can use.

    `renames` is the recipe's `evaluate.columns`.
    """
    return Examples(dataset, metric.records, columns_to_read(renames), renames)


def check_dataset(dataset: File, renames: Mapping[str, str]) -> None:
    """Raises InputError unless some metric can read a record, and `renames` fits the dataset."""
    check_renames(renames, "evaluate.columns")
    formats = all_formats()
    columns, missing, is_usable = columns_to_read(renames), set(renames.values()), False
    with contextlib.suppress(NoKnownColumnError):
        for _, record in itertools.islice(read_records(dataset, columns), MAX_RECORDS):
            if isinstance(record, dict):
                missing = {name for name in missing if not {name, name.lower()} & record.keys()}
            is_usable = is_usable or any(_is_usable(record, each, renames) for each in formats)
            if is_usable and not missing:
                return
    found = describe_columns(dataset, columns)
    if missing:
        names = " and ".join(sorted(missing))
        raise InputError(f"evaluate.columns names {names}, which {dataset.label} lacks. {found}")
    wanted = listed(each.description for each in formats)
    raise InputError(
        f"{dataset.label} has no record to evaluate on. {found} A record should hold:{wanted}"
    )


def _is_usable(record: Any, layout: RecordFormat[Any], renames: Mapping[str, str]) -> bool:
    """Tells whether a metric whose records have this layout would score a record."""
    record = layout.renamed(record, renames)
    return not layout.is_ignored(record) and layout.read(record) is not None


def linked_files(dataset: File, renames: Mapping[str, str]) -> Iterator[File]:
    """Yields the files that the dataset's records name, such as recordings and pictures.

    Two metrics may read one column, such as `file_name`. Only the first then gives its files.
    """
    given: set[str] = set()
    for metric in all_metrics():
        earlier = frozenset(given)
        for file in metric.linked_files(examples_for(metric, dataset, renames)):
            given.add(file.label)
            if file.label not in earlier:
                yield file


def compare_on_dataset(own: Scorecard, baseline: Scorecard | None) -> Comparisons:
    """Compares a release's scores on the held-out dataset, `own`, with the baseline's.

    The metric that made the scores does the comparing. Returns a comparison for each score, and
    separately the comparison of a language model's chance of ending a response, or None. Raises
    CheckFailed if the two models were scored by different metrics.
    """
    metric = _metric_of(own)
    if baseline and metric is not _metric_of(baseline):
        raise CheckFailed(
            f"One model is scored by {', '.join(own.scores)}, one by {', '.join(baseline.scores)}."
        )
    return (metric.compare if metric else compare_each_score)(own, baseline)


def check_most_records_scored(card: Scorecard, label: str) -> None:
    """Raises UnfitError if a model's scorecard covers less than half of the held-out records.

    A few records would otherwise decide the gate. `label` names the model in the error. Only
    the scorecards of a metric that has `why_unscored` are checked.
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
    """Returns a built-in metric whose score is in `card`, or None. Namesakes compare alike."""
    return next((metric for metric in all_metrics() if metric.name in card.scores), None)
