"""Scores a text classifier by its accuracy, and works out which class each label means."""

import math
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from weightship.errors import listed
from weightship.metrics.batching import BATCH_TOKENS, batch_by_length, context_length
from weightship.metrics.metric import (
    Comparisons,
    Examples,
    Metric,
    RecordFormat,
    UnfitError,
    compare_each_score,
    first_text,
)
from weightship.model.model import Model
from weightship.model.vocabulary.tokenizer import load_tokenizer
from weightship.recipe.publishing import Evaluate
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
class LabelledText:
    """A held-out example: one text or a pair, and its label as text.

    Which class the label means depends on the model.
    """

    texts: tuple[str, ...]
    label: str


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


def _read_example(record: Any) -> LabelledText | None:
    """Reads a classification record: its text or pair of texts, and its label.

    Returns None if the record has no text or no label, or if the label is a list or an object.
    """
    if not isinstance(record, dict) or (text := first_text(record, _TEXTS)) is None:
        return None
    label = next((record[key] for key in _LABELS if record.get(key) is not None), None)
    is_missing = label is None or (isinstance(label, float) and math.isnan(label))  # As in pandas.
    if is_missing or isinstance(label, list | dict) or not str(label).strip():
        return None
    second = first_text(record, _SECOND_TEXTS)
    return LabelledText((text,) if second is None else (text, second), str(label))


def _why_no_single_class(module: Any) -> str | None:
    """Says why a classifier does not choose one of several classes, or returns None if it does."""
    if module.config.num_labels == 1:
        return "gives one score, and no class. If it is a reranker, set task: text-ranking"
    problem = getattr(module.config, "problem_type", None)
    is_single = problem in (None, "single_label_classification")
    return None if is_single else f"has the problem_type {problem}, and so chooses no single class"


def _check_labels(module: Any, model: Model, examples: Examples[LabelledText]) -> None:
    """Raises UnfitError unless the dataset's labels all map to classes of `model`, a new release.

    The label -1, which marks a record with no agreed label, is allowed if the data has every one of
    the model's classes.
    """
    _read_dataset_labels(module, model, examples, may_lack_classes=False)


def _read_dataset_labels(
    module: Any, model: Model, examples: Examples[LabelledText], *, may_lack_classes: bool
) -> LabelReading:
    """Collects the labels in `examples`, and maps them to the classes in the model's `id2label`.

    Each model gets a mapping of its own, since two models may number their classes differently.
    Raises UnfitError unless exactly one mapping fits. `may_lack_classes` allows labels for which
    the model has no class.
    """
    first_records: dict[str, int] = {}
    for number, record in examples.numbered():
        first_records.setdefault(record.label, number)
    names, about = module.config.id2label, f"{examples.file.label} cannot score {model.label}"
    return read_labels(first_records, names, about, may_lack_classes=may_lack_classes)


def _score(
    module: Any, model: Model, examples: Examples[LabelledText], settings: Evaluate
) -> Scorecard:
    """Scores a classifier by its accuracy on `examples`, and classifies `settings.prompts` too.

    Records with the label -1 are not counted, unless that is one of the model's classes.
    """
    records, names = list(examples), module.config.id2label
    # Only a baseline may lack a class here: `_check_labels` has refused a new release that does.
    labels = _read_dataset_labels(module, model, examples, may_lack_classes=True)
    prompts = settings.prompts or ()
    texts = [*(record.texts for record in records), *((prompt,) for prompt in prompts)]
    choices = _classify(module, load_tokenizer(model), texts, settings.max_length)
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


def _classify(
    module: Any, tokenizer: Any, texts: Sequence[tuple[str, ...]], max_length: int
) -> list[tuple[int, float]]:
    """Returns the likeliest class of each text or pair, and its probability.

    Each is first cut to `max_length` tokens, or to the model's own limit if that is lower.
    """
    length = min(context_length(module, max_length), tokenizer.model_max_length)
    encoded = [tokenizer(*each, truncation=True, max_length=length) for each in texts]
    # A decoder finds a text's last token by the config's pad id. If the tokenizer pads with
    # another id, each text is run alone.
    pad_id = getattr(module.config.get_text_config(), "pad_token_id", None)
    can_pad = pad_id is not None and pad_id == tokenizer.pad_token_id
    choices: dict[int, tuple[int, float]] = {}
    for batch in batch_by_length(
        [len(each["input_ids"]) for each in encoded], BATCH_TOKENS * can_pad
    ):
        given = tokenizer.pad(
            [encoded[n] for n in batch], padding=can_pad, padding_side="right", return_tensors="pt"
        )
        best = module(**given.to(module.device)).logits.softmax(-1).max(-1)
        if not best.values.isfinite().all():
            raise ArithmeticError("its logits are not finite")
        found = zip(best.indices.tolist(), best.values.tolist(), strict=True)
        choices |= dict(zip(batch, found, strict=True))
    return [choices[number] for number in range(len(texts))]


def _compare(own: Scorecard, baseline: Scorecard | None) -> Comparisons:
    """Compares the release's accuracy with the baseline's.

    Raises UnfitError if the labels are class numbers, and the two models number a class
    differently.
    """
    if baseline and (name := _renumbered_class(own.numbered_classes, baseline.numbered_classes)):
        raise UnfitError(
            f"The two models give the class {name} different numbers, so the numbers in the "
            "dataset mean other classes to each.\nGive the labels as names."
        )
    return compare_each_score(own, baseline)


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
        by_normal_form.setdefault(_normalise(str(name)), set()).add(str(name))
    classes, withheld = {}, set()
    for label in labels:
        normal = _normalise(label)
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


def _normalise(text: str) -> str | Decimal:
    """Returns a label in comparable form: a number's value, or trimmed, caseless text."""
    text = unicodedata.normalize("NFKC", text).strip().casefold()
    return Decimal(text) if _NUMBER.fullmatch(text) else text


def _renumbered_class(one: Mapping[int, str], other: Mapping[int, str]) -> str | None:
    """Returns the name of a class that two models have under different numbers, or else None."""
    theirs = {_normalise(name) for name in other.values()}
    for class_id, name in one.items():
        if _normalise(name) in theirs and _normalise(name) != _normalise(other.get(class_id, "")):
            return name
    return None


METRIC = Metric(
    name=ACCURACY,
    records=RecordFormat(
        description="a `text` and a `label`",
        columns=(*_TEXTS, *_SECOND_TEXTS, *_LABELS),
        read=_read_example,
    ),
    score=_score,
    compare=_compare,
    why_unfit=_why_no_single_class,
    check=_check_labels,
    why_unscored="The others have the label -1.",
)
