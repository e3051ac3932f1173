"""The difference between two models' scores on the same records, with its uncertainty."""

import math
from collections.abc import Mapping, Sequence

from weightship.errors import CheckFailed
from weightship.evaluation.heldout import Unfit
from weightship.evaluation.labels import renumbered_class
from weightship.release.evaluation import (
    MAX_LOSS_OF_STOPPING,
    NEGLIGIBLE_CHANCE,
    Comparison,
    Stopping,
)
from weightship.release.scores import Score, Scorecard

LOSS, BITS_PER_BYTE, ACCURACY = "loss", "bits per byte", "accuracy"
STOPPING, CLOSED_BY_A_STOP, LOST_BYTES = "chance of stopping", "closed by a stop", "lost bytes"
_QUANTILE = 0.975  # Of a two-sided 95% interval.

Figures = dict[str, Score]


def compare(own: Mapping[str, Score], rival: Mapping[str, Score] | None) -> list[Comparison]:
    """Compares each score with the rival's of the same name."""
    return [_comparison(name, score, rival[name] if rival else None) for name, score in own.items()]


def compare_on_dataset(
    own: Scorecard, rival: Scorecard | None
) -> tuple[list[Comparison], Stopping | None]:
    """Compares the built-in scores of two models, on the same records and the same text."""
    if rival and own.scores.keys() != rival.scores.keys():
        raise CheckFailed(
            f"One model is scored by {', '.join(own.scores)}, one by {', '.join(rival.scores)}."
        )
    if rival and (name := renumbered_class(own.numbered_classes, rival.numbered_classes)):
        raise Unfit(
            f"The two models give the class {name} different numbers, so the numbers in the "
            "dataset mean other classes to each.\nGive the labels as names."
        )
    if LOSS not in own.scores:
        return compare(own.scores, rival.scores if rival else None), None
    ours = _on_the_same_text(own, rival)
    theirs = _on_the_same_text(rival, own) if rival else None
    deciding = LOSS
    if theirs:
        bits = _charged(ours, theirs), _charged(theirs, ours)
        ours[BITS_PER_BYTE], theirs[BITS_PER_BYTE] = bits
        # Loss per token decides only where both cut the same text into as many tokens.
        cuts = [(each[LOSS].counts, each[LOST_BYTES].totals) for each in (ours, theirs)]
        deciding = LOSS if cuts[0] == cuts[1] else BITS_PER_BYTE
    comparisons = [
        each.model_copy(update={"decides": each.metric == deciding})
        for each in compare({name: ours[name] for name in own.scores}, theirs)
    ]
    return comparisons, _stopping(ours, theirs)


def check_takes_most(card: Scorecard, label: str) -> None:
    """Refuses a model that was scored on less than half of the records, since few would decide."""
    for name, reason in (
        (LOSS, "The model or its chat template rejects the others."),
        (ACCURACY, "The others have the label -1."),
    ):
        counts = card.scores[name].counts if name in card.scores else ()
        if 2 * (taken := sum(map(bool, counts))) < len(counts):
            raise Unfit(
                f"Only {taken:,} of the {len(counts):,} held-out records can score {label}. "
                f"{reason}\nMend the records, or take them out."
            )


def bits_of(nats: float, lost_bytes: float, bits_per_lost_byte: float = 8.0) -> float:
    """A model never had to predict what its tokenizer loses, so that costs its full size."""
    return nats / math.log(2) + bits_per_lost_byte * lost_bytes


def _on_the_same_text(card: Scorecard, other: Scorecard | None) -> Figures:
    """Takes a record as the template shows it only if the other's leaves out the same text."""
    shown = card.scores | card.details
    if other is None or not card.hidden:
        return shown
    pairs = zip(card.hidden, other.hidden or (0,) * len(card.hidden), strict=True)
    is_alike = [ours == theirs for ours, theirs in pairs]

    def mixed(one: Sequence[float], restored: Sequence[float]) -> tuple[float, ...]:
        return tuple(a if alike else b for a, b, alike in zip(one, restored, is_alike, strict=True))

    return {
        name: Score(
            better=score.better,
            totals=mixed(score.totals, card.restored[name].totals),
            counts=mixed(score.counts, card.restored[name].counts),
        )
        for name, score in shown.items()
    }


def _charged(figures: Figures, other: Figures) -> Score:
    """Returns bits per byte, with a charge for the bytes that only this tokenizer loses.

    Each costs no less than a byte of that record costs the other model.
    """
    ours = zip(figures[LOSS].totals, figures[LOST_BYTES].totals, strict=True)
    theirs = zip(
        other[LOSS].totals, other[LOST_BYTES].totals, other[LOST_BYTES].counts, strict=True
    )
    bits = []
    for (nats, lost), (their_nats, their_lost, size) in zip(ours, theirs, strict=True):
        rate = max(8.0, bits_of(their_nats, 0) / max(size - their_lost, 1))
        bits.append(bits_of(nats, max(lost - their_lost, 0), rate))
    return figures[BITS_PER_BYTE].model_copy(update={"totals": tuple(bits)})


def _stopping(ours: Figures, theirs: Figures | None) -> Stopping | None:
    if STOPPING not in ours or (theirs and STOPPING not in theirs):
        return None
    found = _comparison(STOPPING, ours[STOPPING], theirs[STOPPING] if theirs else None)
    unstopped = _unstopped(ours, theirs) if theirs else 0
    return Stopping(**found.model_dump(exclude={"lost"}), unstopped=unstopped)


def _unstopped(ours: Figures, theirs: Figures) -> int:
    """Counts the records in which the release has lost a stop token, and stops by no other.

    The mean would miss a token that closes few responses, such as one for tool calls.
    """
    closed, counts = ours[CLOSED_BY_A_STOP].totals, ours[STOPPING].counts
    losses = [
        max(theirs_closed - own, 0) if count else 0
        for own, theirs_closed, count in zip(
            closed, theirs[CLOSED_BY_A_STOP].totals, counts, strict=True
        )
    ]
    records = [number for number, lost in enumerate(losses) if lost]
    if not records:
        return 0
    own, rival = (_linearised(each[STOPPING], records)[0] for each in (ours, theirs))
    # The other responses of these records may stop as before.
    share = sum(losses) / sum(counts[number] for number in records)
    stops_otherwise = own >= max(rival * (1 - MAX_LOSS_OF_STOPPING * share), NEGLIGIBLE_CHANCE)
    return 0 if stops_otherwise else len(records)


def _comparison(name: str, own: Score, rival: Score | None) -> Comparison:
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
    (value, ours), (rivals_value, theirs) = _linearised(own, shared), _linearised(rival, shared)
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


def _linearised(score: Score, records: list[int]) -> tuple[float, list[float]]:
    """The ratio, and how far each record pulls it. Records vary; tokens in one go together."""
    count = math.fsum(score.counts[n] for n in records)
    ratio = math.fsum(score.totals[n] for n in records) / count
    return ratio, [(score.totals[n] - ratio * score.counts[n]) / count for n in records]


def _quantile(degrees_of_freedom: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(degrees_of_freedom, _QUANTILE))
