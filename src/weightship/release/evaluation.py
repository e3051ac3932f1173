"""How a release scored beside the one that it would replace, and the verdict in words."""

import math
from typing import Literal

from weightship.frozen import Frozen

# With fewer records, the spread itself is too uncertain to give an interval by.
MIN_RECORDS = 10
# Float32 sums differ by this much between machines, and between numbers of threads.
_ROUNDING = 1e-6
# Far above any score, and low enough that sums and squares of figures stay finite.
MAX_FIGURE = 1e100
# Raise it with any change that gives other scores or verdicts, so that no stored one is reused.
METHOD = 3
# What a record without a method was made by.
FIRST_RELEASED_METHOD = 2

# The share of its chance of stopping that a release may lose. docs/evaluation.md has the figures
# of honest fine-tunes, and of those whose stop token was masked.
MAX_LOSS_OF_STOPPING = 1 / 3
# A smaller difference between two chances of stopping is noise, unless one is next to nothing
# beside the other. A talkative model may well stop at only 0.03 of the held-out ends.
NEGLIGIBLE_CHANCE = 0.02
_COLLAPSE = 0.9
_NO_CHANCE = 0.001  # With a lower chance than this, a model has no stopping to lose.

Direction = Literal["higher", "lower"]


class Best(Frozen):
    """A release that was live before the rival, and scored better than it on the same data."""

    release: str
    checkpoint: str
    value: float

    def __str__(self) -> str:
        return f"the release `{self.release}` of `{self.checkpoint}`"


class Comparison(Frozen):
    """One score of the release, and of its rival where there is one.

    Attributes:
        margin: Half the width of the 95% interval of `value - rival`. None where it is unknown.
        records: How many both were scored on. None for a command's single figure.
        lost: The records that the rival can take and the release cannot.
        decides: False for a score that is only shown, such as loss per token of two vocabularies.
        data: A digest of what the score was taken on: the dataset, or the command and its files.
        best: What the allowance is measured from, if that is not the rival.
    """

    metric: str
    better: Direction
    value: float
    rival: float | None = None
    margin: float | None = None
    records: int | None = None
    lost: int = 0
    decides: bool = True
    data: str | None = None
    best: Best | None = None

    @property
    def worsening(self) -> float:
        """In the score's own unit. Below zero, the release is the better one."""
        return 0.0 if self.rival is None else self._behind(self.value, self.rival)

    @property
    def baseline(self) -> float:
        """The score that the allowance is measured from."""
        return self.best.value if self.best else self.rival or 0.0

    @property
    def is_level(self) -> bool:
        return abs(self.worsening) <= abs(self.rival or 0.0) * _ROUNDING

    def rival_is_behind(self, best: Best) -> bool:
        return self._behind(self.rival or 0.0, best.value) > abs(best.value) * _ROUNDING

    def allowance(self, max_regression: float) -> float:
        """The `worsening` that passes: what the rival has left of the allowance from the best."""
        used = self._behind(self.rival or 0.0, self.baseline)
        return abs(self.baseline) * (max_regression + _ROUNDING) - used

    def fails(self, max_regression: float) -> bool:
        return self.decides and (self.lost > 0 or self.worsening > self.allowance(max_regression))

    def is_unclear(self, max_regression: float) -> bool:
        """Whether other records of the same kind might well have given the other verdict."""
        if self.rival is None or not self.decides:
            return False
        if self.records is not None and self.records < MIN_RECORDS:
            return True
        return abs(self.worsening - self.allowance(max_regression)) < (self.margin or 0.0)

    def change(self) -> str:
        """Such as "3.1% worse"."""
        if self.is_level:
            return "the same"
        word = "worse" if self.worsening > 0 else "better"
        return f"{percent(abs(self.worsening / self.rival))} {word}" if self.rival else word

    def difference(self) -> str:
        """Such as "+0.062 ± 0.011"."""
        difference = f"{self.value - (self.rival or 0.0):+.3g}"
        return difference if self.margin is None else f"{difference} ± {self.margin:.2g}"

    def __str__(self) -> str:
        if self.rival is None:
            return f"{self.metric} {figure(self.value)}"
        lost = f", and it cannot take {self.lost:,} of the records" if self.lost else ""
        return (
            f"{self.metric} {figure(self.value)} against {figure(self.rival)}, "
            f"{self.change()} ({self.difference()}){lost}"
        )

    def beside_the_best(self) -> str:
        """Says what the allowance was measured from, and how the release stands to that."""
        assert self.best is not None
        change = self.model_copy(update={"rival": self.best.value}).change()
        return (
            f"The allowance for {self.metric} is measured from {self.best}, the best that has been "
            f"live on this data: {figure(self.value)} against {figure(self.best.value)}, {change}."
        )

    def _behind(self, one: float, other: float) -> float:
        return one - other if self.better == "lower" else other - one


