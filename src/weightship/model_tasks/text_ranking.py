"""The task of a reranker: `CrossEncoder.predict` scores how well a document answers a query.

The score has passed through the model's activation, which is a sigmoid unless its files say
otherwise.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from weightship.inference.clients import Runnable, sentence_model_type
from weightship.metrics.ranking.scoring import RERANKER
from weightship.model.model import Model
from weightship.model.vocabulary.tokenizer import has_tokenizer
from weightship.model_tasks.examples import TEXTS, is_overlong, overlong_texts
from weightship.model_tasks.task import ModelTask

# Where sentence-transformers kept a cross-encoder's activation before it wrote modules.json.
_ACTIVATION_KEYS = ("sentence_transformers", "sbert_ce_default_activation_function")
_USAGE = """model = sentence_transformers.CrossEncoder(folder{options})
query = "Why does bread rise?"
answer = model.predict([(query, "Yeast gives off gas."), (query, "The ferry leaves at nine.")])"""


@dataclass(frozen=True)
class Pair:
    """A query, and a document to score against it."""

    query: str
    document: str

    def __str__(self) -> str:
        is_long = is_overlong(self.document)
        return "a document beyond the model's length" if is_long else repr(self.document)


def _can_score_pairs(model: Model) -> bool:
    """Tells whether `CrossEncoder` would give one trained score for a pair.

    That takes a classifier with one label, a decoder that answers yes or no, or modules that
    sentence-transformers saved as a cross-encoder. It would give any other model a random head.
    """
    from weightship.model.architecture import architecture_of

    architecture = architecture_of(model)
    if not has_tokenizer(model):
        return False
    if architecture.name.endswith("ForSequenceClassification"):
        return architecture.config.num_labels == 1
    return architecture.name.endswith("ForCausalLM") or sentence_model_type(model) == "CrossEncoder"


def _is_cross_encoder(model: Model) -> bool:
    """Tells whether sentence-transformers, of any version, saved the model as a cross-encoder."""
    has_activation = any(key in model.json() for key in _ACTIVATION_KEYS)
    return has_activation or sentence_model_type(model) == "CrossEncoder"


def _examples(model: Model) -> list[Pair]:
    """Returns one query with documents that fit it more and less, and one that has to be cut."""
    return [Pair(TEXTS[0], document) for document in (*TEXTS, *overlong_texts(model))]


def _score(runnable: Runnable, pairs: Sequence[Pair]) -> list[float]:
    """Scores the pairs with `CrossEncoder.predict`, in padded batches."""
    reranker = runnable.load_reranker()
    scores: dict[Pair, float] = {}
    for is_long in (False, True):
        if batch := [pair for pair in pairs if is_overlong(pair.document) == is_long]:
            texts = [(pair.query, pair.document) for pair in batch]
            found = reranker.predict(texts, show_progress_bar=False).tolist()
            scores |= dict(zip(batch, found, strict=True))
    return [scores[pair] for pair in pairs]


def score_distance(expected: float, found: float) -> float:
    """Returns the difference of two scores, as a share of the first if that is larger than 1."""
    return abs(found - expected) / max(abs(expected), 1)


TASK = ModelTask(
    name="text-ranking",
    needs="a classifier with one label, or a decoder, with a tokenizer",
    suits=_can_score_pairs,
    is_evident=_is_cross_encoder,
    narrows=("text-classification", "text-generation", "image-text-to-text", "feature-extraction"),
    examples=_examples,
    answer=_score,
    distance=score_distance,
    metric=RERANKER,
    library="sentence-transformers",
    usage=lambda model: _USAGE.format(options=", trust_remote_code=True" * model.trust_remote_code),
    endpoint="/v1/rerank",
)
