"""The statistical rule keeps its error rate, and outputs are compared alike in any listing."""

import math
import random

import pytest

from weightship.checks.server import outputs
from weightship.checks.server.rule import ERROR_RATE, estimate

NOISES = {
    "normal": lambda chance: chance.gauss(0, 1),
    "wild": lambda chance: math.tan(math.pi * (chance.random() - 0.5)),
    "uneven": lambda chance: chance.gauss(0, 10 ** chance.uniform(-3, 3)),
}


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("count", [10, 33])
def test_the_median_lies_beyond_an_end_no_more_often_than_stated(noise, count):
    chance, trials = random.Random(0), 10_000
    found = [estimate(NOISES[noise](chance) for _ in range(count)) for _ in range(trials)]
    misses = sum(each.low > 0 for each in found) + sum(each.high < 0 for each in found)
    expected = 2 * ERROR_RATE * trials
    assert expected / 4 < misses < expected + 3 * math.sqrt(expected)


def test_nine_positions_decide_nothing():
    assert not estimate([0.0] * 9).lies_within(-1e9, 1e9)
    assert estimate([0.0] * 10).lies_within(-0.5, 0.5)


def likeliest(logprobs, count):
    return outputs.by_id(sorted(enumerate(logprobs), key=lambda token: -token[1])[:count])


@pytest.mark.parametrize("seed", range(20))
def test_a_model_is_at_its_own_end_of_the_way_however_few_tokens_are_listed(seed):
    chance = random.Random(seed)
    ours = [chance.gauss(-8, 2) for _ in range(100)]
    theirs = [each + chance.gauss(0, 10 ** chance.uniform(-3, 0.5)) for each in ours]
    own, rival, count = likeliest(ours, 10), likeliest(theirs, 10), chance.randint(3, 10)
    for logprobs, record, share in ((ours, own, 0), (theirs, rival, 1)):
        served = likeliest(logprobs, count)
        assert outputs.distance(served, record) == 0
        assert outputs.share_of_the_way(served, own, own, rival) == pytest.approx(share)


def test_two_models_that_are_sure_of_one_token_are_far_apart_all_the_same():
    one, other = (outputs.by_id([(0, -1e-5), (runner_up, -12), (3, -16)]) for runner_up in (1, 2))
    assert outputs.distance(one, other) > 3
