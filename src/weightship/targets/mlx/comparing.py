"""Ties an MLX export to the saved model, by comparing every row of every tensor.

mlx-lm loads both, so that their tensors' names agree. A quantised tensor must be exactly what
quantising the original gives, because MLX's rounding of scales is coarse enough to hide a missing
LoRA update. That trusts MLX's quantiser, so some rows of every slab must also be near the original.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from weightship.errors import CheckFailed, listed
from weightship.progress import Progress
from weightship.storage.parallel import map_ahead
from weightship.targets.mlx.loading import Loaded, parameters_of
from weightship.targets.mlx.quantisation import (
    Packing,
    dequantise,
    packings_of,
    part_names,
    quantise,
    to_float32,
)
from weightship.targets.mlx.slabs import row_reader, slabs_of
from weightship.tensors.lazy import Tensor

_NEAR_ELEMENTS = 1 << 16  # Of each slab. That is all of a small tensor.


def require_made_from(saved: Loaded, export: Loaded, pool: ThreadPoolExecutor) -> None:
    """Raises CheckFailed unless `export` has just the tensors of `saved`, or their quantisation."""
    packings, found = packings_of(export.model), dict(export.tensors)
    total = sum(tensor.nbytes for tensor in saved.tensors.values())
    progress, faults = Progress("Comparing mlx/ with the saved model", total), []
    for name, source in saved.tensors.items():
        packing = packings.get(name)
        names = part_names(name) if packing else [name]
        parts = [found.pop(each) for each in names if each in found]
        if not (
            _has_layout(parts, source, packing)
            and _has_values(parts, source, packing, pool, progress)
        ):
            faults.append(f"values: {name}")
    if faults := faults + [f"extra: {name}" for name in found]:
        raise CheckFailed(f"mlx/ was not made from the saved model:{listed(faults)}")


def has_same_vectors(one: Loaded, other: Loaded) -> bool:
    """Tells whether two loads of one model have equal vectors, in whatever dtype."""
    others = parameters_of(other.model)
    vectors = ((name, each) for name, each in parameters_of(one.model).items() if each.ndim == 1)
    return all(bool((vector == others[name]).all()) for name, vector in vectors)


def _has_layout(parts: Sequence[Tensor], source: Tensor, packing: Packing | None) -> bool:
    """Tells whether `parts` have the shapes and dtypes of `source`, quantised by any `packing`."""
    expected = [(source.shape, source.dtype)]
    if packing:
        *rows, width = source.shape
        scales = ((*rows, width // packing.group_size), source.dtype)
        expected = [((*rows, width * packing.bits // 32), "uint32"), scales, scales]
    return [(part.shape, part.dtype) for part in parts] == expected


def _has_values(
    parts: Sequence[Tensor],
    source: Tensor,
    packing: Packing | None,
    pool: ThreadPoolExecutor,
    progress: Callable[[int], None],
) -> bool:
    """Tells whether `parts` hold the values of `source`, quantised by any `packing`."""
    read_source, readers = row_reader(source), [row_reader(part) for part in parts]

    def is_right(slab: range) -> bool:
        """Tells whether one slab of the parts holds what it should."""
        rows, found = read_source(slab), [read(slab) for read in readers]
        progress(rows.nbytes)
        if not packing:
            return np.array_equal(rows, found[0])
        is_same = all(map(np.array_equal, found, quantise(rows, source.dtype, packing)))
        some = slice(max(_NEAR_ELEMENTS // rows.shape[1], 1))
        return is_same and _is_near(rows[some], [e[some] for e in found], source.dtype, packing)

    return all(map_ahead(pool, is_right, slabs_of(source.shape)))


def _is_near(rows: np.ndarray, parts: Sequence[np.ndarray], dtype: str, packing: Packing) -> bool:
    """Tells whether codes, scales and biases are as near to the original `rows` as they should be.

    A value may be off by one quantisation step, plus 1% of its group's range.
    """
    error = np.abs(dequantise(parts, dtype, packing) - to_float32(rows, dtype))
    # The end of a group's range may be cut by a step, and bfloat16 adds 1% of that range.
    allowed = np.abs(to_float32(parts[1], dtype)) * (1 + 2**packing.bits / 100) + 1e-6
    return bool((error.reshape(-1, packing.group_size) <= allowed.reshape(-1, 1)).all())
