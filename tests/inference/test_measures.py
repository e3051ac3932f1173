"""Each measure agrees with SciPy's or torch's on seeded random logits, and lets no NaN pass."""

import numpy as np
import pytest
import scipy.special
import scipy.stats
import torch

from weightship.checks.logits import Match, Quality, check_logits
from weightship.errors import CheckFailed
from weightship.inference import measures

CRITERIA = [Match("match", "It differs"), Quality("quality", "It", "Try more bits.", 0.1)]


@pytest.fixture(params=range(25))
def pair(request):
    """Logits from near-uniform to peaked, and a copy with anything from rounding to ruin added."""
    draw = np.random.default_rng(request.param)
    shape = (draw.integers(1, 9), draw.integers(2, 300))
    expected = draw.normal(draw.normal(0, 50), 10 ** draw.uniform(-2, 1), shape)
    found = expected + draw.normal(0, 10 ** draw.uniform(-4, 1), shape)
    return expected.astype(np.float32), found.astype(np.float32)


def scipy_kl(expected, found):
    p, q = (scipy.special.softmax(each.astype(np.float64), axis=-1) for each in (expected, found))
    return scipy.stats.entropy(p, q, axis=-1)


def test_the_kl_divergence_is_scipys(pair):
    expected, found = pair
    assert measures.kl_divergence(*pair) == pytest.approx(scipy_kl(*pair), rel=1e-6, abs=1e-14)
    expected[:, 0] = found[:, 0] = -np.inf
    assert measures.kl_divergence(*pair) == pytest.approx(scipy_kl(*pair), rel=1e-6, abs=1e-14)
    expected[:, 0] = expected.max()
    assert np.isposinf(measures.kl_divergence(*pair)).all()


@pytest.mark.parametrize(("axis", "order"), [(None, 2), (1, 2), (None, np.inf)])
def test_the_relative_error_is_a_ratio_of_torchs_norms(pair, axis, order):
    expected, found = (torch.tensor(each).double() for each in pair)
    error, size = (torch.linalg.vector_norm(x, order, axis) for x in (found - expected, expected))
    ours = measures.relative_error(*pair, axis=axis, order=order)
    assert ours == pytest.approx((error / size).numpy())
    halved = measures.relative_error(*pair, axis=axis, order=order, scale=2 * pair[0])
    assert halved == pytest.approx(ours / 2)
    floored = measures.relative_error(*pair, axis=axis, order=order, floor=1e9)
    assert floored == pytest.approx(error.numpy() / 1e9)


def test_a_distance_sums_up_the_rows_whatever_constant_each_was_shifted_by(pair):
    expected, found = (each.astype(np.float64) for each in pair)
    shifts = np.arange(len(found))[:, None] * 7.0
    distance = measures.logit_distance(expected, found + shifts)
    assert distance.positions == len(expected)
    assert distance.kl == pytest.approx(scipy_kl(*pair).mean(), rel=1e-6, abs=1e-14)
    assert distance.error == pytest.approx(np.median((found - expected).std(1) / expected.std(1)))
    assert distance.agreement == np.mean(expected.argmax(1) == found.argmax(1))


@pytest.mark.parametrize("criterion", CRITERIA, ids=lambda each: each.name)
@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_one_logit_that_is_not_finite_fails_any_check(criterion, side, fault):
    sides = np.random.default_rng(0).normal(size=(9, 50))[None].repeat(2, axis=0)
    assert check_logits(criterion, *sides).status == "passed"
    sides[side, 4, 7] = fault
    with pytest.raises(CheckFailed, match="KL nan"):
        check_logits(criterion, *sides)


def test_two_masks_of_a_token_are_equal():
    expected = np.random.default_rng(0).normal(size=(3, 50)).astype(np.float32)
    found = expected.copy()
    expected[:, 7], found[:, 7] = -np.inf, np.finfo(np.float32).min
    assert measures.logit_distance(expected, found) == measures.Distance(0, 3, 0, 1)


def test_a_match_sees_a_fault_that_near_uniform_logits_hide_from_the_kl():
    expected, found = np.random.default_rng(0).normal(0, 1e-3, (2, 9, 50))
    assert check_logits(CRITERIA[1], expected, found).status == "passed"
    with pytest.raises(CheckFailed, match=r"It differs: KL \S+e-0[67] .* relative error 1.\de\+00"):
        check_logits(CRITERIA[0], expected, found)