class Stopping(Comparison):
    """The mean chance that `generate` stops where a held-out response ends.

    It has a limit of its own: no gain in loss, and no `max_regression`, makes up for not stopping.

    Attributes:
        unstopped: The records with a response that the rival closes with a stop token and the
            release does not, if the release is also unlikely to stop there in another way.
        never_stops: It has next to no chance, unlike any release in service. That needs no rival.
    """

    unstopped: int = 0
    never_stops: bool = False

    def allowance(self, max_regression: float) -> float:
        allowed = max(self.baseline * MAX_LOSS_OF_STOPPING, NEGLIGIBLE_CHANCE, self.margin or 0.0)
        if self.baseline >= _NO_CHANCE:
            allowed = min(allowed, self.baseline * _COLLAPSE)
        return allowed - (self.baseline - (self.rival or 0.0))

    def fails(self, max_regression: float) -> bool:
        is_lower = self.worsening > self.allowance(max_regression)
        return self.never_stops or self.unstopped > 0 or is_lower

    def complaint(self) -> str:
        """Says why the release is held, and what usually causes that."""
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
    """The gate's finding. It holds figures and names, and none of the data.

    Attributes:
        exam: A digest of the data and of all else that decides the scores.
        against: The id of the release that was in service. None where none was.
        rival: What it was compared with: that release's checkpoint, or the base. None for neither.
        base: A digest that changes with the base's files, where the base was the rival.
        stopping: None unless the model writes responses.
        notes: Records that were left out, and why there is no rival.
        method: The version of the gate's rules.
    """

    exam: str
    dataset: str | None = None
    max_regression: float
    against: str | None = None
    rival: str | None = None
    base: str | None = None
    comparisons: tuple[Comparison, ...]
    stopping: Stopping | None = None
    notes: tuple[str, ...] = ()
    method: int = FIRST_RELEASED_METHOD

    @property
    def scores(self) -> tuple[Comparison, ...]:
        return (*self.comparisons, self.stopping) if self.stopping else self.comparisons

    @property
    def is_worse(self) -> bool:
        return any(each.fails(self.max_regression) for each in self.scores)

    @property
    def fails_to_stop(self) -> bool:
        return self.stopping is not None and self.stopping.fails(self.max_regression)

    @property
    def is_damaged(self) -> bool:
        """Whether it holds what no scoring gives. A release.json with such a record still opens."""
        figures = [
            number or 0.0
            for each in self.scores
            for number in (each.value, each.rival, each.margin, each.baseline)
        ]
        return not (
            all(abs(number) < MAX_FIGURE for number in figures)  # False for NaN too.
            and 0 <= self.max_regression < math.inf
            and any(each.decides for each in self.comparisons)
            and (self.against is None or self.rival is not None)
            and all((each.rival is None) == (self.rival is None) for each in self.scores)
            and all(each.lost >= 0 for each in self.scores)
            and all(each.records is None or each.records > 0 for each in self.scores)
        )

    @property
    def is_unclear(self) -> bool:
        if self.fails_to_stop:
            return False
        failing = [each for each in self.comparisons if each.fails(self.max_regression)]
        if failing:  # One clear failure settles it.
            return all(each.is_unclear(self.max_regression) and not each.lost for each in failing)
        return any(each.is_unclear(self.max_regression) for each in self.comparisons)

    @property
    def only_behind_the_best(self) -> Best | None:
        """The earlier release that holds this one back, if the rival alone would not."""
        failing = [each for each in self.comparisons if each.fails(self.max_regression)]
        beside_the_rival = (each.model_copy(update={"best": None}) for each in failing)
        if any(each.fails(self.max_regression) for each in beside_the_rival):
            return None
        return failing[0].best if failing else None

    @property
    def rival_in_words(self) -> str:
        if self.against:
            return f"the release `{self.against}` of `{self.rival}`"
        return f"the base `{self.rival}`"

    def sentences(self) -> list[str]:
        """The verdict with its figures, and what limits it. Names stand in backticks."""
        deciding = [each for each in self.comparisons if each.decides]
        figures = "; ".join(map(str, deciding))
        bests = [each.beside_the_best() for each in deciding if each.best]
        if self.stopping and self.fails_to_stop:
            lead = "Never stops"
            if not self.stopping.never_stops:
                lead = f"Fails to stop where {self.rival_in_words} does"
            bests += [self.stopping.beside_the_best()] if self.stopping.best else []
            why = [self.stopping.complaint(), f"Its other scores: {figures}."]
            return [f"{lead}: {self.stopping}.", *why, *bests, *self.notes]
        if self.rival is None:
            return [f"Scored with nothing to compare with: {figures}.", *self.notes]
        limit = f"the {percent(self.max_regression)} that max_regression allows"
        if self.only_behind_the_best:
            lead = f"Too far behind {self.only_behind_the_best}, for {limit}. "
            lead += f"Beside {self.rival_in_words}"
        elif self.is_worse:
            lead = f"Worse than {self.rival_in_words}"
            lead += f", beyond {limit}" if self.max_regression else ""
        elif any(each.worsening > 0 and not each.is_level for each in deciding):
            lead = f"Behind {self.rival_in_words}, but within {limit}"
        elif not any(each.is_level for each in deciding):
            lead = f"Better than {self.rival_in_words}"
        else:
            lead = f"No worse than {self.rival_in_words}"
        doubt = "The held-out set is too small to tell: other records might reverse this verdict."
        return [f"{lead}: {figures}.", *bests, *([doubt] if self.is_unclear else []), *self.notes]


def figure(value: float) -> str:
    return f"{value:#.4g}" if 0 < abs(value) < 1000 else f"{value:,.0f}"


def percent(fraction: float) -> str:
    """To two digits that count, and with no exponent."""
    places = max(1 - math.floor(math.log10(100 * fraction)), 0) if fraction else 0
    return f"{round(100 * fraction, places):f}".rstrip("0").rstrip(".") + "%"
