"""Tells whether lazy tensors are equal: in their bytes, in their values, or in a sample of those.

The first two read tile by tile and stop at the first difference, so memory stays flat.

Planning decides by these verdicts, for example whether a head is a copy that may be dropped. So a
check of a plan must reach its own verdict: with these, one fault would spoil the release and its
reference alike. It may share `sample` and `names_to_sample`, which only choose what is read.
"""

import random
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from weightship.tensors.lazy import Tensor, stored_parts, tile_bounds

if TYPE_CHECKING:
    import torch

SLICES = 4
_SLICE_ELEMENTS = 1 << 12
_REMOTE_TENSORS = 32  # Each slice of a remote tensor costs a request.


def same_bytes(first: Tensor, second: Tensor) -> bool:
    """Tells whether two tensors have the same shape, dtype and bytes.

    So a NaN equals a NaN with the same bits, and 0.0 differs from -0.0. Comparing tensors that come
    straight from files does not import torch.
    """
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    if not first.numel:
        return True
    one, other = first.array_reader(), second.array_reader()
    return all(one(*tile).tobytes() == other(*tile).tobytes() for tile in tile_bounds(first.shape))


def same_values(first: Tensor, second: Tensor, *, equal_nan: bool = False) -> bool:
    """Tells whether two tensors have the same shape and the same numbers, whatever their dtypes.

    So 0.0 equals -0.0, and a NaN equals nothing unless `equal_nan` is set. Two references to one
    tensor are equal without being read, even if that tensor holds a NaN.
    """
    import torch

    def same_tile(one: torch.Tensor, other: torch.Tensor) -> bool:
        """Tells whether two slices hold the same numbers; NaNs match only with `equal_nan`."""
        if one.dtype != other.dtype:  # Only then, as float64 cannot tell all int64s apart.
            one, other = one.double(), other.double()
        if equal_nan:
            return bool(((one == other) | (one.isnan() & other.isnan())).all())
        return torch.equal(one, other)

    return first == second or (
        first.shape == second.shape and all(map(same_tile, first.tiles(), second.tiles()))
    )


def same_samples(first: Tensor, second: Tensor) -> bool:
    """Tells whether two tensors have one shape, and equal values in a few sampled slices.

    A copy that was rounded to 16 bits counts as equal. A NaN equals nothing.
    """
    import torch

    if first.shape != second.shape:
        return False
    one, other = sample(first), sample(second)
    return any(
        torch.equal(one, other.to(dtype).double()) or torch.equal(other, one.to(dtype).double())
        for dtype in (torch.float64, torch.bfloat16, torch.float16)
    )


def differing_samples(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> Iterator[str]:
    """Yields the names of the tensors that differ between two models, judged by a few slices.

    Names that only one model has are skipped, and a copy rounded to 16 bits counts as equal. If any
    file is remote, at most 32 tensors are compared.
    """
    for name in names_to_sample({n: (first[n], second[n]) for n in first if n in second}):
        if not same_samples(first[name], second[name]):
            yield name


def names_to_sample(tensors: Mapping[str, tuple[Tensor, ...]]) -> list[str]:
    """Returns all the names in `tensors` if their files are local, and else at most 32 of them.

    Each read of a remote file costs a request. The choice is random, but the same on every call.

    Args:
        tensors: For each name, the tensors that sampling it would read.
    """
    parts = stored_parts(*(tensor for group in tensors.values() for tensor in group))
    if all(part.file.is_local for part in parts):
        return list(tensors)
    return random.Random(0).sample(sorted(tensors), min(len(tensors), _REMOTE_TENSORS))


def sample(tensor: Tensor, slice_elements: int = _SLICE_ELEMENTS) -> "torch.Tensor":
    """Returns four evenly spaced slices of a tensor, end to end in one flat float64 tensor.

    Each has `slice_elements` elements. A tensor no larger than the four together is returned whole.
    """
    import torch

    read = tensor.reader()
    return torch.cat([read(*each).double() for each in slice_bounds(tensor.numel, slice_elements)])


def slice_bounds(count: int, slice_elements: int) -> list[tuple[int, int]]:
    """Returns the start and stop of four evenly spaced slices of `slice_elements` elements each.

    The first starts at 0 and the last ends at `count`. If they would cover all `count` elements,
    the one range `(0, count)` is returned instead.
    """
    if count <= SLICES * slice_elements:
        return [(0, count)]
    starts = ((count - slice_elements) * index // (SLICES - 1) for index in range(SLICES))
    return [(start, start + slice_elements) for start in starts]
