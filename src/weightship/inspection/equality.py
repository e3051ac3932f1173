"""Which tensors differ at all. Each is read only up to its first difference."""

from collections.abc import Collection

from weightship.checkpoints.checkpoint import Checkpoint
from weightship.progress import Progress
from weightship.tensors.lazy import Tensor, tile_bounds


def unequal_tensors(a: Checkpoint, b: Checkpoint, names: Collection[str]) -> set[str]:
    """Both sides must have each name, in one shape."""
    if not names:
        return set()
    in_a, in_b = a.weights.tensors, b.weights.tensors
    progress = Progress("Comparing", sum(in_a[name].nbytes for name in names))
    unequal = set()
    for name in names:
        if not _are_equal(in_a[name], in_b[name]):
            unequal.add(name)
        progress(in_a[name].nbytes)
    return unequal


def _are_equal(a: Tensor, b: Tensor) -> bool:
    if a.dtype != b.dtype:
        from weightship.inspection.values import compare

        errors = compare(a, b)
        return not (errors["max_error"] or errors["non_finite"])
    if not a.numel:
        return True
    read_a, read_b = a.array_reader(), b.array_reader()
    return all(read_a(*tile).tobytes() == read_b(*tile).tobytes() for tile in tile_bounds(a.shape))
