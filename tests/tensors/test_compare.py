"""The comparisons of lazy tensors, against NumPy and torch on whole tensors."""

import math
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.checkpoints.formats.checkpoint_samples import stored
from weightship.storage.files import MemoryFile
from weightship.tensors.compare import same_bytes, same_samples, same_values, sample, slice_bounds
from weightship.tensors.dtypes import DTYPES, PLAIN_FLOATS, torch_dtype
from weightship.tensors.lazy import TILE_ELEMENTS, Stored

quick = settings(derandomize=True, deadline=None, max_examples=200)
floats = st.sampled_from(PLAIN_FLOATS).map(torch_dtype)
# 1/3 rounds differently in each dtype, and the others are exact in all.
numbers = st.sampled_from([0.0, -0.0, 1.0, -2.5, 1 / 3, math.inf, -math.inf, math.nan])


@st.composite
def near_twins(draw):
    """Two tensors of one shape, of up to two tiles, that differ in one element at most."""
    shape = draw(st.sampled_from([(), (0, 3), (5,), (2, 3), (TILE_ELEMENTS // 64 + 1, 64)]))
    one = torch.ones(shape, dtype=torch.float64)
    other = one.clone()
    if one.numel():
        index = draw(st.sampled_from([0, one.numel() // 2, -1]))
        number = draw(numbers)
        one.view(-1)[index], other.view(-1)[index] = number, draw(st.just(number) | numbers)
    dtype = draw(floats)
    return one.to(dtype), other.to(draw(st.just(dtype) | floats))


@quick
@given(near_twins(), st.booleans())
def test_same_values_is_numpys_array_equal(twins, equal_nan):
    expected = np.array_equal(*(each.double().numpy() for each in twins), equal_nan=equal_nan)
    assert same_values(*map(stored, twins), equal_nan=equal_nan) == expected


@quick
@given(near_twins())
def test_same_bytes_is_equality_of_dtype_and_content(twins):
    one, other = map(stored, twins)
    expected = (one.dtype, one.file.read()) == (other.dtype, other.file.read())
    assert same_bytes(one, other) == expected


@pytest.mark.parametrize("same", [same_bytes, same_values])
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_lowest_bit_of_any_part_of_an_element_counts(dtype, same):
    """Also that of a large int64 or of an imaginary part, which a float64 would lose."""
    size = DTYPES[dtype].size
    content = bytes([0 if dtype == "bool" else 0x40]) * size

    def tensor(flipped=None):
        changed = bytes(byte ^ (index == flipped) for index, byte in enumerate(content))
        return Stored((1,), dtype, MemoryFile("test", changed), 0)

    assert same(tensor(), tensor())
    assert not any(same(tensor(), tensor(flipped)) for flipped in range(size))


@pytest.mark.parametrize("same", [same_bytes, same_values, same_samples])
def test_the_same_elements_in_another_shape_differ(same):
    assert not same(stored(torch.ones(2, 3)), stored(torch.ones(3, 2)))


@pytest.mark.parametrize("same", [same_bytes, same_values])
def test_nothing_is_read_past_the_first_tile_that_differs(same):
    # Reading a second tile would fail, as the files end with the first.
    first_tiles = (stored(torch.full((TILE_ELEMENTS,), number)) for number in (1.0, 2.0))
    assert not same(*(replace(each, shape=(3 * TILE_ELEMENTS,)) for each in first_tiles))


@quick
@given(st.integers(0, 1 << 40) | st.integers(0, 200), st.integers(1, 40))
def test_slices_are_spaced_as_by_linspace(count, size):
    starts = np.linspace(0, count - size, 4, dtype=np.int64).tolist()
    expected = [(start, start + size) for start in starts] if count > 4 * size else [(0, count)]
    assert slice_bounds(count, size) == expected


def test_a_sample_holds_the_slices_or_all_of_a_small_tensor():
    counting = stored(torch.arange(20.0).reshape(4, 5))
    assert sample(counting, 2).tolist() == [0, 1, 6, 7, 12, 13, 18, 19]
    assert sample(counting, 5).tolist() == list(range(20))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_samples_of_a_rounded_copy_are_the_same_but_not_those_of_a_trained_one(dtype):
    weights = torch.randn(300, 100, generator=torch.Generator().manual_seed(0))
    exact, rounded = stored(weights), stored(weights.to(dtype))
    assert same_samples(exact, rounded)
    assert same_samples(rounded, exact)
    assert not same_samples(exact, stored(weights + 1e-5))


def test_bytes_are_compared_without_torch():
    program = """
import sys
from weightship.storage.files import MemoryFile
from weightship.tensors.compare import same_bytes
from weightship.tensors.lazy import Stored
assert same_bytes(*(Stored((2,), "bfloat16", MemoryFile("", bytes(4)), 0) for _ in range(2)))
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
