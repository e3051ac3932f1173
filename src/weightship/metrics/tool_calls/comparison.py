"""Compares two models' shares of valid and of right tool calls."""

from weightship.metrics.paired_comparison import compare_score
from weightship.release.evaluation import ScoreComparison
from weightship.release.scores import Score, Scorecard

# The keys of a stored scorecard. Its `details` have them, as zeros, if its model takes no tools.
VALID_CALLS, RIGHT_CALLS = TOOL_CALL_SCORES = ("valid tool calls", "right tool calls")


def compare_tool_calls(own: Scorecard, baseline: Scorecard | None) -> list[ScoreComparison]:
    """Compares a release's shares of valid and of right calls with the baseline's.

    A model that takes no tools has shares of zero beside one that does. There is no comparison if
    neither takes tools, if the calls of either cannot be read, or if no record was scored for both.
    """
    if baseline is None:
        shown = [name for name in TOOL_CALL_SCORES if name in own.scores]
        return [compare_score(name, own.scores[name], None) for name in shown]
    comparisons = []
    for name in TOOL_CALL_SCORES:
        ours, theirs = ((card.scores | card.details).get(name) for card in (own, baseline))
        if ours and theirs and (name in own.scores or name in baseline.scores):
            # A turn may be too long under one tokenizer only, which is no fault of that model.
            is_shared = [a == b > 0 for a, b in zip(ours.counts, theirs.counts, strict=True)]
            if any(is_shared):
                pair = (_select(score, is_shared) for score in (ours, theirs))
                comparisons.append(compare_score(name, *pair))
    return comparisons


def _select(score: Score, is_kept: list[bool]) -> Score:
    """Returns `score` with only the records that `is_kept` marks."""
    kept = [number for number, is_in in enumerate(is_kept) if is_in]
    totals, counts = (tuple(each[n] for n in kept) for each in (score.totals, score.counts))
    return Score(better=score.better, totals=totals, counts=counts)
