import numpy as np
import pytest

from weightship.targets.coreml.evaluator import round_to_float16, widen_float16

EVERY_FLOAT16 = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
FINITE = EVERY_FLOAT16[np.isfinite(EVERY_FLOAT16)]


@pytest.mark.parametrize("values", [FINITE, EVERY_FLOAT16, FINITE.reshape(2, -1).T, FINITE[:0]])
def test_widening_equals_numpys(values):
    np.testing.assert_array_equal(widen_float16(values), values.astype(np.float32), strict=True)


def test_rounding_equals_numpys_at_and_beside_every_tie():
    ordered = np.sort(FINITE.astype(np.float32))
    ties = (ordered[1:] + ordered[:-1]) / 2
    values = np.stack([ordered[1:], ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    expected = values.astype(np.float16).astype(np.float32)
    np.testing.assert_array_equal(round_to_float16(values.T), expected.T, strict=True)


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
@pytest.mark.parametrize(
    ("value", "expected"),
    [(65519.99, 65504), (65520, np.inf), (-3e38, -np.inf), (np.nan, np.nan), (1e-45, 0)],
)
def test_rounding_at_the_ends_of_the_range(value, expected):
    np.testing.assert_array_equal(round_to_float16(np.array(value, np.float32)), expected)
