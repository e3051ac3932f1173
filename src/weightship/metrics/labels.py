"""Works out which of a model's classes each label of a dataset means, for every classifier."""

import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from weightship.errors import listed
from weightship.metrics.cells import first_value
from weightship.metrics.metric import Comparisons, Examples, UnfitError, compare_each_score
from weightship.model.model import Model
from weightship.release.scores import Scorecard

LABELS = ("label", "labels", "class", "target")

_NUMBER = re.compile(r"[-+]?[0-9]{1,30}(\.[0-9]{0,30})?(e[-+]?[0-9]{1,2})?")
_TRUTH_VALUES = {"false": Decimal(0), "true": Decimal(1)}
_WITHHELD = -1  # The datasets library marks a record that has no agreed label in this way.

Classes = frozenset[int]


@dataclass(frozen=True)
class LabelReading:
    """One way to map a dataset's labels to a model's classes.

    Attributes:
        classes: For each label, the ids of the classes that are right. Empty if the model lacks the
            class.
        withheld: The labels that stand for no class, such as -1. Their records are not scored.
        is_by_number: Whether a label that is a number means a class's id, and not its name.
    """

    classes: Mapping[str, Classes]
    withheld: frozenset[str]
    is_by_number: bool

    @property
    def unknown(self) -> list[str]:
        """The labels that match none of the model's classes."""
        return [label for label, found in self.classes.items() if not found]

    def has_every_class(self, class_ids: Collection[int]) -> bool:
        """Tells whether each of `class_ids` has at least one dataset label that maps to it."""
        return set(class_ids) <= set().union(*self.classes.values())


def label_of(record: dict[str, Any]) -> str | None:
    """Returns a record's one label as text, or None if it has none."""
    return label_text(first_value(record, LABELS))


def label_text(label: Any) -> str | None:
    """Returns a label as text, or None if it is missing, a list or an object."""
    is_missing = label is None or (isinstance(label, float) and math.isnan(label))  # As in pandas.
    if is_missing or isinstance(label, list | dict) or not str(label).strip():
        return None
    return str(label)


def is_unnamed(names: Mapping[int, str]) -> bool:
    """Tells whether a model's `id2label` is transformers' default, which names nothing."""
    return all(name == f"LABEL_{number}" for number, name in names.items())


def read_dataset_labels(
    module: Any,
    model: Model,
    examples: Examples[Any],
    labels: Iterable[tuple[int, str]],
    *,
    columns: tuple[str, ...] = LABELS,
    may_lack_classes: bool,
) -> LabelReading:
    """Maps a dataset's labels to the classes in a model's `id2label`.

    Each model gets a mapping of its own, since two models may number their classes differently. If
    the table names its numbers, those names count, unless the model only spells them otherwise.
    Raises UnfitError unless exactly one mapping fits.

    Args:
        labels: Each label, after the number of its record.
        columns: The names that the labels' column may have.
        may_lack_classes: Allows labels for which the model has no class.
    """
    first_records: dict[str, int] = {}
    for number, label in labels:
        first_records.setdefault(label, number)
    names, about = module.config.id2label, f"{examples.file.label} cannot score {model.label}"
    declared = examples.class_names(columns)
    spelt = {str(number): name for number, name in declared.items()}
    spelt = {label: spelt.get(label, label) for label in first_records}
    reading = _match_labels(spelt.values(), names, is_by_number=False)
    if not declared or (reading.unknown and not _renumbered_class(declared, names)):
        return read_labels(first_records, names, about, may_lack_classes=may_lack_classes)
    if reading.unknown:
        by_name = {spelt[label]: number for label, number in first_records.items()}
        reading = read_labels(by_name, names, about, may_lack_classes=may_lack_classes)
    classes = {label: reading.classes[n] for label, n in spelt.items() if n in reading.classes}
    return LabelReading(classes, frozenset(spelt.keys() - classes.keys()), reading.is_by_number)


def compare_by_class(own: Scorecard, baseline: Scorecard | None) -> Comparisons:
    """Compares two classifiers' scores, once `check_same_numbering` has passed."""
    check_same_numbering(own, baseline)
    return compare_each_score(own, baseline)


