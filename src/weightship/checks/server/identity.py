"""Decides from a server's outputs whether it runs one of a release's models, and no rival.

Both questions are answered by `rule`. For the first, a position's figure is the server's distance
from the release, in units of the noise that was measured when the release was made. For the second,
it is the share of the way from the release to the rival that the server has gone.
"""

import math
import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from weightship.checks.server.findings import ServerFinding, Status
from weightship.checks.server.outputs import (
    Outputs,
    Position,
    distance,
    recorded_outputs,
    share_of_the_way,
)
from weightship.checks.server.rivals import Rival
from weightship.checks.server.rule import Estimate, estimate
from weightship.release.evidence import SAVED, Evidence, Recorded

# In units of a model's own noise. Runtimes round in more or fewer places, which stays within the
# first. Quantising to 8 bits on loading stays within the second.
SAME_MODEL, OTHER_MODEL = 3, 8
# In place of the second, for a format whose own noise already includes rounding to 8 bits.
_OTHER_THAN_QUANTISED = 5
# A server also resizes a picture in its own way, and runs the tower in its own arithmetic.
_PICTURE_NOISE = 4
# Below this, even float32 differs from itself.
_LEAST_NOISE = 1e-6
# Fewer positions would widen the interval by more than choosing them gains.
_LEAST_CHOSEN = 48


@dataclass(frozen=True)
class Comparison:
    """A server's outputs beside those that a release records.

    Attributes:
        own: The outputs of each of the release's models, by label.
    """

    evidence: Evidence
    served: Outputs
    own: Mapping[str, Outputs]

    @classmethod
    def of(cls, evidence: Evidence, served: Outputs) -> "Comparison":
        """Lines up the server's outputs with those in `evidence`."""
        return cls(evidence, served, _outputs(evidence, evidence.models, served))

    def positions(self, *, of_pictures: bool) -> list[Position]:
        """Returns the positions that the server has answered: after a picture, or all others."""
        pictures = {each.key for each in self.evidence.probes.passages if each.has_picture}
        return [each for each in self.served if (each[0] in pictures) == of_pictures]

    def distances(self, label: str, *, of_pictures: bool = False) -> list[float]:
        """Returns the server's distance from one of the release's models, at each position."""
        return _distances(self.served, self.own[label], self.positions(of_pictures=of_pictures))

    def nearest(self) -> str:
        """Returns the label of the release's model that the server answers most like."""
        return min(self.own, key=lambda label: _median(self.distances(label), math.inf))

    def noise(self, label: str) -> float:
        """Returns how far other arithmetic may move the outputs of one of the release's models.

        For a quantised one that was run only once, that is half of what quantising has moved them.
        """
        models = self.evidence.models
        own = models[label].noise
        own = self.apart_from_saved(label) / 2 if own is None else own
        return max(own, (SAVED in models and models[SAVED].noise) or 0, _LEAST_NOISE)

    def apart_from_saved(self, label: str) -> float:
        """Returns the median distance between one of the release's models and the saved one."""
        return _median(_distances(self.own[label], self.own.get(SAVED, {}), self.own[label]), 0)


def check_answers(comparison: Comparison) -> ServerFinding:
    """Checks that the server is as near to one of the release's models as noise would leave it."""
    found = {
        label: estimate(each / comparison.noise(label) for each in distances)
        for label in comparison.own
        if (distances := comparison.distances(label))
    }
    if not found:
        return ServerFinding("server answers", "cannot tell", "it could not be asked the probes")
    nearest = comparison.nearest()
    is_near = found[nearest].high <= SAME_MODEL
    label = nearest if is_near else min(found, key=lambda each: found[each].median)
    in_16_bits = comparison.noise(SAVED if SAVED in found else label) / comparison.noise(label)
    limit = max(OTHER_MODEL * in_16_bits, _OTHER_THAN_QUANTISED)
    return _by_noise("server answers", label, found[label], limit)


