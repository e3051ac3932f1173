"""Estimates how far each tensor is from the same tensor of another model.

Only a sample of each tensor is read, so this is quick. It needs numpy, but no torch.
"""

import numpy as np

from weightship.checkpoints.checkpoint import Checkpoint
from weightship.tensors.arrays import convert_dtype
from weightship.tensors.compare import SLICES, slice_bounds
from weightship.tensors.dtypes import PLAIN_FLOATS
from weightship.tensors.lazy import Tensor

_SLICE_ELEMENTS = 1 << 16
SAMPLE_ELEMENTS = SLICES * _SLICE_ELEMENTS


def tensor_distances(before: Checkpoint, after: Checkpoint) -> dict[str, float]:
    """Estimates each tensor's relative distance, |after - before| / |before|, from a sample.

    The result is keyed by tensor name, and has three significant digits. Only the rows that both
    models have are sampled, so a resized embedding still compares. If the sample of `before` is all
    zeros, the divisor is |after|. A tensor is omitted unless both models hold it as finite
    unquantised floats, with rows of one shape.
    """
    old, new = before.weights.tensors, after.weights.tensors
    distances = {}
    for name, tensor in new.items():
        other = old.get(name)
        if other is None or not {tensor.dtype, other.dtype} <= {*PLAIN_FLOATS}:
            continue
        if tensor.shape[1:] == other.shape[1:] and (count := min(tensor.numel, other.numel)):
            was, now = _sample(other, count), _sample(tensor, count)
            # A tensor that was all zeros, as a new bias is, is measured against its present norm.
            size = np.linalg.norm(was) or np.linalg.norm(now) or 1.0
            if np.isfinite(size) and np.isfinite(now).all():  # A stored mask may hold infinities.
                distances[name] = float(f"{np.linalg.norm(now - was) / size:.3g}")
    return distances


def _sample(tensor: Tensor, count: int) -> np.ndarray:
    """Returns a flat float64 sample of a tensor: a few slices of its first `count` elements.

    It does not import torch.
    """
    read = tensor.array_reader()
    values = np.concatenate([read(*each) for each in slice_bounds(count, _SLICE_ELEMENTS)])
    if tensor.dtype == "bfloat16":
        values = convert_dtype(values, "bfloat16", "float32")
    return values.astype(np.float64)