def check_same_numbering(own: Scorecard, baseline: Scorecard | None) -> None:
    """Raises UnfitError if the labels are class numbers, which two models give differently."""
    if baseline and (name := _renumbered_class(own.numbered_classes, baseline.numbered_classes)):
        raise UnfitError(
            f"The two models give the class {name} different numbers, so the numbers in the "
            "dataset mean other classes to each.\nGive the labels as names."
        )


def read_labels(
    labels: Mapping[str, int], names: Mapping[int, str], about: str, *, may_lack_classes: bool
) -> LabelReading:
    """Works out which of a classifier's classes each of a dataset's labels stands for.

    A label that is a word is a class's name. Labels that are numbers may be class ids, or names
    such as the star ratings "1" to "5". Both readings are tried, and the one that fits is returned.

    Args:
        labels: Each label, with the number of the first record that has it.
        names: The model's `id2label`.
        about: Names the dataset and the model, at the start of an error.
        may_lack_classes: Allows labels that match no class, as for a model from before a class was
            added.

    Raises:
        UnfitError: No mapping fits, or two fit and differ.
    """
    readings = [
        _match_labels(labels, names, is_by_number=is_by_number) for is_by_number in (False, True)
    ]
    fitting = [each for each in readings if not (each.unknown or each.withheld)]
    if not fitting:
        # While a class has no record, a further label may be a misspelling of it, or its number.
        whole = [each for each in readings if each.has_every_class(names)]
        fitting = [each for each in whole if may_lack_classes or not each.unknown]
    known = listed(f"{number}: {name}" for number, name in sorted(names.items()))
    if not fitting:
        nearest = min(readings, key=lambda each: len(each.unknown) + len(each.withheld))
        # The error gives record numbers and not labels, which might be held-out text.
        records = sorted(labels[label] for label in (*nearest.unknown, *nearest.withheld))
        raise UnfitError(
            f"{about}: the label of record {records[0]:,} is none of the model's classes"
            f"{f', nor are {len(records) - 1:,} other labels' if records[1:] else ''}. "
            f"The classes are:{known}\n"
            "Use these names or numbers as labels, or set config.id2label."
        )
    if fitting[0].classes != fitting[-1].classes:
        raise UnfitError(
            f"{about}: the labels may be the classes' numbers or their names, which differ:"
            f"{known}\nName the classes by words with config.id2label."
        )
    return fitting[0]


def _match_labels(
    labels: Collection[str], names: Mapping[int, str], *, is_by_number: bool
) -> LabelReading:
    """Maps each of `labels` to the class ids that it stands for in `names`, a model's `id2label`.

    A label is a class's name, except that with `is_by_number` a number is a class id. Case and
    surrounding space matter only between names that differ in nothing else. "true" and "false"
    count as 1 and 0 unless they are names. Unless it matches a class, -1 is listed as `withheld`:
    its records are not scored.
    """
    exact: dict[str, set[int]] = {}
    by_normal_form: dict[str | Decimal, set[str]] = {}
    for class_id, name in names.items():
        exact.setdefault(str(name), set()).add(class_id)
        by_normal_form.setdefault(normalise_label(str(name)), set()).add(str(name))
    classes, withheld = {}, set()
    for label in labels:
        normal = normalise_label(label)
        # If two names differ only in case, say, a label has to be one of them exactly.
        alike = {label} if label in exact else by_normal_form.get(normal, set())
        found = exact[min(alike)] if len(alike) == 1 else set()
        number = (
            normal if isinstance(normal, Decimal) else None if alike else _TRUTH_VALUES.get(normal)
        )
        if is_by_number and number is not None:
            found = {class_id for class_id in names if class_id == number}
        if number == _WITHHELD and not found:
            withheld.add(label)
        else:
            classes[label] = frozenset(found)
    return LabelReading(classes, frozenset(withheld), is_by_number)


def normalise_label(text: str) -> str | Decimal:
    """Returns a label in comparable form: a number's value, or trimmed, caseless text."""
    text = unicodedata.normalize("NFKC", text).strip().casefold()
    return Decimal(text) if _NUMBER.fullmatch(text) else text


def _renumbered_class(one: Mapping[int, str], other: Mapping[int, str]) -> str | None:
    """Returns the name of a class that two models have under different numbers, or else None."""
    theirs = {normalise_label(name) for name in other.values()}
    for class_id, name in one.items():
        if normalise_label(name) in theirs and normalise_label(name) != normalise_label(
            other.get(class_id, "")
        ):
            return name
    return None
