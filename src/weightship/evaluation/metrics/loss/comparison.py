"""Compares two language models' stored losses, though their tokenizers or templates may differ."""

import math
from collections.abc import Sequence

from weightship.evaluation.metrics.metric import Compared
from weightship.evaluation.pairing import compare, compare_score, linearised
from weightship.release.evaluation import MAX_LOSS_OF_STOPPING, NEGLIGIBLE_CHANCE, Stopping
from weightship.release.scores import Score, Scorecard

# The keys of a stored scorecard.
LOSS, BITS_PER_BYTE = "loss", "bits per byte"
STOPPING, CLOSED_BY_A_STOP, LOST_BYTES = "chance of stopping", "closed by a stop", "lost bytes"

Figures = dict[str, Score]


def compare_losses(own: Scorecard, rival: Scorecard | None) -> Compared:
    """Compares two models on the same text, and marks whether loss or bits per byte decides."""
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
    found = compare_score(STOPPING, ours[STOPPING], theirs[STOPPING] if theirs else None)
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
    own, rival = (linearised(each[STOPPING], records)[0] for each in (ours, theirs))
    # The other responses of these records may stop as before.
    share = sum(losses) / sum(counts[number] for number in records)
    stops_otherwise = own >= max(rival * (1 - MAX_LOSS_OF_STOPPING * share), NEGLIGIBLE_CHANCE)
    return 0 if stops_otherwise else len(records)