def check_pictures(comparison: Comparison) -> Iterator[ServerFinding]:
    """Checks the server's outputs after a picture, if it could be made to read that passage."""
    distances = comparison.distances(SAVED, of_pictures=True) if SAVED in comparison.own else []
    label = comparison.nearest()
    noise = _PICTURE_NOISE * comparison.noise(label) + comparison.apart_from_saved(label)
    if (found := estimate(each / noise for each in distances)).high < math.inf:
        yield _by_noise("server answers about a picture", SAVED, found, OTHER_MODEL)


def check_rival(comparison: Comparison, rival: Rival) -> ServerFinding:
    """Checks that the server has gone less than half of the way from the release to a rival.

    Text and pictures are judged apart, since a fine-tune may have changed only one of them.
    """
    name, theirs = f"server is not {rival.label}", rival.models
    others = _outputs(comparison.evidence, theirs, comparison.served)
    groups = (comparison.positions(of_pictures=each) for each in (False, True))
    found = [each for group in groups if (each := _share(comparison, others, group)).positions]
    if not found:
        why = "it answers these probes as the release does" if theirs else "it is not on record"
        return ServerFinding(name, "cannot tell", why)
    verdicts: tuple[tuple[Status, float], ...] = (("failed", 1), ("passed", 0))
    for status, share in verdicts:
        for each in found:
            if each.lies_within(share - 0.5, share + 0.5):
                return ServerFinding(name, status, _describe_share(each))
    return ServerFinding(name, "cannot tell", _describe_share(found[0]))


def _by_noise(name: str, label: str, found: Estimate, limit: float) -> ServerFinding:
    """Returns the finding for a server's distance from one model, which fails beyond `limit`."""
    detail = f"its distance from {label} is {found} times the noise of arithmetic"
    if found.high <= SAME_MODEL:
        return ServerFinding(name, "passed", detail)
    if found.low > limit:
        why = "it runs another model, or a coarse quantisation that the release does not have"
        return ServerFinding(name, "failed", f"{detail}: {why}")
    why = "it may run another model, or a quantisation that the release does not have"
    return ServerFinding(name, "cannot tell", detail + f": {why}" * (found.high < math.inf))


def _share(
    comparison: Comparison, theirs: Mapping[str, Outputs], positions: Collection[Position]
) -> Estimate:
    """Estimates the share of the way to a rival, at the positions where the two differ most.

    The way starts at the release's model that the server is nearest to. It is as long as from that
    to the rival's in the same format or, if the rival has none, between the two saved models.
    """
    own, served, nearest = comparison.own, comparison.served, comparison.nearest()
    for start, way in ((nearest, nearest), (nearest, SAVED), (SAVED, SAVED)):
        old, new = own.get(way, {}), theirs.get(way, {})
        if shared := [p for p in positions if p in old and p in new and p in own.get(start, {})]:
            # The choice rests on the records alone, so it does not bend the estimate.
            shared.sort(key=lambda each: -distance(old[each], new[each]))
            chosen = shared[: max(len(shared) // 2, _LEAST_CHOSEN)]
            shares = (share_of_the_way(served[p], own[start][p], old[p], new[p]) for p in chosen)
            return estimate(share for share in shares if share is not None)
    return estimate(())


def _describe_share(found: Estimate) -> str:
    """Returns the detail of a finding about a rival."""
    return f"on a scale from the release (0) to that model (1), the server is at {found}"


def _outputs(
    evidence: Evidence, models: Mapping[str, Recorded], served: Outputs
) -> dict[str, Outputs]:
    """Returns each model's recorded outputs at the positions of the release's probes."""
    probes = evidence.probes
    return {k: recorded_outputs(each, probes, served) for k, each in models.items()}


def _distances(one: Outputs, other: Outputs, positions: Collection[Position]) -> list[float]:
    """Returns the distance between two models at each of the positions that `other` has."""
    return [distance(one[each], other[each]) for each in positions if each in other]


def _median(figures: Sequence[float], default: float) -> float:
    """Returns the median of the figures, or `default` if there are none."""
    return statistics.median(figures) if figures else default
