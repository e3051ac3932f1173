"""Scores an image classifier by its accuracy."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from weightship.datasets.pictures import check_picture, decode_picture
from weightship.errors import InputError
from weightship.inference.clients import runnable_around
from weightship.metrics.accuracy import ACCURACY, WHY_UNSCORED, score_choices, why_no_single_class
from weightship.metrics.batching import checked_finite, with_progress
from weightship.metrics.cells import Attachment, first_attachment, open_attachment
from weightship.metrics.labels import LABELS, compare_by_class, label_of, read_dataset_labels
from weightship.metrics.metric import Examples, Metric, RecordFormat
from weightship.model.model import Model
from weightship.recipe.publishing import Evaluate
from weightship.release.scores import Scorecard
from weightship.storage.files import File

_PICTURES = ("image", "file_name", "img", "image_path", "image_file_path")
_BATCH_PICTURES = 16


@dataclass(frozen=True)
class LabelledPicture:
    """A held-out example: a picture, and its label as text."""

    picture: Attachment
    label: str


def _read_example(record: Any) -> LabelledPicture | None:
    """Returns a record's picture and label, or None if it lacks either."""
    if not isinstance(record, dict):
        return None
    picture, label = first_attachment(record, _PICTURES), label_of(record)
    return LabelledPicture(picture, label) if picture and label else None


def _picture_files(examples: Examples[LabelledPicture]) -> Iterator[File]:
    """Opens the pictures that the dataset names, leaving out any that cannot be opened.

    The data may be for a model that reads only its text. An image classifier's is checked later.
    """
    for example in examples:
        if isinstance(example.picture, str):
            with contextlib.suppress(InputError):
                yield open_attachment(example.picture, examples.file, "A picture")


def _open_pictures(examples: Examples[LabelledPicture]) -> Iterator[File]:
    """Opens each example's picture, one at a time."""
    for number, example in examples.numbered():
        yield open_attachment(example.picture, examples.file, f"The picture of record {number:,}")


def _numbered_labels(examples: Examples[LabelledPicture]) -> list[tuple[int, str]]:
    """Returns the number and the label of each usable record."""
    return [(number, example.label) for number, example in examples.numbered()]


def _check(module: Any, model: Model, examples: Examples[LabelledPicture]) -> None:
    """Raises InputError unless each label is a class of `model`, and each picture can be opened."""
    read_dataset_labels(module, model, examples, _numbered_labels(examples), may_lack_classes=False)
    for file in _open_pictures(examples):
        check_picture(file)


def _score(
    module: Any, model: Model, examples: Examples[LabelledPicture], settings: Evaluate
) -> Scorecard:
    """Scores an image classifier by its accuracy, on pictures that `pipeline` has prepared."""
    import torch

    labels = _numbered_labels(examples)
    reading = read_dataset_labels(module, model, examples, labels, may_lack_classes=True)
    with runnable_around(model, lambda: module) as runnable:
        classify = runnable.load_pipeline("image-classification", "image_processor")
    # One at a time, since only a prepared picture is small.
    files = with_progress(_open_pictures(examples), len(labels))
    prepared = (classify.preprocess(decode_picture(file)) for file in files)
    choices = []
    # Some processors keep a picture's shape, and `pipeline` fails to batch those.
    for _, alike in itertools.groupby(prepared, lambda one: [v.shape for v in one.values()]):
        while batch := list(itertools.islice(alike, _BATCH_PICTURES)):
            given = {k: torch.cat([one[k] for one in batch]).to(module.device) for k in batch[0]}
            choices += checked_finite(module(**given).logits).argmax(-1).tolist()
    return score_choices(module, reading, [label for _, label in labels], choices)


METRIC = Metric(
    name=ACCURACY,
    records=RecordFormat(
        description="an `image` and a `label`", columns=(_PICTURES, LABELS), read=_read_example
    ),
    score=_score,
    compare=compare_by_class,
    why_unfit=why_no_single_class,
    check=_check,
    linked_files=_picture_files,
    why_unscored=WHY_UNSCORED,
)
