"""Statistics of tensors' elements for `--values`, streamed in tiles and summed in float64."""

import math
from typing import Any

import numpy as np
import torch

from weightship.tensors.lazy import Tensor, tile_bounds


def summarise_values(tensor: Tensor) -> dict[str, Any]:
    """Returns the range, mean and population standard deviation of a tensor's finite elements.

    Those are None if no element is finite. The keys `nan` and `inf` count the other elements.
    """
    count = nans = infinities = 0
    low, high, mean, squares = math.inf, -math.inf, 0.0, 0.0
    for tile in tensor.tiles():
        values = _as_float64(tile)
        if not (is_finite := np.isfinite(values)).all():
            nans += int(np.isnan(values).sum())
            infinities += int(np.isinf(values).sum())
            values = values[is_finite]
        if not values.size:
            continue
        low, high = min(low, float(values.min())), max(high, float(values.max()))
        # Chan's update: a sum of squares loses a small deviation beside a large mean.
        tile_mean = float(values.mean())
        shift, total = tile_mean - mean, count + values.size
        centred = values - tile_mean
        squares += _dot(centred, centred) + shift * shift * count * values.size / total
        mean += shift * values.size / total
        count = total
    figures = {"min": low, "max": high, "mean": mean, "std": math.sqrt(squares / max(count, 1))}
    return {**(figures if count else dict.fromkeys(figures)), "nan": nans, "inf": infinities}


def compare_values(a: Tensor, b: Tensor) -> dict[str, Any]:
    """Measures how far `b` is from `a`, over the rows that both tensors have.

    The result has the largest error of an element, the norm of the error relative to that of `a`,
    and the cosine similarity. `non_finite` counts the elements that differ and are NaN or infinite
    on one side; the other figures leave those out. If the tensors differ, the relative error is
    None if `a` is all zeros, and the cosine is None if either tensor is.
    """
    shape = min(a.shape, b.shape)
    largest = errors = a_squares = b_squares = product = 0.0
    non_finite = 0
    read_a, read_b = a.reader(), b.reader()
    for start, stop in tile_bounds(shape):
        tile_a, tile_b = read_a(start, stop), read_b(start, stop)
        if a.dtype == b.dtype and a.dtype.endswith("int64") and not torch.equal(tile_a, tile_b):
            largest = max(largest, 1.0)  # Large integers may become equal in float64.
        x, y = _as_float64(tile_a, b), _as_float64(tile_b, a)
        if not (is_finite := np.isfinite(x) & np.isfinite(y)).all():
            is_same = (x == y) | (np.isnan(x) & np.isnan(y))
            non_finite += int((~is_finite & ~is_same).sum())
            x, y = x[is_finite], y[is_finite]
        error = np.abs(y - x)
        largest = max(largest, float(error.max(initial=0.0)))
        errors += _dot(error, error)
        a_squares, b_squares = a_squares + _dot(x, x), b_squares + _dot(y, y)
        product += _dot(x, y)
    relative, cosine = (None, None) if largest else (0.0, 1.0)
    if largest and a_squares:
        relative = math.sqrt(errors / a_squares)
        if b_squares:
            cosine = max(-1.0, min(1.0, product / math.sqrt(a_squares) / math.sqrt(b_squares)))
    return {
        "max_error": largest,
        "relative_error": relative,
        "cosine": cosine,
        "non_finite": non_finite,
    }


def _as_float64(tile: torch.Tensor, other: Tensor | None = None) -> np.ndarray:
    """Converts a chunk of a tensor to float64, with two numbers for each complex element.

    If `other`, the tensor that it will be compared with, is complex, a real `tile` gets zeros as
    imaginary parts, so that the two line up.
    """
    if tile.is_complex() or (other is not None and other.dtype == "complex64"):
        tile = torch.view_as_real(tile.to(torch.complex128)).reshape(-1)
    return tile.to(torch.float64).numpy()


def _dot(x: np.ndarray, y: np.ndarray) -> float:
    """Returns the dot product without BLAS, whose threads would wait on torch's for every tile."""
    return float(np.einsum("i,i", x, y))
