"""The record of how a release scored beside its baseline, and the rules that pass or hold it.

The baseline is the model that a release is compared with: the release in service, or else the base
model. An `Evaluation` is stored in release.json and holds one `ScoreComparison` for each score.
Whether the release is worse is not stored, but worked out here from the figures and the recipe's
`max_regression`. The `evaluation` package takes the scores.
"""

import math
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from weightship.frozen import Frozen

# With fewer records, their spread is itself too uncertain for a confidence interval to be trusted.
MIN_RECORDS = 10
# Float32 sums differ by this much between machines, and between numbers of threads.
_ROUNDING = 1e-6
# Far above any score, and low enough that sums and squares of figures stay finite.
MAX_FIGURE = 1e100
# The version of the gate's rules. Raise it with any change that gives other scores or verdicts,
# so that no stored one is reused.
METHOD = 4
# The version of the rules that made the records which do not state one.
FIRST_RELEASED_METHOD = 2

# The share of its chance of stopping that a release may lose. docs/evaluation.md has the figures
# of honest fine-tunes, and of those whose stop token was masked.
MAX_LOSS_OF_STOPPING = 1 / 3
# A smaller difference between two chances of stopping is noise, unless one is next to nothing
# beside the other. A talkative model may well stop at only 0.03 of the held-out ends.
NEGLIGIBLE_CHANCE = 0.02
_COLLAPSE = 0.9  # Losing more than this share of the chance fails, however small the difference.
_NO_CHANCE = 0.001  # With a lower chance than this, a model has no stopping to lose.

Direction = Literal["higher", "lower"]

# For a record with `stored_as` fields: code uses their names, and files and `--json` their keys.
USES_STORED_KEYS = ConfigDict(validate_by_name=True, serialize_by_alias=True)


def stored_as(key: str) -> Any:
    """Returns a pydantic annotation that makes a field use `key` as its name in JSON."""
    return Field(validation_alias=key, serialization_alias=key)


class BestRelease(Frozen):
    """The best release that has been live on the same data, where that is not the baseline.

    The allowed regression is measured from this release's score, so that small regressions do not
    add up.

    Attributes:
        release: The release's id.
        checkpoint: The name of the release's checkpoint.
        value: The release's score, scaled to be comparable with the baseline's present score.
    """

    release: str
    checkpoint: str
    value: float

    def __str__(self) -> str:
        return f"the release `{self.release}` of `{self.checkpoint}`"


