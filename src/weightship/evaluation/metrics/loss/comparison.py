"""Compares two language models' stored losses, though their tokenizers or templates may differ."""

import math
from collections.abc import Sequence

from weightship.evaluation.metrics.metric import Comparisons
from weightship.evaluation.paired_comparison import compare_score, compare_scores, linearise
from weightship.release.evaluation import (
    MAX_LOSS_OF_STOPPING,
    NEGLIGIBLE_CHANCE,
    StoppingComparison,
)
from weightship.release.scores import Score, Scorecard

# The keys of a stored scorecard.
LOSS, BITS_PER_BYTE = "loss", "bits per byte"
STOPPING, CLOSED_BY_A_STOP, LOST_BYTES = "chance of stopping", "closed by a stop", "lost bytes"

Figures = dict[str, Score]


def compare_losses(own: Scorecard, baseline: Scorecard | None) -> Comparisons:
    """Compares two models' losses on the same text, and their chances of stopping.

    Both loss and bits per byte are returned, but only one is marked as deciding: loss if the two
    models cut the text into the same numbers of tokens, and otherwise bits per byte.
    """
    ours = _figures_on_same_text(own, baseline)
    theirs = _figures_on_same_text(baseline, own) if baseline else None
    deciding = LOSS
    if theirs:
        bits = _bits_with_lost_bytes(ours, theirs), _bits_with_lost_bytes(theirs, ours)
        ours[BITS_PER_BYTE], theirs[BITS_PER_BYTE] = bits
        # Loss per token decides only where both cut the same text into as many tokens.
        cuts = [(each[LOSS].counts, each[LOST_BYTES].totals) for each in (ours, theirs)]
        deciding = LOSS if cuts[0] == cuts[1] else BITS_PER_BYTE
    comparisons = [
        each.model_copy(update={"decides": each.metric == deciding})
        for each in compare_scores({name: ours[name] for name in own.scores}, theirs)
    ]
    return comparisons, _compare_stopping(ours, theirs)


def total_bits(nats: float, lost_bytes: float, bits_per_lost_byte: float = 8.0) -> float:
    """Returns what a text costs a model in bits: its loss, plus a charge for each lost byte.

    A lost byte is one that the tokenizer does not give back, such as a capital that it lowercases.
    The model never had to predict that byte, so by default it costs its full size.
    """
    return nats / math.log(2) + bits_per_lost_byte * lost_bytes


def _figures_on_same_text(card: Scorecard, other: Scorecard | None) -> Figures:
    """Returns a model's scores and details, on the text that the other model was scored on too.

    A record counts as the chat template shows it only if the other model's template leaves out the
    same text. Otherwise the figures with the hidden text put back are used.
    """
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


def _bits_with_lost_bytes(figures: Figures, other: Figures) -> Score:
    """Returns bits per byte, with a charge for the bytes that only this model's tokenizer loses.

    Each such byte costs 8 bits, or what a byte of that record costs the other model if that is
    more.
    """
    ours = zip(figures[LOSS].totals, figures[LOST_BYTES].totals, strict=True)
    theirs = zip(
        other[LOSS].totals, other[LOST_BYTES].totals, other[LOST_BYTES].counts, strict=True
    )
    bits = []
    for (nats, lost), (their_nats, their_lost, size) in zip(ours, theirs, strict=True):
        rate = max(8.0, total_bits(their_nats, 0) / max(size - their_lost, 1))
        bits.append(total_bits(nats, max(lost - their_lost, 0), rate))
    return figures[BITS_PER_BYTE].model_copy(update={"totals": tuple(bits)})


def _compare_stopping(ours: Figures, theirs: Figures | None) -> StoppingComparison | None:
    """Compares the two models' chances of stopping. Returns None if either has no such score."""
    if STOPPING not in ours or (theirs and STOPPING not in theirs):
        return None
    found = compare_score(STOPPING, ours[STOPPING], theirs[STOPPING] if theirs else None)
    unstopped = _count_unstopped(ours, theirs) if theirs else 0
    return StoppingComparison(**found.model_dump(exclude={"lost"}), unstopped=unstopped)


def _count_unstopped(ours: Figures, theirs: Figures) -> int:
    """Counts the records in which the release has lost a stop token, and stops by no other.

    In such a record, the baseline's template closes more responses with a stop token than the
    release's does. The mean chance of stopping would miss a token that closes few responses, such
    as one for tool calls.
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
    own, baseline = (linearise(each[STOPPING], records)[0] for each in (ours, theirs))
    # The allowed drop shrinks with the share of responses affected, as the others stop as before.
    share = sum(losses) / sum(counts[number] for number in records)
    stops_otherwise = own >= max(baseline * (1 - MAX_LOSS_OF_STOPPING * share), NEGLIGIBLE_CHANCE)
    return 0 if stops_otherwise else len(records)
