"""NumPy's stand-in for bfloat16, judged by torch."""

import numpy as np
import pytest
import torch

from weightship.tensors.arrays import as_array, as_torch, converted

EVERY_BFLOAT16 = np.arange(1 << 16, dtype=np.uint16)


def assert_same_floats(found, expected):
    assert torch.equal(found.isnan(), expected.isnan())
    found, expected = (x[~x.isnan()].view(torch.uint8) for x in (found, expected))
    assert torch.equal(found, expected)


def test_every_bfloat16_widens_as_in_torch():
    found = torch.from_numpy(converted(EVERY_BFLOAT16, "bfloat16", "float32"))
    assert_same_floats(found, as_torch(EVERY_BFLOAT16, "bfloat16").float())


@pytest.mark.parametrize("lower_half", [0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF, "random"], ids=str)
def test_rounding_is_torchs_for_every_upper_half(lower_half):
    """That takes in ties, subnormals, overflow to infinity, and NaN with any payload."""
    if lower_half == "random":
        lower_half = np.random.default_rng(0).integers(1 << 16, size=1 << 16, dtype=np.uint32)
    values = (EVERY_BFLOAT16.astype(np.uint32) << 16 | lower_half).view(np.float32)
    before = values.tobytes()
    found = as_torch(converted(values, "float32", "bfloat16"), "bfloat16")
    assert_same_floats(found, torch.from_numpy(values).bfloat16())
    assert values.tobytes() == before


@pytest.mark.parametrize("source", ["bfloat16", "float16", "float32", "float64"])
@pytest.mark.parametrize("target", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("size", [0, 1000])
def test_each_pair_of_dtypes(source, target, size):
    values = torch.randn(size, generator=torch.Generator().manual_seed(0))
    values = values.to(getattr(torch, source))
    found = as_torch(converted(as_array(values, source), source, target), target)
    assert torch.equal(found, values.to(getattr(torch, target)))