class ScoreComparison(Frozen):
    """One score of a release, beside the baseline's score where there is a baseline.

    Attributes:
        metric: The name of the score, such as "loss".
        better: Whether a higher or a lower value is the better one.
        value: The release's score.
        baseline: The baseline's score. None if there was nothing to compare with.
        margin: Half the width of the 95% interval of `value - baseline`. None if it is unknown.
        records: How many records both models were scored on. None for a command's single figure.
        lost: How many records the baseline can take and the release cannot. Any such record fails
            the release.
        decides: False for a score that is only shown, such as loss per token of two vocabularies.
        data: A digest of what the score was taken on: the dataset, or the command and its files.
            None in the records of earlier versions.
        best: The earlier release that the allowance is measured from, if that is not the baseline.
    """

    model_config = USES_STORED_KEYS

    metric: str
    better: Direction
    value: float
    baseline: Annotated[float | None, stored_as("rival")] = None
    margin: float | None = None
    records: int | None = None
    lost: int = 0
    decides: bool = True
    data: str | None = None
    best: BestRelease | None = None

    @property
    def regression(self) -> float:
        """How much worse the release is than the baseline, in the score's own unit.

        It is negative if the release is better, and zero if there is no baseline.
        """
        return 0.0 if self.baseline is None else self._how_much_worse(self.value, self.baseline)

    @property
    def best_so_far(self) -> float:
        """The score from which the release's allowed regression is measured.

        It is the best earlier release's if one is recorded, or else the baseline's, or else zero.
        """
        return self.best.value if self.best else self.baseline or 0.0

    @property
    def is_level(self) -> bool:
        """Tells whether the release's and the baseline's scores differ by no more than rounding.

        With no baseline, it is true.
        """
        return abs(self.regression) <= abs(self.baseline or 0.0) * _ROUNDING

    def is_baseline_behind(self, best: BestRelease) -> bool:
        """Tells whether the baseline scores worse than an earlier release, beyond rounding."""
        return self._how_much_worse(self.baseline or 0.0, best.value) > abs(best.value) * _ROUNDING

    def allowance(self, max_regression: float) -> float:
        """Returns how much worse than the baseline the release may score, in the score's unit.

        `max_regression` is a share of the best score so far: the baseline's, or that of a better
        release that was live before. Whatever the baseline has already fallen behind that score is
        subtracted, so the result may be negative.
        """
        used = self._how_much_worse(self.baseline or 0.0, self.best_so_far)
        return abs(self.best_so_far) * (max_regression + _ROUNDING) - used

    def fails(self, max_regression: float) -> bool:
        """Tells whether this score makes the gate hold the release back.

        It does if it is worse than the best score so far by more than the share `max_regression`,
        or if the release cannot process held-out records that the baseline can. A score that is
        only shown never fails.
        """
        return self.decides and (self.lost > 0 or self.regression > self.allowance(max_regression))

    def is_unclear(self, max_regression: float) -> bool:
        """Tells whether another sample of held-out data might well reverse this score's verdict.

        That is so if there are fewer than 10 records, or if the 95% interval of the regression
        includes the limit between passing and failing. It is always false for a score that has no
        baseline, or is only shown.
        """
        if self.baseline is None or not self.decides:
            return False
        if self.records is not None and self.records < MIN_RECORDS:
            return True
        return abs(self.regression - self.allowance(max_regression)) < (self.margin or 0.0)

    def describe_change(self) -> str:
        """Describes the release's score relative to the baseline's, such as "3.1% worse"."""
        if self.is_level:
            return "the same"
        word = "worse" if self.regression > 0 else "better"
        return (
            f"{format_percent(abs(self.regression / self.baseline))} {word}"
            if self.baseline
            else word
        )

    def describe_difference(self) -> str:
        """Formats the release's score minus the baseline's, with any margin: "+0.062 ± 0.011"."""
        text = f"{self.value - (self.baseline or 0.0):+.3g}"
        return text if self.margin is None else f"{text} ± {self.margin:.2g}"

    def __str__(self) -> str:
        if self.baseline is None:
            return f"{self.metric} {format_score(self.value)}"
        lost = f", and it cannot take {self.lost:,} of the records" if self.lost else ""
        return (
            f"{self.metric} {format_score(self.value)} against {format_score(self.baseline)}, "
            f"{self.describe_change()} ({self.describe_difference()}){lost}"
        )

    def describe_against_best(self) -> str:
        """Returns a sentence that compares this score with that of the best earlier release."""
        assert self.best is not None
        change = self.model_copy(update={"baseline": self.best.value}).describe_change()
        return (
            f"The allowance for {self.metric} is measured from {self.best}, the best that has been "
            f"live on this data: {format_score(self.value)} against "
            f"{format_score(self.best.value)}, {change}."
        )

    def _how_much_worse(self, one: float, other: float) -> float:
        """Returns by how much the score `one` is worse than `other`. Negative if it is better."""
        return one - other if self.better == "lower" else other - one


