"""Scores an embedder or a reranker by nDCG@10, through the calls of sentence-transformers.

An embedder ranks the whole corpus for each query, as in `InformationRetrievalEvaluator`. A reranker
ranks each query's own documents, as in `CrossEncoderRerankingEvaluator`.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

from weightship.inference.clients import runnable_around
from weightship.metrics.batching import batch_by_length, checked_finite, with_progress
from weightship.metrics.metric import Comparisons, Examples, Metric, UnfitError, compare_each_score
from weightship.metrics.ranking.judgements import RECORDS, Judgement, gather
from weightship.model.model import Model
from weightship.recipe.publishing import Evaluate
from weightship.release.scores import Score, Scorecard

NDCG = "nDCG@10"

_RANKED = "documents ranked"
_DISCOUNTS = tuple(1 / math.log2(rank + 2) for rank in range(10))
_BYTES_PER_TOKEN = 4
_MAX_SIMILARITIES = 1 << 24


def ndcg(scores: Any, right: Collection[int]) -> float:
    """Returns nDCG@10 for a query, from a tensor of its documents' scores and the right places.

    Documents with equal scores share their ranks, so the order of the records never decides.
    """
    gain = 0.0
    for place in sorted(right):
        above, tied = int((scores > scores[place]).sum()), int((scores == scores[place]).sum())
        gain += sum(_DISCOUNTS[above : above + tied]) / tied
    return gain / sum(_DISCOUNTS[: len(right)])


def _check(module: Any, model: Model, examples: Examples[Judgement]) -> None:
    """Raises UnfitError if the records give nothing to rank, or too much."""
    gather(examples)


def _score_embedder(
    module: Any, model: Model, examples: Examples[Judgement], settings: Evaluate
) -> Scorecard:
    """Scores an embedder on the whole corpus, with its own prompts and similarity function."""
    queries, corpus = gather(examples)
    with runnable_around(model, lambda: module) as runnable:
        embedder = runnable.load_embedder()
    length = _limit_length(embedder, settings.max_length)
    asked = _in_batches(embedder.encode_query, [query.text for query in queries], length)
    stored = _in_batches(embedder.encode_document, corpus, length)
    blocks = asked.split(max(_MAX_SIMILARITIES // len(corpus), 1))
    rows = (
        row
        for block in with_progress(blocks, len(blocks))
        for row in checked_finite(embedder.similarity(block, stored))
    )
    gains = [ndcg(row, query.positives) for row, query in zip(rows, queries, strict=True)]
    note = f"Each of {len(queries):,} queries ranked all {len(corpus):,} documents."
    return _scorecard(gains, [len(corpus)] * len(queries), (note,))


def _score_reranker(
    module: Any, model: Model, examples: Examples[Judgement], settings: Evaluate
) -> Scorecard:
    """Scores a reranker on each query's documents. A query with no wrong ones is given some."""
    from weightship.metrics.ranking.negatives import NEGATIVES, keyword_search

    queries, corpus = gather(examples)
    lacking = [query for query in queries if not query.negatives]
    search = keyword_search(corpus if lacking else corpus[:1])
    ranked = [
        [*sorted(q.positives), *sorted(q.negatives or search(q.text, q.positives))] for q in queries
    ]
    pairs = [(q.text, corpus[n]) for q, places in zip(queries, ranked, strict=True) for n in places]
    with runnable_around(model, lambda: module) as runnable:
        reranker = runnable.load_reranker()
    scores = _in_batches(reranker.predict, pairs, _limit_length(reranker, settings.max_length))
    sizes = list(map(len, ranked))
    rows = zip(scores.split(sizes), queries, strict=True)
    gains = [ndcg(row, range(len(query.positives))) for row, query in rows]
    note = (
        f"{len(lacking):,} of {len(queries):,} queries have no negative, and ranked the "
        f"{NEGATIVES} other documents that best match their words."
    )
    return _scorecard(gains, sizes, (note,) if lacking else ())


def _limit_length(client: Any, max_length: int) -> int:
    """Has an embedder or reranker cut texts at `max_length` at most, and returns its limit."""
    client.max_seq_length = min(client.max_seq_length or max_length, max_length)
    return client.max_seq_length


def _in_batches(
    call: Callable[..., Any], inputs: Sequence[str | tuple[str, str]], length: int
) -> Any:
    """Returns a tensor with a row for each text or pair, from a call such as `predict`.

    The library batches by count, which takes too much memory for long texts. So the batches are
    made here, by an estimate of their tokens, of which each input has at most `length`.
    """
    sizes = [min(len("".join(each).encode()) // _BYTES_PER_TOKEN + 4, length) for each in inputs]
    rows = None
    for batch in batch_by_length(sizes):
        options = {"batch_size": len(batch), "convert_to_tensor": True, "show_progress_bar": False}
        found = checked_finite(call([inputs[n] for n in batch], **options)).cpu()
        rows = found.new_empty(len(inputs), *found.shape[1:]) if rows is None else rows
        rows[batch] = found
    return rows


def _scorecard(gains: Sequence[float], sizes: Sequence[int], notes: tuple[str, ...]) -> Scorecard:
    """Returns the scorecard for each query's nDCG, and the number of documents that it ranked."""
    once = (1,) * len(gains)
    return Scorecard(
        scores={NDCG: Score(better="higher", totals=tuple(gains), counts=once)},
        details={_RANKED: Score(better="higher", totals=tuple(sizes), counts=once)},
        notes=notes,
    )


def _compare(own: Scorecard, baseline: Scorecard | None) -> Comparisons:
    """Compares two models' nDCG, or raises UnfitError if they ranked different documents."""
    if baseline and own.details != baseline.details:
        raise UnfitError(
            "One model is an embedder and one a reranker, so they ranked different documents."
        )
    return compare_each_score(own, baseline)


EMBEDDER = Metric(name=NDCG, records=RECORDS, score=_score_embedder, compare=_compare, check=_check)
RERANKER = Metric(name=NDCG, records=RECORDS, score=_score_reranker, compare=_compare, check=_check)
