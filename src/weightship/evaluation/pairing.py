"""The difference between two models' scores on the same records, with its uncertainty."""

import math
from collections.abc import Mapping

from weightship.errors import CheckFailed
from weightship.release.evaluation import Comparison
from weightship.release.scores import Score

_QUANTILE = 0.975  # Of a two-sided 95% interval.


def compare(own: Mapping[str, Score], rival: Mapping[str, Score] | None) -> list[Comparison]:
    """Compares each score with the rival's of the same name."""
    return [
        compare_score(name, score, rival[name] if rival else None) for name, score in own.items()
    ]


def compare_score(name: str, own: Score, rival: Score | None) -> Comparison:
    """Compares two scores on the records that both models took, with a 95% margin if known."""
    if rival is None:
        records = sum(map(bool, own.counts)) if own.is_per_record else None
        return Comparison(metric=name, better=own.better, value=own.value, records=records)
    if not (own.is_per_record and rival.is_per_record):
        margin = None
        if own.standard_error is not None and rival.standard_error is not None:
            margin = _quantile(math.inf) * math.hypot(own.standard_error, rival.standard_error)
        return Comparison(
            metric=name, better=own.better, value=own.value, rival=rival.value, margin=margin
        )
    if len(own.counts) != len(rival.counts):
        raise CheckFailed(
            f"{name} has {len(own.counts):,} records for one model, and {len(rival.counts):,} for "
            "the other."
        )
    pairs = list(zip(own.counts, rival.counts, strict=True))
    # A record with no words counts for both, since words that are heard in it are errors.
    shared = [n for n, (ours, theirs) in enumerate(pairs) if bool(ours) == bool(theirs)]
    if not any(own.counts[n] for n in shared):
        raise CheckFailed(f"There is no record on which both models have a {name}.")
    (value, ours), (rivals_value, theirs) = linearised(own, shared), linearised(rival, shared)
    count, margin = len(shared), None
    if count > 1:
        squares = math.fsum((one - other) ** 2 for one, other in zip(ours, theirs, strict=True))
        margin = _quantile(count - 1) * math.sqrt(squares * count / (count - 1))
    return Comparison(
        metric=name,
        better=own.better,
        value=value,
        rival=rivals_value,
        margin=margin,
        records=count,
        lost=sum(1 for ours, theirs in pairs if theirs and not ours),
    )


def linearised(score: Score, records: list[int]) -> tuple[float, list[float]]:
    """Returns a score over these records, and how far each record pulls it.

    The margin is taken over records, not tokens, since the tokens of one record vary together.
    """
    count = math.fsum(score.counts[n] for n in records)
    ratio = math.fsum(score.totals[n] for n in records) / count
    return ratio, [(score.totals[n] - ratio * score.counts[n]) / count for n in records]


def _quantile(degrees_of_freedom: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(degrees_of_freedom, _QUANTILE))
