"""Checks that an F16 file holds a vision tower's or an embedder's weights, value for value.

A light adapter moves an answer less than float16 does, so no bound on answers shows that it is
missing. The converter renames, splits and reorders tensors, in its own way for each family. This
check needs none of that knowledge: it compares checksums that ignore the order of the values, and
that add up over the parts of a split tensor. The order is proven by running the file.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import softplus

from weightship.checkpoints.formats.gguf_file import Header, read_header
from weightship.errors import CheckFailed, listed
from weightship.release.manifest import Check, passed
from weightship.storage.files import LocalFile
from weightship.targets.gguf.newer_builds import GUARD
from weightship.targets.gguf.slabs import slabs_of
from weightship.tensors.lazy import Tensor, tile_bounds
from weightship.tensors.views import cast

_MOST_PARTS = 3  # Of a fused q, k and v. The converter writes them in a row.
_DTYPES = {"F16": np.float16, "F32": np.float32}
# A random number for each float16. The sum of those of a tensor's values is its checksum.
_CODES = np.random.default_rng(0).integers(1 << 32, size=1 << 16, dtype=np.uint32)
# The converter computes these ahead: Gemma's norms add 1, and its audio tower takes a softplus.
_VECTOR_FORMS = (lambda values: values + 1, lambda values: softplus(torch.tensor(values)).numpy())


def check_projector_weights(path: Path, tensors: Mapping[str, Tensor]) -> Check:
    """Checks that the projector file has the values of each of `tensors`, or raises CheckFailed."""
    require_held(path, tensors)
    detail = f"all {len(tensors)} tensors of the vision tower and projector have the saved values"
    return passed("gguf projector weights", f"{detail}, in float16")


def require_held(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Raises CheckFailed, with their names, if an F16 file lacks the values of any of `tensors`."""
    header = read_header(LocalFile(path))
    sums = (_checksum(_written_values(header, name)) for name in header.tensors if name != GUARD)
    totals = list(itertools.accumulate(sums, initial=0))
    held = {
        later - earlier
        for parts in range(1, _MOST_PARTS + 1)
        for earlier, later in zip(totals, totals[parts:], strict=False)
    }

    def is_held(tensor: Tensor) -> bool:
        """Tells whether the file has the values, or those that the model makes of a vector."""
        forms = (np.asarray, *(_VECTOR_FORMS if len(tensor.shape) == 1 else ()))
        return any(_checksum(map(form, _saved_values(tensor))) in held for form in forms)

    if lacking := [name for name, tensor in tensors.items() if not is_held(tensor)]:
        raise CheckFailed(
            f"{path.name} does not hold these tensors of the saved model:{listed(lacking)}"
        )


@np.errstate(over="ignore")
def _checksum(parts: Iterable[np.ndarray]) -> int:
    """Returns a number that depends on each value, rounded to float16, and not on the order."""
    # Adding zero makes -0.0 and 0.0 the same.
    rounded = ((part.astype(np.float16) + np.float16(0)).view(np.uint16) for part in parts)
    return sum(int(_CODES[bits].sum(dtype=np.uint64)) for bits in rounded)


def _written_values(header: Header, name: str) -> Iterator[np.ndarray]:
    """Yields the values of a tensor in the F16 file, a few rows at a time."""
    for slab in slabs_of(header, name):
        yield slab.read(header).reshape(-1).view(_DTYPES[header.tensors[name].type])


def _saved_values(tensor: Tensor) -> Iterator[np.ndarray]:
    """Yields the values of a saved tensor in float32, a tile at a time."""
    read = cast(tensor, "float32").array_reader()
    return (read(*bounds) for bounds in tile_bounds(tensor.shape))
