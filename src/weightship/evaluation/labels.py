"""Which of a classifier's classes each held-out label means."""

import re
import unicodedata
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from decimal import Decimal

from weightship.errors import listed
from weightship.evaluation.heldout import Unfit

_NUMBER = re.compile(r"[-+]?[0-9]{1,30}(\.[0-9]{0,30})?(e[-+]?[0-9]{1,2})?")
_TRUTH_VALUES = {"false": Decimal(0), "true": Decimal(1)}
_WITHHELD = -1  # The datasets library marks a record that has no agreed label in this way.

Classes = frozenset[int]


@dataclass(frozen=True)
class LabelReading:
    """One way to read a dataset's labels.

    Attributes:
        classes: For each label, the classes that are right. Empty if the model lacks the class.
        withheld: The labels that stand for no class.
        is_by_number: Whether numbers mean places among the classes, and not names.
    """

    classes: Mapping[str, Classes]
    withheld: frozenset[str]
    is_by_number: bool

    @property
    def unknown(self) -> list[str]:
        return [label for label, found in self.classes.items() if not found]

    def has_every_class(self, names: Collection[int]) -> bool:
        return set(names) <= set().union(*self.classes.values())


def read_labels(
    labels: Mapping[str, int], names: Mapping[int, str], about: str, *, may_lack_classes: bool
) -> LabelReading:
    """Returns the one reading that explains every label, and refuses if there is none or several.

    A word is a name. The dataset's numbers are either all names or all class numbers.

    Args:
        labels: Each label, with the number of the first record that has it.
        names: The model's `id2label`.
        about: Names the dataset and the model, for an error.
        may_lack_classes: Allows further labels, as for a model from before a class was added.
    """
    readings = [_reading(labels, names, is_by_number=way) for way in (False, True)]
    fitting = [each for each in readings if not (each.unknown or each.withheld)]
    if not fitting:
        # While a class has no record, a further label may be a misspelling of it, or its number.
        whole = [each for each in readings if each.has_every_class(names)]
        fitting = [each for each in whole if may_lack_classes or not each.unknown]
    known = listed(f"{number}: {name}" for number, name in sorted(names.items()))
    if not fitting:
        nearest = min(readings, key=lambda each: len(each.unknown) + len(each.withheld))
        # By their records, since a column of text would otherwise be quoted.
        records = sorted(labels[label] for label in (*nearest.unknown, *nearest.withheld))
        raise Unfit(
            f"{about}: the label of record {records[0]:,} is none of the model's classes"
            f"{f', nor are {len(records) - 1:,} other labels' if records[1:] else ''}. "
            f"The classes are:{known}\n"
            "Use these names or numbers as labels, or set config.id2label."
        )
    if fitting[0].classes != fitting[-1].classes:
        raise Unfit(
            f"{about}: the labels may be the classes' numbers or their names, which differ:"
            f"{known}\nName the classes by words with config.id2label."
        )
    return fitting[0]


def _reading(
    labels: Collection[str], names: Mapping[int, str], *, is_by_number: bool
) -> LabelReading:
    exact: dict[str, set[int]] = {}
    loose: dict[str | Decimal, set[str]] = {}
    for place, name in names.items():
        exact.setdefault(str(name), set()).add(place)
        loose.setdefault(_plain(str(name)), set()).add(str(name))
    classes, withheld = {}, set()
    for label in labels:
        plain = _plain(label)
        # If two names differ only in case, say, a label has to be one of them exactly.
        alike = {label} if label in exact else loose.get(plain, set())
        found = exact[min(alike)] if len(alike) == 1 else set()
        number = (
            plain if isinstance(plain, Decimal) else None if alike else _TRUTH_VALUES.get(plain)
        )
        if is_by_number and number is not None:
            found = {place for place in names if place == number}
        if number == _WITHHELD and not found:
            withheld.add(label)
        else:
            classes[label] = frozenset(found)
    return LabelReading(classes, frozenset(withheld), is_by_number)


def _plain(text: str) -> str | Decimal:
    """Returns a number's value, or else the text without case and surrounding space."""
    text = unicodedata.normalize("NFKC", text).strip().casefold()
    return Decimal(text) if _NUMBER.fullmatch(text) else text


def renumbered_class(one: Mapping[int, str], other: Mapping[int, str]) -> str | None:
    """Returns the name of a class that two models both have, but under different numbers."""
    theirs = {_plain(name) for name in other.values()}
    for place, name in one.items():
        if _plain(name) in theirs and _plain(name) != _plain(other.get(place, "")):
            return name
    return None
