"""The task of a token classifier, such as a finder of names: `pipeline` labels each token."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf

from weightship.inference.clients import Runnable
from weightship.metrics import entity_f1
from weightship.model.model import Model
from weightship.model.vocabulary.tokenizer import has_tokenizer
from weightship.model_tasks.examples import TEXTS, overlong_texts
from weightship.model_tasks.task import ModelTask

NAME = "token-classification"

_USAGE = """label = transformers.pipeline("token-classification", model=model, tokenizer=tokenizer)
answer = label("Anna left Zürich for São Paulo.", aggregation_strategy="simple")"""


@dataclass(frozen=True)
class LabelledToken:
    """A token's text, its likeliest label, and that label's probability."""

    word: str
    label: str
    score: float


def _labels_tokens(model: Model) -> bool:
    """Tells whether the model has a head for single tokens, and a tokenizer."""
    from weightship.model.architecture import architecture_of

    return architecture_of(model).name.endswith("ForTokenClassification") and has_tokenizer(model)


def _label(runnable: Runnable, texts: Sequence[str]) -> list[list[LabelledToken]]:
    """Labels every token of each text with `pipeline`, those outside any entity included."""
    found = runnable.load_pipeline(NAME, "tokenizer")(list(texts), ignore_labels=[])
    return [
        [LabelledToken(token["word"], token["entity"], float(token["score"])) for token in tokens]
        for tokens in found
    ]


def _distance(expected: list[LabelledToken], found: list[LabelledToken]) -> float:
    """Returns the largest change in a token's probabilities, or infinity if the tokens differ."""
    import numpy as np

    if [token.word for token in expected] != [token.word for token in found]:
        return inf
    return float(np.max(list(map(_least_change, expected, found)), initial=0))


def _least_change(expected: LabelledToken, found: LabelledToken) -> float:
    """Returns how far the probability of a label must have moved between two answers for a token.

    Rounding may swap two labels that are nearly tied, so another label is no fault in itself. The
    expected label then has no more than the winner has, and no more than the winner leaves.
    """
    change = abs(found.score - expected.score)
    if found.label == expected.label:
        return change
    return max(change, expected.score - min(found.score, 1 - found.score))


TASK = ModelTask(
    name=NAME,
    needs="a token classifier with a tokenizer",
    suits=_labels_tokens,
    narrows=("feature-extraction",),  # An embedder's modules.json comes along if it was the base.
    examples=lambda model: (*TEXTS, *overlong_texts(model)),
    answer=_label,
    distance=_distance,
    metric=entity_f1.METRIC,
    usage=lambda model: _USAGE,
    endpoint="/pooling",
)
