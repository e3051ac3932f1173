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


@dataclass(frozen=True)
class Observed:
    """The token that the server chose at each place, and its odds. `unspoken` keys are ignored."""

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


def observed(answers: Answers, replies: Sequence[Reply]) -> Observed:
    chosen: dict[Place, str] = {}
    odds: dict[Place, Mapping[str, float]] = {}
    for question, reply in zip(answers.questions, replies, strict=True):
        turns = answers.conversation[: question.turns]
        places = [(turns, reply.tokens[:count]) for count in range(len(reply.tokens))]
        chosen |= dict(zip(places, reply.tokens, strict=True))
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
