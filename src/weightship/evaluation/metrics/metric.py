"""Describes a built-in score: which models it suits, what it reads, and how it is compared."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic

from weightship.evaluation.heldout import Example, Examples, RecordFormat
from weightship.evaluation.pairing import compare
from weightship.model.model import Model
from weightship.recipe.evaluation import Evaluate
from weightship.release.evaluation import Comparison, Stopping
from weightship.release.scores import Scorecard
from weightship.storage.files import File

# The comparison of each score, and of the chance of stopping if the model writes text.
Compared = tuple[list[Comparison], Stopping | None]


def compare_each_score(own: Scorecard, rival: Scorecard | None) -> Compared:
    """Compares each score with the rival's of the same name, record by record."""
    return compare(own.scores, rival.scores if rival else None), None


@dataclass(frozen=True, kw_only=True)
class Metric(Generic[Example]):
    """One way to score a model on held-out data.

    A `module` is the model as transformers builds it. Only `score` is given one with weights.

    Attributes:
        name: The key of its main score in a `Scorecard`. Stored scores are recognised by it.
        task: What its models do, to follow "models that" in a message.
        suits: Whether this metric can score a module.
        records: The held-out records that it reads.
        score: Runs a module on the examples. It may raise `Unfit`.
        compare: Compares a model's scorecard with its rival's, if there is a rival.
        check: Raises `Unfit`, before any weight is written, if the examples cannot score a release.
        linked_files: The files that the examples name. Their content counts as held-out data.
        why_unscored: Why a record may have a count of zero. If this is given, a model is refused
            when most records have.
    """

    name: str
    task: str
    suits: Callable[[Any], bool]
    records: RecordFormat[Example]
    score: Callable[[Any, Model, Examples[Example], Evaluate], Scorecard]
    compare: Callable[[Scorecard, Scorecard | None], Compared] = compare_each_score
    check: Callable[[Any, Model, Examples[Example]], None] = lambda module, model, examples: None
    linked_files: Callable[[Examples[Example]], Iterable[File]] = lambda examples: ()
    why_unscored: str | None = None


def takes_audio(module: Any) -> bool:
    """Whether the model's input is sound, as a waveform or as features."""
    return module.main_input_name in ("input_features", "input_values")
