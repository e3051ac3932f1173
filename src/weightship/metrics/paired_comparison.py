"""Compares two models' scores record by record, with a 95% confidence interval."""

import math
from collections.abc import Mapping

from weightship.errors import CheckFailed
from weightship.release.evaluation import ScoreComparison
from weightship.release.scores import Score

_QUANTILE = 0.975  # Of a two-sided 95% interval.


def compare_scores(
    own: Mapping[str, Score], baseline: Mapping[str, Score] | None
) -> list[ScoreComparison]:
    """Compares each of a release's scores with the baseline's score of the same name, if any."""
    return [
        compare_score(name, score, baseline[name] if baseline else None)
        for name, score in own.items()
    ]


def compare_score(
    name: str, own: Score, baseline: Score | None, *, zero_is_scored: bool = False
) -> ScoreComparison:
    """Compares a release's score, `own`, with the baseline's, and gives the difference a margin.

    The margin is that of a 95% confidence interval. Scores that were kept for each record get a
    paired t-test, over the records that both models were scored on. Scores that are single numbers
    get a margin only if both have a standard error. With no baseline, the result holds the
    release's score alone.

    Args:
        zero_is_scored: A count of zero is a result, as for a text in which a model rightly finds no
            entity. Otherwise it means that the model cannot take the record.

    Raises:
        CheckFailed: The two scores have different numbers of records, or none in common.
    """
    if baseline is None:
        records = sum(map(bool, own.counts)) if own.is_per_record else None
        return ScoreComparison(metric=name, better=own.better, value=own.value, records=records)
    if not (own.is_per_record and baseline.is_per_record):
        margin = None
        if own.standard_error is not None and baseline.standard_error is not None:
            margin = _t_quantile(math.inf) * math.hypot(own.standard_error, baseline.standard_error)
        return ScoreComparison(
            metric=name, better=own.better, value=own.value, baseline=baseline.value, margin=margin
        )
    if len(own.counts) != len(baseline.counts):
        raise CheckFailed(
            f"{name} has {len(own.counts):,} records for one model, and "
            f"{len(baseline.counts):,} for the other."
        )
    pairs = list(zip(own.counts, baseline.counts, strict=True))
    # A record with a count of zero for both models stays in: a recording may have no words,
    # and any word that a model hears in it is an error.
    shared = [n for n, (ours, theirs) in enumerate(pairs) if bool(ours) == bool(theirs)]
    lost = sum(1 for ours, theirs in pairs if theirs and not ours)
    if zero_is_scored:
        shared, lost = [n for n, counts in enumerate(pairs) if any(counts)], 0
    if not any(own.counts[n] for n in shared):
        raise CheckFailed(f"There is no record on which both models have a {name}.")
    (value, ours), (baseline_value, theirs) = linearise(own, shared), linearise(baseline, shared)
    count, margin = len(shared), None
    if count > 1:
        squares = math.fsum((one - other) ** 2 for one, other in zip(ours, theirs, strict=True))
        margin = _t_quantile(count - 1) * math.sqrt(squares * count / (count - 1))
    return ScoreComparison(
        metric=name,
        better=own.better,
        value=value,
        baseline=baseline_value,
        margin=margin,
        records=count,
        lost=lost,
    )


def linearise(score: Score, records: list[int]) -> tuple[float, list[float]]:
    """Returns the value of `score` over the indices `records`, and each record's influence on it.

    The value is a ratio of two sums over the records, such as loss over tokens. The influences are
    its first-order terms (the delta method), and their spread gives a confidence interval. There is
    one for each record, and not for each token, since the tokens of one record vary together.
    """
    count = math.fsum(score.counts[n] for n in records)
    ratio = math.fsum(score.totals[n] for n in records) / count
    return ratio, [(score.totals[n] - ratio * score.counts[n]) / count for n in records]


def _t_quantile(degrees_of_freedom: float) -> float:
    """Returns the factor from a standard error to a 95% margin, by Student's t distribution."""
    from scipy.special import stdtrit

    return float(stdtrit(degrees_of_freedom, _QUANTILE))
