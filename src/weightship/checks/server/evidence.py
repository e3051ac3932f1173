"""Lines up what a server said with what releases recorded, and measures the distance."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from weightship.checks.server.client import Reply
from weightship.release.answers import BLANK, STOP, Answers

# The turns of a conversation, and the tokens of the reply so far.
Place = tuple[tuple[str, ...], tuple[str, ...]]
# One model's odds for the next token, wherever they are known.
Behaviour = Mapping[Place, Mapping[str, float]]

# A greedy server does not choose a token with less than this share of the best one's probability.
_RULED_OUT = 1 / 50
_LIKELY = 1 / 5


@dataclass(frozen=True)
class Observed:
    """What the server chose, and its odds if it gives them. `unspoken`: keys to leave out."""

    chosen: Mapping[Place, str]
    odds: Behaviour
    unspoken: Collection[str]

    def distance(self, one: Behaviour, other: Behaviour, places: Collection[Place]) -> float:
        distances = [_distance(one[place], other[place], self.unspoken) for place in places]
        return sum(distances) / len(distances)

    def nearest(
        self, models: Mapping[str, Behaviour], places: Collection[Place]
    ) -> tuple[float, str]:
        return min((self.distance(self.odds, m, places), label) for label, m in models.items())

    def rules_out(self, models: Mapping[str, Behaviour]) -> bool:
        """Whether the server chose a token that none of them would."""
        return any(
            all(place in m and _share(m[place], token) < _RULED_OUT for m in models.values())
            for place, token in self._spoken().items()
        )

    def is_likely_for(self, model: Behaviour) -> bool:
        known = {place: token for place, token in self._spoken().items() if place in model}
        return bool(known) and all(
            token in model[place] and _share(model[place], token) >= _LIKELY
            for place, token in known.items()
        )

    def _spoken(self) -> dict[Place, str]:
        return {p: t for p, t in self.chosen.items() if t == STOP or t not in self.unspoken}


def observed(answers: Answers, replies: Sequence[Reply]) -> Observed:
    chosen: dict[Place, str] = {}
    odds: dict[Place, Mapping[str, float]] = {}
    for question, reply in zip(answers.questions, replies, strict=True):
        turns = answers.conversation[: question.turns]
        places = [(turns, reply.tokens[:count]) for count in range(len(reply.tokens) + 1)]
        chosen |= dict(zip(places, (*reply.tokens, *[STOP] * reply.has_stopped), strict=False))
        odds |= dict(zip(places, reply.odds, strict=False))
    return Observed(chosen, odds, {STOP, BLANK, *answers.special})


def behaviours(answers: Answers) -> dict[str, Behaviour]:
    found: dict[str, dict[Place, Mapping[str, float]]] = {}
    for question in answers.questions:
        turns = answers.conversation[: question.turns]
        for label, odds in question.odds.items():
            for count, each in enumerate(odds):
                found.setdefault(label, {})[turns, question.reply[:count]] = each
    return dict(found)


def _distance(
    one: Mapping[str, float], other: Mapping[str, float], unspoken: Collection[str]
) -> float:
    """Twice the sum of squared differences of roots: the KL where that is small, and at most 4.

    A token that one side does not list is taken to be as near to the other's as it can be.
    """
    total = 0.0
    for token in (one.keys() | other.keys()).difference(unspoken):
        p = one.get(token, min(other.get(token, 1), *one.values()))
        q = other.get(token, min(p, *other.values()))
        total += (math.sqrt(p) - math.sqrt(q)) ** 2
    return 4 * total / max(sum(one.values()) + sum(other.values()), 1e-30)


def _share(odds: Mapping[str, float], token: str) -> float:
    """At most, for a token that is not listed."""
    return odds.get(token, min(odds.values())) / max(*odds.values(), 1e-30)
