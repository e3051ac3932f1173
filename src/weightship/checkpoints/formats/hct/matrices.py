"""From fragments to a float32 matrix. Fragments that leave any value undefined are refused."""

import numpy as np

from weightship.checkpoints.formats.hct.binary import Cursor, Undecodable
from weightship.tensors.lazy import tile_bounds

_RAW = 0xFFFFFFFF  # In place of the number of terms.


def from_terms(fragments: list[Cursor], rows: int, columns: int) -> np.ndarray:
    """The sum of raw matrices and of rank-one terms."""
    raw, terms = [], [np.empty((0, 1 + rows + columns), np.float32)]
    for fragment in fragments:
        *shape, count = fragment.unpack("III")
        _expect("shape", shape, [rows, columns])
        if count == _RAW:
            raw.append(fragment.array("f4", rows * columns).reshape(rows, columns))
        else:
            width = 1 + rows + columns
            terms.append(fragment.array("f4", count * width).reshape(count, width))
        fragment.finish()
    scales, left, right = np.split(np.concatenate(terms), [1, 1 + rows], axis=1)
    if not raw and not len(scales):
        raise Undecodable("its fragments hold no values")
    # Copied rather than added to zeros, which would lose the sign of -0.
    matrix = raw.pop().copy() if raw else np.zeros((rows, columns), np.float32)
    with np.errstate(all="ignore"):
        for other in raw:
            matrix += other
        if len(scales):
            # In float64, so that the order in which BLAS adds the terms rounds away.
            right = right * scales.astype(np.float64)
            firsts = sorted({start // columns for start, _ in tile_bounds((rows, columns))})
            for first, last in zip(firsts, [*firsts[1:], rows], strict=True):
                matrix[first:last] += left[:, first:last].T @ right
    return matrix


def from_spectrum(fragments: list[Cursor], rows: int, columns: int) -> np.ndarray:
    """The inverse orthonormal DCT-II of the coefficients in the fragments."""
    from scipy.fft import idctn

    match bytes(fragments[0].rest[:4]):
        case b"3TCH":
            grid = _largest(fragments, rows, columns)
        case b"SV03":
            grid = _interleaved(fragments, rows * columns)
        case b"SV02":
            grid = _permuted(fragments, rows * columns)
        case _:
            grid = _pairs(fragments, rows * columns)
    for fragment in fragments:
        fragment.finish()
    return idctn(grid.reshape(rows, columns), norm="ortho", overwrite_x=True)


def _largest(fragments: list[Cursor], rows: int, columns: int) -> np.ndarray:
    first, numel = fragments[0], rows * columns
    width, height, kept, essential, stride = first.unpack("4x5I")
    _expect("shape", [height, width], [rows, columns])
    bitmap = first.array("u1", -(-numel // 8))
    is_kept = np.unpackbits(bitmap, count=numel, bitorder="little").view(bool)
    _expect("number of bits set", np.count_nonzero(is_kept), kept)
    runs, filled = [first.array("f2", essential)], essential
    for number, fragment in enumerate(fragments[1:], start=1):
        *place, count = fragment.unpack("HHI")
        _expect("fragment number and count", place, [number, len(fragments)])
        if count:
            _expect(f"start of fragment {number}", essential + (number - 1) * stride, filled)
        runs.append(fragment.array("f2", count))
        filled += count
    _expect("number of coefficients", filled, kept)
    grid = np.zeros(numel, np.float32)
    grid[is_kept] = np.concatenate(runs)
    return grid


def _interleaved(fragments: list[Cursor], numel: int) -> np.ndarray:
    grid, step = np.zeros(numel, np.float32), len(fragments)
    for number, fragment in enumerate(fragments):
        share = grid[number::step]
        head = (b"SV03", numel, step, number, len(share))
        _expect(f"head of fragment {number}", fragment.unpack("4s4I"), head)
        share[:] = fragment.array("f4", len(share))
    return grid


def _permuted(fragments: list[Cursor], numel: int) -> np.ndarray:
    step = len(fragments)
    _expect("head of fragment 0", fragments[0].unpack("4xII"), (numel, step))
    positions = fragments[0].array("u4", numel)
    if not np.array_equal(np.sort(positions), np.arange(numel)):
        raise Undecodable("its list of positions does not hold each one once")
    grid = np.zeros(numel, np.float32)
    for number, fragment in enumerate(fragments):
        share = positions[number::step]
        if number:
            head = (b"SV02", number, len(share))
            _expect(f"head of fragment {number}", fragment.unpack("4sII"), head)
        grid[share] = fragment.array("f4", len(share))
    return grid


def _pairs(fragments: list[Cursor], numel: int) -> np.ndarray:
    for fragment in fragments:
        fragment.take(8)
    pairs = np.concatenate([part.array("u4", len(part.rest) // 8 * 2) for part in fragments])
    positions, firsts = np.unique(pairs[::2], return_index=True)
    if not len(positions) or positions[-1] >= numel:
        raise Undecodable("its fragments are in no known spectral layout")
    grid = np.zeros(numel, np.float32)
    grid[positions] = pairs[1::2].view("<f4")[firsts]
    return grid


def _expect(what: str, found: object, expected: object) -> None:
    if found != expected:
        raise Undecodable(f"the {what} is {found}, where {expected} is expected")