class StoppingComparison(ScoreComparison):
    """Compares the mean chance that `generate` stops where a held-out response ends.

    This score has a limit of its own: no gain in loss, and no `max_regression`, makes up for not
    stopping.

    Attributes:
        unstopped: How many records have a response that the baseline closes with a stop token and
            the release does not. Zero if the release is likely to stop there in another way.
        never_stops: The release has next to no chance of stopping, and no release in service has
            the same fault. This fails a release even if it has no baseline.
    """

    unstopped: int = 0
    never_stops: bool = False

    def allowance(self, max_regression: float) -> float:
        """Returns how far the chance of ending a response may fall below the baseline's and pass.

        `max_regression` is ignored. The release may lose a third of the best chance that the
        baseline or an earlier live release had, or more if that is within the noise, but not nearly
        all of it.
        """
        allowed = max(
            self.best_so_far * MAX_LOSS_OF_STOPPING, NEGLIGIBLE_CHANCE, self.margin or 0.0
        )
        if self.best_so_far >= _NO_CHANCE:
            allowed = min(allowed, self.best_so_far * _COLLAPSE)
        return allowed - (self.best_so_far - (self.baseline or 0.0))

    def fails(self, max_regression: float) -> bool:
        """Tells whether the gate holds the release back because it fails to end its responses.

        It does if the release never stops, if it closes with no stop token some responses that the
        baseline closes with one, or if its chance of stopping is too far below the best so far.
        """
        is_lower = self.regression > self.allowance(max_regression)
        return self.never_stops or self.unstopped > 0 or is_lower

    def explain_failure(self) -> str:
        """Returns advice for a release that fails to end its responses, with the usual cause."""
        if self.unstopped:
            return (
                f"In {self.unstopped:,} of the records, it closes a response with a token at which "
                "its generation config does not stop. Add that token to `eos_token_id`."
            )
        return (
            "Check that training did not mask the stop token, as it does if that is also the "
            "padding token, and that `eos_token_id` has it. The generation config must neither "
            "suppress it nor stop early."
        )


