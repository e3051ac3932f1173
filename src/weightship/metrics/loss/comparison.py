"""Compares two language models' stored losses, though their tokenizers or templates may differ."""

import math
from collections.abc import Sequence

from weightship.metrics.metric import Comparisons
from weightship.metrics.paired_comparison import compare_score, compare_scores, linearise
from weightship.metrics.tool_calls.comparison import TOOL_CALL_SCORES, compare_tool_calls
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
    """Compares a release's loss, `own`, with the baseline's, on text that both were scored on.

    Returns the comparisons of loss, of bits per byte and of any tool calls, and that of the chance
    of stopping at the end of a response, or None if it was not measured. Loss is marked as deciding
    the gate, unless the two tokenizers differ in a record's number of tokens or of bytes that they
    drop. Then bits per byte decides.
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
        for each in compare_scores({name: ours[name] for name in (LOSS, BITS_PER_BYTE)}, theirs)
    ]
    return [*comparisons, *compare_tool_calls(own, baseline)], _compare_stopping(ours, theirs)


def total_bits(nats: float, lost_bytes: float, bits_per_lost_byte: float = 8.0) -> float:
    """Converts a text's summed loss from `nats` to bits, and adds a charge for `lost_bytes`.

    A lost byte is one that the tokenizer does not give back, such as a capital that it lowercases.
    The model never had to predict that byte, so by default it costs its full size.
    """
    return nats / math.log(2) + bits_per_lost_byte * lost_bytes


def _figures_on_same_text(card: Scorecard, other: Scorecard | None) -> Figures:
    """Returns the figures of loss and stopping in `card`, on the text that `other` was scored on.

    A chat template may leave out part of a response, such as its reasoning. Where the two models'
    templates leave out different text of a record, that record's figures are those that were scored
    with the text put back.
    """
    figures = card.scores | card.details
    shown = {name: score for name, score in figures.items() if name not in TOOL_CALL_SCORES}
    if other is None or not card.hidden:
        return shown
    pairs = zip(card.hidden, other.hidden or (0,) * len(card.hidden), strict=True)
    is_alike = [ours == theirs for ours, theirs in pairs]

    def mixed(one: Sequence[float], restored: Sequence[float]) -> tuple[float, ...]:
        """Takes each record's figure from `restored` if the templates differ on it, else `one`."""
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
    """Returns a model's bits per byte, with a charge for losing more bytes than the `other` model.

    A lost byte is one that a tokenizer does not give back, such as a capital that it lowercases.
    Each one beyond the other model's number costs 8 bits, or what a byte of that record costs the
    other model if that is more.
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
    """Compares the release's chance of stopping at the end of a response with the baseline's.

    `ours` are the release's figures, and `theirs` the baseline's, if there is one. Returns None if
    either model has no such score.
    """
    if STOPPING not in ours or (theirs and STOPPING not in theirs):
        return None
    found = compare_score(STOPPING, ours[STOPPING], theirs[STOPPING] if theirs else None)
    unstopped = _count_unstopped(ours, theirs) if theirs else 0
    return StoppingComparison(**found.model_dump(exclude={"lost"}), unstopped=unstopped)


def _count_unstopped(ours: Figures, theirs: Figures) -> int:
    """Counts the records where the release ends fewer responses with a stop than the baseline.

    `ours` are the release's figures, and `theirs` the baseline's, each under its own chat template.
    The count is zero if the release is still about as likely to stop in those records, by another
    token. The mean chance of stopping over all records would miss a token that closes few
    responses, such as one for tool calls.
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
