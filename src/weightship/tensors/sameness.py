"""Whether two sets of tensors hold the same weights, judged on slices of each."""

import random
from collections.abc import Iterator, Mapping

import torch

from weightship.tensors.lazy import Tensor, stored_parts

_SLICES = 4
_SLICE_ELEMENTS = 1 << 12
_REMOTE_TENSORS = 32  # Each slice of one costs a request.


def differing(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> Iterator[str]:
    """The names that both have, under which they hold other weights."""
    for name in to_compare({n: (first[n], second[n]) for n in first if n in second}):
        if not is_same(first[name], second[name]):
            yield name


def to_compare(pairs: Mapping[str, tuple[Tensor, ...]]) -> list[str]:
    """All names or, where a file is not on this machine, a seeded choice of them."""
    parts = stored_parts(*(tensor for pair in pairs.values() for tensor in pair))
    if all(part.file.is_local for part in parts):
        return list(pairs)
    return random.Random(0).sample(sorted(pairs), min(len(pairs), _REMOTE_TENSORS))


def is_same(first: Tensor, second: Tensor) -> bool:
    """A copy that was rounded to 16 bits counts as the same."""
    if first.shape != second.shape:
        return False
    one, other = sample(first), sample(second)
    return any(
        torch.equal(one, other.to(dtype).double()) or torch.equal(other, one.to(dtype).double())
        for dtype in (torch.float64, torch.bfloat16, torch.float16)
    )


def sample(tensor: Tensor, slice_elements: int = _SLICE_ELEMENTS) -> torch.Tensor:
    """Slices from its start to its end, in float64. A small tensor is taken whole."""
    if tensor.numel <= _SLICES * slice_elements:
        return tensor.load().reshape(-1).double()
    read, last = tensor.reader(), tensor.numel - slice_elements
    starts = (last * index // (_SLICES - 1) for index in range(_SLICES))
    return torch.cat([read(start, start + slice_elements).double() for start in starts])
