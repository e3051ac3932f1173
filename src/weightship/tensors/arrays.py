"""Elements as NumPy arrays, in which a merge is computed.

NumPy lacks bfloat16 and the 8-bit floats, so those are held as unsigned integers with their bits.
"""

from typing import TYPE_CHECKING

import numpy as np

from weightship.tensors.dtypes import DTYPES, torch_dtype

if TYPE_CHECKING:
    import torch


def array_dtype(dtype: str) -> np.dtype:
    is_foreign = dtype.startswith(("bfloat", "float8"))
    return np.dtype(f"u{DTYPES[dtype].size}" if is_foreign else dtype)


def as_array(values: "torch.Tensor", dtype: str) -> np.ndarray:
    return (
        values.to(torch_dtype(dtype))
        .contiguous()
        .view(torch_dtype(array_dtype(dtype).name))
        .numpy()
    )


def as_torch(values: np.ndarray, dtype: str) -> "torch.Tensor":
    import torch

    return torch.from_numpy(values).view(torch_dtype(dtype))


def converted(values: np.ndarray, source: str, target: str) -> np.ndarray:
    if source == target:
        return values
    if (source, target) == ("bfloat16", "float32"):  # Exact, so those who only look need no torch.
        return np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
    return as_array(as_torch(values, source), target)
