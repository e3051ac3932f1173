"""What rounding to a float type explains, and how far two tensors are apart."""

from collections.abc import Iterable, Mapping

import torch

from weightship.tensors.dtypes import PLAIN_FLOATS, torch_dtype
from weightship.tensors.lazy import Tensor

# What arithmetic in float32 may add to a difference, as a share of a tensor's largest value.
FLOAT32_SLACK = 2.0**-18
_FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def float_dtypes(*state_dicts: Mapping[str, Tensor]) -> set[str]:
    """Names the unquantised float types that these tensors have."""
    return {tensor.dtype for each in state_dicts for tensor in each.values()} & {*PLAIN_FLOATS}


def coarsest(dtypes: Iterable[str]) -> torch.dtype:
    """Returns the float type that rounds the most, of those named."""
    return max(map(torch_dtype, dtypes), key=lambda dtype: torch.finfo(dtype).eps)


def precision_of(values: torch.Tensor) -> torch.dtype:
    """The coarsest type that holds them all: float32 often holds what was rounded before."""
    finite = values[values.isfinite()]
    return next(dtype for dtype in _FLOATS if torch.equal(finite.to(dtype).float(), finite))


def step_at(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The distance between neighbouring numbers of that type, at each value."""
    limits = torch.finfo(dtype)
    # The nudge keeps a power of two, blurred by float32, in its own binade.
    size = values.abs().mul(1 + 2.0**-12).clamp(min=limits.smallest_normal)
    return size.log2().floor().exp2() * limits.eps


def rounding(values: torch.Tensor) -> torch.Tensor:
    """How far these may be from what they were rounded from."""
    return step_at(values, precision_of(values)) / 2


def relative_error(expected: torch.Tensor, found: torch.Tensor, floor: float = 1e-30) -> float:
    return float((found - expected).norm() / expected.norm().clamp(min=floor))
