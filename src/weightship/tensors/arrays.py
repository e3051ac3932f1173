"""Holds a tensor's elements in NumPy arrays, in which merges are computed, and converts them.

NumPy lacks bfloat16 and the 8-bit floats, so those are held as unsigned integers with the same
bits. An array therefore does not tell its own dtype, and each function here is given the name.
"""

from typing import TYPE_CHECKING

import numpy as np

from weightship.tensors.dtypes import DTYPES, torch_dtype

if TYPE_CHECKING:
    import torch


def array_dtype(dtype: str) -> np.dtype:
    """Returns the NumPy type that holds elements of `dtype`, such as uint16 for bfloat16."""
    is_unknown_to_numpy = dtype.startswith(("bfloat", "float8"))
    return np.dtype(f"u{DTYPES[dtype].size}" if is_unknown_to_numpy else dtype)


def as_array(values: "torch.Tensor", dtype: str) -> np.ndarray:
    """Converts a torch tensor to `dtype`, and returns it as a contiguous NumPy array.

    NumPy lacks bfloat16 and float8, so those come as unsigned integers with the same bits.
    """
    return (
        values.to(torch_dtype(dtype))
        .contiguous()
        .view(torch_dtype(array_dtype(dtype).name))
        .numpy()
    )


def as_torch(values: np.ndarray, dtype: str) -> "torch.Tensor":
    """Returns a torch tensor over the array's own memory, with its bits read as `dtype`."""
    import torch

    return torch.from_numpy(values).view(torch_dtype(dtype))


def convert_dtype(values: np.ndarray, source: str, target: str) -> np.ndarray:
    """Converts an array's elements from dtype `source` to dtype `target`, rounding as torch does.

    NumPy lacks bfloat16 and float8, so arrays hold those as unsigned integers with the same bits.
    """
    if source == target:
        return values
    # This conversion is exact, and doing it here spares `inspect` the import of torch.
    if (source, target) == ("bfloat16", "float32"):
        return np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
    return as_array(as_torch(values, source), target)
