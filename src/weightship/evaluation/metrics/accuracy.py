"""Scores a text classifier by its accuracy, and works out which class each label means."""

import math
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from weightship.errors import listed
from weightship.evaluation.batches import BATCH_TOKENS, batches, context_length
from weightship.evaluation.heldout import Examples, RecordFormat, Unfit, first_text
from weightship.evaluation.metrics.metric import Compared, Metric, compare_each_score, takes_audio
from weightship.model.model import Model
from weightship.model.vocabulary.tokenizer import load_tokenizer
from weightship.recipe.evaluation import Evaluate
from weightship.release.scores import Score, Scorecard

ACCURACY = "accuracy"

_TEXTS = ("text", "sentence", "sentence1", "premise")
_SECOND_TEXTS = ("text_pair", "sentence2", "hypothesis")
_LABELS = ("label", "labels")
_NUMBER = re.compile(r"[-+]?[0-9]{1,30}(\.[0-9]{0,30})?(e[-+]?[0-9]{1,2})?")
_TRUTH_VALUES = {"false": Decimal(0), "true": Decimal(1)}
_WITHHELD = -1  # The datasets library marks a record that has no agreed label in this way.

Classes = frozenset[int]


@dataclass(frozen=True)
class Labelled:
    """One text or a pair, and its label as text. Which class that means depends on the model."""

    texts: tuple[str, ...]
    label: str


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


def _read(record: Any) -> Labelled | None:
    if not isinstance(record, dict) or (text := first_text(record, _TEXTS)) is None:
        return None
    label = next((record[key] for key in _LABELS if record.get(key) is not None), None)
    is_missing = label is None or (isinstance(label, float) and math.isnan(label))  # As in pandas.
    if is_missing or isinstance(label, list | dict) or not str(label).strip():
        return None
    second = first_text(record, _SECOND_TEXTS)
    return Labelled((text,) if second is None else (text, second), str(label))


def _picks_one_class(module: Any) -> bool:
    problem = getattr(module.config, "problem_type", None)
    return (
        type(module).__name__.endswith("ForSequenceClassification")
        and not takes_audio(module)
        and problem in (None, "single_label_classification")
        and module.config.num_labels > 1
    )


def _check_labels(module: Any, model: Model, examples: Examples[Labelled]) -> None:
    """Refuses a label that is none of a new release's classes."""
    _labels_of(module, model, examples, may_lack_classes=False)


def _labels_of(
    module: Any, model: Model, examples: Examples[Labelled], *, may_lack_classes: bool
) -> LabelReading:
    """Reads the labels by one model's own names, since two may number their classes otherwise."""
    first_records: dict[str, int] = {}
    for number, record in examples.numbered():
        first_records.setdefault(record.label, number)
    names, about = module.config.id2label, f"{examples.file.label} cannot score {model.label}"
    return read_labels(first_records, names, about, may_lack_classes=may_lack_classes)


def _score(
    module: Any, model: Model, examples: Examples[Labelled], settings: Evaluate
) -> Scorecard:
    """Classifies each example and each of the recipe's prompts, and counts the right answers."""
    records, names = list(examples), module.config.id2label
    # `_check_labels` has made sure that the new release lacks none.
    labels = _labels_of(module, model, examples, may_lack_classes=True)
    prompts = settings.prompts or ()
    texts = [*(record.texts for record in records), *((prompt,) for prompt in prompts)]
    choices = _choices(module, load_tokenizer(model), texts, settings.max_length)
    right = tuple(
        float(chosen in labels.classes.get(record.label, ()))
        for record, (chosen, _) in zip(records, choices, strict=False)
    )
    counts = tuple(int(record.label not in labels.withheld) for record in records)
    return Scorecard(
        scores={ACCURACY: Score(better="higher", totals=right, counts=counts)},
        numbered_classes=names if labels.is_by_number else {},
        answers={
            prompt: f"{names[chosen]} ({probability:.0%})"
            for prompt, (chosen, probability) in zip(prompts, choices[len(records) :], strict=True)
        },
        notes=(f"Left out {counts.count(0):,} records with the label -1.",) if 0 in counts else (),
    )


def _choices(
    module: Any, tokenizer: Any, texts: Sequence[tuple[str, ...]], max_length: int
) -> list[tuple[int, float]]:
    """Returns the likeliest class of each text or pair, and its probability."""
    length = min(context_length(module, max_length), tokenizer.model_max_length)
    encoded = [tokenizer(*each, truncation=True, max_length=length) for each in texts]
    # A decoder finds a text's last token by the config's pad id.
    pad_id = getattr(module.config.get_text_config(), "pad_token_id", None)
    can_pad = pad_id is not None and pad_id == tokenizer.pad_token_id
    choices: dict[int, tuple[int, float]] = {}
    for batch in batches([len(each["input_ids"]) for each in encoded], BATCH_TOKENS * can_pad):
        given = tokenizer.pad(
            [encoded[n] for n in batch], padding=can_pad, padding_side="right", return_tensors="pt"
        )
        best = module(**given.to(module.device)).logits.softmax(-1).max(-1)
        if not best.values.isfinite().all():
            raise ArithmeticError("its logits are not finite")
        found = zip(best.indices.tolist(), best.values.tolist(), strict=True)
        choices |= dict(zip(batch, found, strict=True))
    return [choices[number] for number in range(len(texts))]


def _compare(own: Scorecard, rival: Scorecard | None) -> Compared:
    """Compares two accuracies, unless numbered labels mean other classes to the two models."""
    if rival and (name := _renumbered_class(own.numbered_classes, rival.numbered_classes)):
        raise Unfit(
            f"The two models give the class {name} different numbers, so the numbers in the "
            "dataset mean other classes to each.\nGive the labels as names."
        )
    return compare_each_score(own, rival)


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


def _renumbered_class(one: Mapping[int, str], other: Mapping[int, str]) -> str | None:
    """Returns the name of a class that two models both have, but under different numbers."""
    theirs = {_plain(name) for name in other.values()}
    for place, name in one.items():
        if _plain(name) in theirs and _plain(name) != _plain(other.get(place, "")):
            return name
    return None


METRIC = Metric(
    name=ACCURACY,
    task="put a text into one of several classes",
    suits=_picks_one_class,
    records=RecordFormat(
        description="a `text` and a `label`",
        columns=(*_TEXTS, *_SECOND_TEXTS, *_LABELS),
        read=_read,
    ),
    score=_score,
    compare=_compare,
    check=_check_labels,
    why_unscored="The others have the label -1.",
)
