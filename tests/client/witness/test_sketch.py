"""Properties of the sketch of a matrix, on seeded matrices of many kinds."""

import random

import pytest
import torch

from weightship.checkpoints.witness import WeightSample, WeightSketch
from weightship.checks.witness.sketches import worst_mismatch
from weightship.client.witness.sketch import row_sums, sketch_of

KINDS = {
    "normal": lambda *shape: 0.02 * torch.randn(shape),
    "with outliers": lambda *shape: 0.02 * torch.randn(shape) ** 5,
    "near one, where rounding is coarsest": lambda *shape: 1 + 0.05 * torch.rand(shape),
    "equal rows": lambda height, width: torch.randn(width).repeat(height, 1),
}


def sketched(matrix, group):
    return sketch_of(row_sums(matrix), group)


def share(trained, released, group):
    sketch = sketched(trained, group)
    recorded = WeightSketch.model_construct(
        sums=sketch.sums.flatten(), squares=sketch.squares, precision="float32", group=group
    )
    sample = WeightSample.model_construct(shape=tuple(trained.shape), sketch=recorded)
    found, width = sketched(released, group), trained.shape[1]
    return worst_mismatch(sample, found, width, rounding=0.0, is_quantised=False).share


def shapes(count):
    rng = random.Random(0)
    torch.manual_seed(0)
    for _ in range(count):
        yield rng.randint(1, 600), rng.choice([1, 2, 7, 64, 300]), rng.choice([1, 2, 32, 256])


@pytest.mark.parametrize("kind", KINDS)
def test_rounding_to_bfloat16_stays_within_the_bound(kind):
    for height, width, group in shapes(150):
        matrix = KINDS[kind](height, width)
        assert share(matrix, matrix.bfloat16(), group) < 1


def test_a_row_of_noise_is_beyond_the_bound_in_spite_of_rounding():
    for height, _, group in shapes(150):
        matrix = KINDS["normal"](height, 64)
        released = matrix.bfloat16()
        released[height // 2] = KINDS["normal"](64)
        assert share(matrix, released, min(group, 32)) > 1


def test_groups_can_be_joined_later():
    for height, width, group in shapes(50):
        matrix = KINDS["normal"](height, width)
        joined = sketched(matrix, group).in_groups_of(4 * group)
        torch.testing.assert_close(joined.sums, sketched(matrix, 4 * group).sums)


def test_the_infinities_of_a_mask_must_stay_where_they_were():
    mask = torch.full((8, 8), -torch.inf).triu(1)
    assert share(mask, mask.bfloat16(), 1) < 1
    assert share(mask, mask.T.contiguous(), 1) > 1
