"""Scores a text classifier by its accuracy. `image_accuracy` counts in the same way."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from weightship.datasets.texts import Texts
from weightship.metrics.batching import batched_logits, input_length
from weightship.metrics.labels import (
    LABELS,
    LabelReading,
    compare_by_class,
    label_of,
    read_dataset_labels,
)
from weightship.metrics.metric import Examples, Metric, RecordFormat, first_text
from weightship.model.model import Model
from weightship.model.vocabulary.tokenizer import load_tokenizer
from weightship.recipe.publishing import Evaluate
from weightship.release.scores import Score, Scorecard

ACCURACY = "accuracy"
WHY_UNSCORED = "The others have the label -1."

_TEXTS = ("text", "sentence", "sentence1", "premise", "question1", "text1", "content", "review")
_SECOND_TEXTS = ("text_pair", "sentence2", "hypothesis", "question2", "text2")


@dataclass(frozen=True)
class LabelledText:
    """A held-out example: one text or a pair, and its label as text.

    Which class the label means depends on the model.
    """

    texts: tuple[str, ...]
    label: str


def _read_example(record: Any) -> LabelledText | None:
    """Reads a classification record: its text or pair of texts, and its label.

    Returns None if the record has no text or no label, or if the label is a list or an object.
    """
    if not isinstance(record, dict) or (text := first_text(record, _TEXTS)) is None:
        return None
    if (label := label_of(record)) is None:
        return None
    second = first_text(record, _SECOND_TEXTS)
    return LabelledText((text,) if second is None else (text, second), label)


def why_no_single_class(module: Any) -> str | None:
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
    read_dataset_labels(module, model, examples, _numbered_labels(examples), may_lack_classes=False)


def _numbered_labels(examples: Examples[LabelledText]) -> Iterator[tuple[int, str]]:
    """Yields the number and the label of each usable record."""
    return ((number, example.label) for number, example in examples.numbered())


def _score(
    module: Any, model: Model, examples: Examples[LabelledText], settings: Evaluate
) -> Scorecard:
    """Scores a classifier by its accuracy on `examples`, and classifies `settings.prompts` too."""
    records, names, prompts = list(examples), module.config.id2label, settings.prompts or ()
    # Only a baseline may lack a class here: `_check_labels` has refused a new release that does.
    labels = _numbered_labels(examples)
    reading = read_dataset_labels(module, model, examples, labels, may_lack_classes=True)
    texts = [*(record.texts for record in records), *((prompt,) for prompt in prompts)]
    choices = _classify(module, load_tokenizer(model), texts, settings.max_length)
    answers = {
        prompt: f"{names[chosen]} ({probability:.0%})"
        for prompt, (chosen, probability) in zip(prompts, choices[len(records) :], strict=True)
    }
    chosen = [choice for choice, _ in choices[: len(records)]]
    card = score_choices(module, reading, [record.label for record in records], chosen)
    return card.model_copy(update={"answers": answers})


def score_choices(
    module: Any, reading: LabelReading, labels: Sequence[str], choices: Sequence[int]
) -> Scorecard:
    """Returns the accuracy of the classes that a model chose for records with these labels.

    Records with the label -1 are not counted, unless that is one of the model's classes.
    """
    right = tuple(
        float(chosen in reading.classes.get(label, ()))
        for label, chosen in zip(labels, choices, strict=True)
    )
    counts = tuple(int(label not in reading.withheld) for label in labels)
    return Scorecard(
        scores={ACCURACY: Score(better="higher", totals=right, counts=counts)},
        numbered_classes=module.config.id2label if reading.is_by_number else {},
        notes=(f"Left out {counts.count(0):,} records with the label -1.",) if 0 in counts else (),
    )


def _classify(
    module: Any, tokenizer: Any, texts: Sequence[tuple[str, ...]], max_length: int
) -> list[tuple[int, float]]:
    """Returns the likeliest class of each text or pair, and its probability.

    Each is first cut to `max_length` tokens, or to the model's own limit if that is lower.
    """
    length = input_length(module, tokenizer, max_length)
    encoded = [tokenizer(*each, truncation=True, max_length=length) for each in texts]
    best = {n: found.softmax(-1).max(-1) for n, found in batched_logits(module, tokenizer, encoded)}
    return [(int(best[n].indices), float(best[n].values)) for n in range(len(texts))]


METRIC = Metric(
    name=ACCURACY,
    records=RecordFormat(
        description="a `text` and a `label`",
        columns=(_TEXTS, _SECOND_TEXTS, LABELS),
        read=_read_example,
        texts=lambda example: Texts(example.texts),
    ),
    score=_score,
    compare=compare_by_class,
    why_unfit=why_no_single_class,
    check=_check_labels,
    why_unscored=WHY_UNSCORED,
)
