"""The one statistical rule by which a server is judged.

Each position of the probes gives one figure, such as how far the server is there from the release.
A verdict is given only if the whole confidence interval of their median lies on its side. The
interval comes from the sign test, so it assumes nothing about the size or the shape of the noise,
and a few wild positions, as when rounding picks another expert, do not move it.
"""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass

# The chance that the true median lies beyond one end of the interval, for independent positions.
ERROR_RATE = 1e-3


@dataclass(frozen=True)
class Estimate:
    """The median of one figure for each position, with its confidence interval.

    With fewer than 10 positions, the interval is infinite.
    """

    median: float
    low: float
    high: float
    positions: int

    def __str__(self) -> str:
        interval = f"{self.low:.2g} to {self.high:.2g}" if self.high < math.inf else "too few"
        return f"{self.median:.2g} ({interval}, from {self.positions} positions)"

    def lies_within(self, low: float, high: float) -> bool:
        """Tells whether the whole interval lies between `low` and `high`."""
        return low < self.low and self.high <= high


def estimate(figures: Iterable[float]) -> Estimate:
    """Returns the median of `figures`, with the narrowest interval that has the error rate."""
    rising = sorted(figures)
    count, beyond, ways = len(rising), 0, 1
    # The median lies below the k-th figure only if fewer than k of the figures fell below it.
    while ways <= ERROR_RATE * 2**count:
        beyond += 1
        ways += math.comb(count, beyond)
    median = statistics.median(rising) if rising else math.nan
    if not beyond:
        return Estimate(median, -math.inf, math.inf, count)
    return Estimate(median, rising[beyond - 1], rising[-beyond], count)