class Evaluation(Frozen):
    """The gate's result for one release. It holds figures and names, and no held-out data.

    Attributes:
        eval_set_digest: A digest of the data and of all else that decides the scores.
        dataset: The held-out dataset's location, as others may see it. None if only a command
            scored.
        max_regression: The share of the best score so far by which the release may be worse.
        against: The id of the release in service, if that was the baseline.
        baseline_name: The name of that release's checkpoint, or the base model's location. None if
            there was no baseline.
        base: A digest that changes with the base's files, if the base was to be the baseline.
        comparisons: The dataset's scores, and then the command's.
        stopping: The chance of stopping. None unless the model writes responses.
        notes: Sentences on records that were left out, and on why there is no baseline.
        method: The version of the gate's rules. See `METHOD`.
    """

    model_config = USES_STORED_KEYS

    eval_set_digest: Annotated[str, stored_as("exam")]
    dataset: str | None = None
    max_regression: float
    against: str | None = None
    baseline_name: Annotated[str | None, stored_as("rival")] = None
    base: str | None = None
    comparisons: tuple[ScoreComparison, ...]
    stopping: StoppingComparison | None = None
    notes: tuple[str, ...] = ()
    method: int = FIRST_RELEASED_METHOD

    @property
    def scores(self) -> tuple[ScoreComparison, ...]:
        """Each metric's comparison, then that of the chance of ending a response, if measured."""
        return (*self.comparisons, self.stopping) if self.stopping else self.comparisons

    @property
    def is_worse(self) -> bool:
        """Tells whether any score fails, so that the gate holds the release back."""
        return any(each.fails(self.max_regression) for each in self.scores)

    @property
    def fails_to_stop(self) -> bool:
        """Tells whether the gate holds the release back because it fails to end its responses."""
        return self.stopping is not None and self.stopping.fails(self.max_regression)

    @property
    def is_damaged(self) -> bool:
        """Tells whether this evaluation has values that the gate never produces, such as a NaN.

        Having no score that decides counts too. This is not a pydantic validator, so that a
        release.json with such an evaluation still opens.
        """
        figures = [
            number or 0.0
            for each in self.scores
            for number in (each.value, each.baseline, each.margin, each.best_so_far)
        ]
        return not (
            all(abs(number) < MAX_FIGURE for number in figures)  # False for NaN too.
            and 0 <= self.max_regression < math.inf
            and any(each.decides for each in self.comparisons)
            and (self.against is None or self.baseline_name is not None)
            and all((each.baseline is None) == (self.baseline_name is None) for each in self.scores)
            and all(each.lost >= 0 for each in self.scores)
            and all(each.records is None or each.records > 0 for each in self.scores)
        )

    @property
    def is_unclear(self) -> bool:
        """Tells whether the held-out set is too small for the verdict to be trusted.

        That is so if other records might well reverse every failing score or, if none fails, any
        score. A failure to end responses, or to process some records, is always trusted.
        """
        if self.fails_to_stop:
            return False
        failing = [each for each in self.comparisons if each.fails(self.max_regression)]
        if failing:  # One clear failure settles it.
            return all(each.is_unclear(self.max_regression) and not each.lost for each in failing)
        return any(each.is_unclear(self.max_regression) for each in self.comparisons)

    @property
    def blocking_best(self) -> BestRelease | None:
        """The best earlier release, if the new release fails the gate only by comparison with it.

        It is None if no metric fails, or if one would also fail against the baseline alone.
        """
        failing = [each for each in self.comparisons if each.fails(self.max_regression)]
        against_baseline = (each.model_copy(update={"best": None}) for each in failing)
        if any(each.fails(self.max_regression) for each in against_baseline):
            return None
        return failing[0].best if failing else None

    @property
    def baseline_in_words(self) -> str:
        """Names the baseline for a message: "the release `ID` of `NAME`" or "the base `NAME`"."""
        if self.against:
            return f"the release `{self.against}` of `{self.baseline_name}`"
        return f"the base `{self.baseline_name}`"

    def sentences(self) -> list[str]:
        """Returns the gate's verdict in sentences, with names in backticks.

        The first sentence has the outcome and the figures, and can stand alone. Any others add
        details, such as advice or a warning that the held-out set is too small.
        """
        deciding = [each for each in self.comparisons if each.decides]
        figures = "; ".join(map(str, deciding))
        bests = [each.describe_against_best() for each in deciding if each.best]
        if self.stopping and self.fails_to_stop:
            lead = "Never stops"
            if not self.stopping.never_stops:
                lead = f"Fails to stop where {self.baseline_in_words} does"
            bests += [self.stopping.describe_against_best()] if self.stopping.best else []
            why = [self.stopping.explain_failure(), f"Its other scores: {figures}."]
            return [f"{lead}: {self.stopping}.", *why, *bests, *self.notes]
        if self.baseline_name is None:
            return [f"Scored with nothing to compare with: {figures}.", *self.notes]
        limit = f"the {format_percent(self.max_regression)} that max_regression allows"
        if self.blocking_best:
            lead = f"Too far behind {self.blocking_best}, for {limit}. "
            lead += f"Beside {self.baseline_in_words}"
        elif self.is_worse:
            lead = f"Worse than {self.baseline_in_words}"
            lead += f", beyond {limit}" if self.max_regression else ""
        elif any(each.regression > 0 and not each.is_level for each in deciding):
            lead = f"Behind {self.baseline_in_words}, but within {limit}"
        elif not any(each.is_level for each in deciding):
            lead = f"Better than {self.baseline_in_words}"
        else:
            lead = f"No worse than {self.baseline_in_words}"
        doubt = "The held-out set is too small to tell: other records might reverse this verdict."
        return [f"{lead}: {figures}.", *bests, *([doubt] if self.is_unclear else []), *self.notes]


def format_score(value: float) -> str:
    """Formats a score with four significant digits, or as a whole number for 0 and from 1,000."""
    return f"{value:#.4g}" if 0 < abs(value) < 1000 else f"{value:,.0f}"


def format_percent(fraction: float) -> str:
    """Writes a fraction as a percentage, with two significant digits and no exponent.

    A percentage of 100 or more is written as a whole number.
    """
    decimals = max(1 - math.floor(math.log10(100 * fraction)), 0) if fraction else 0
    return f"{round(100 * fraction, decimals):f}".rstrip("0").rstrip(".") + "%"
