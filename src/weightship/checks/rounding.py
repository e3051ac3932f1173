"""Works out how large a difference rounding to a float type can explain.

Unlike `measures`, this module needs torch.
"""

from collections.abc import Iterable, Mapping

import torch

from weightship.tensors.dtypes import PLAIN_FLOATS, torch_dtype
from weightship.tensors.lazy import Tensor

# What arithmetic in float32 may add to a difference, as a share of a tensor's largest value.
FLOAT32_SLACK = 2.0**-18
_FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def float_dtypes(*state_dicts: Mapping[str, Tensor]) -> set[str]:
    """Returns the names of the 16-, 32- and 64-bit float types that these tensors have."""
    return {tensor.dtype for each in state_dicts for tensor in each.values()} & {*PLAIN_FLOATS}


def coarsest(dtypes: Iterable[str]) -> torch.dtype:
    """Returns the least precise of the named float types, such as bfloat16 rather than float16."""
    return max(map(torch_dtype, dtypes), key=lambda dtype: torch.finfo(dtype).eps)


def precision_of(values: torch.Tensor) -> torch.dtype:
    """Returns the first of bfloat16, float16 and float32 that holds all finite `values` exactly.

    A float32 tensor often holds values that were rounded to 16 bits before.
    """
    finite = values[values.isfinite()]
    return next(dtype for dtype in _FLOATS if torch.equal(finite.to(dtype).float(), finite))


def spacing_at(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Returns the distance between neighbouring numbers of a float type, at each of the values."""
    limits = torch.finfo(dtype)
    # Nudged up, so that a power of two that float32 noise has lowered keeps its own exponent.
    size = values.abs().mul(1 + 2.0**-12).clamp(min=limits.smallest_normal)
    return size.log2().floor().exp2() * limits.eps


def max_rounding_error(values: torch.Tensor) -> torch.Tensor:
    """Returns how far each value may be from the number that it was rounded from.

    That is half the spacing of the coarsest type that holds all the values.
    """
    return spacing_at(values, precision_of(values)) / 2
