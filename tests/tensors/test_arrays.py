"""NumPy's stand-in for bfloat16, judged by torch."""

import numpy as np
import pytest
import torch

from tests.checkpoints.formats.checkpoint_samples import stored
from weightship.tensors.arithmetic import column_sums
from weightship.tensors.arrays import as_array, as_torch, convert_dtype
from weightship.tensors.byte_scans import INFINITY, NAN, find_non_finite
from weightship.tensors.lazy import bytes_of

EVERY_BFLOAT16 = np.arange(1 << 16, dtype=np.uint16)


def assert_same_floats(found, expected):
    assert torch.equal(found.isnan(), expected.isnan())
    found, expected = (x[~x.isnan()].view(torch.uint8) for x in (found, expected))
    assert torch.equal(found, expected)


def test_every_bfloat16_widens_as_in_torch():
    found = torch.from_numpy(convert_dtype(EVERY_BFLOAT16, "bfloat16", "float32"))
    assert_same_floats(found, as_torch(EVERY_BFLOAT16, "bfloat16").float())


@pytest.mark.parametrize("source", ["bfloat16", "float16", "float32", "float64"])
@pytest.mark.parametrize("target", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("size", [0, 1000])
def test_each_pair_of_dtypes(source, target, size):
    values = torch.randn(size, generator=torch.Generator().manual_seed(0))
    values = values.to(getattr(torch, source))
    found = as_torch(convert_dtype(as_array(values, source), source, target), target)
    assert torch.equal(found, values.to(getattr(torch, target)))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
@pytest.mark.parametrize(
    ("value", "fault"), [("max", None), ("inf", INFINITY), ("nan", NAN)], ids=str
)
@pytest.mark.parametrize("sign", [1, -1])
def test_a_fault_is_found_in_every_place(dtype, value, fault, sign):
    kind = getattr(torch, dtype)
    planted = torch.tensor(torch.finfo(kind).max if value == "max" else float(value), dtype=kind)
    for place in range(101):
        values = torch.linspace(-2, 2, 101, dtype=kind)
        values[place] = planted.copysign(sign)
        assert find_non_finite(bytes_of(values), dtype) == fault


@pytest.mark.parametrize("shape", [(1, 5), (3000, 1), (3000, 2), (700, 333), (3, 140_000)], ids=str)
def test_column_sums_are_torchs(shape):
    seeded = torch.Generator().manual_seed(0)
    scales = 2.0 ** torch.randint(-40, 40, shape, generator=seeded)
    values = (torch.randn(shape, generator=seeded) * scales).bfloat16()
    found = column_sums(stored(values))
    np.testing.assert_allclose(found, values.double().sum(0), rtol=1e-9)
