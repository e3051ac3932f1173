"""Decodes the fragments of an HTNS file or a bundle into a float32 matrix.

The low-rank encoding stores terms to add up. The spectral encoding stores the coefficients of a
two-dimensional DCT, in one of four layouts. Fragments that do not add up to what they declare raise
Undecodable.
"""

import numpy as np

from weightship.checkpoints.formats.hct.binary import Cursor, Undecodable
from weightship.tensors.lazy import tile_bounds

_RAW_MARKER = 0xFFFFFFFF  # Stands for the count of terms in a fragment that holds a whole matrix.


def decode_low_rank(fragments: list[Cursor], rows: int, columns: int) -> np.ndarray:
    """Decodes a low-rank HCT tensor into a (rows, columns) matrix, by adding up its rank-one terms.

    Each of `fragments`, the pieces of the file's data, starts with the rows, the columns and a
    count of terms. Each term is a scale, a left vector of `rows` and a right vector of `columns`,
    all float32. A fragment may hold a whole matrix to add instead.
    """
    raw, terms = [], [np.empty((0, 1 + rows + columns), np.float32)]
    for fragment in fragments:
        *shape, count = fragment.unpack("III")
        _expect("shape", shape, [rows, columns])
        if count == _RAW_MARKER:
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


def decode_spectral(fragments: list[Cursor], rows: int, columns: int) -> np.ndarray:
    """Decodes an HCT tensor that is stored as DCT coefficients into a (rows, columns) matrix.

    `fragments` are the pieces of the file's data, whose first four bytes tell the layout of the
    coefficients. The transform that is inverted is the orthonormal DCT-II.
    """
    from scipy.fft import idctn

    match bytes(fragments[0].rest[:4]):
        case b"3TCH":
            grid = _read_largest(fragments, rows, columns)
        case b"SV03":
            grid = _read_interleaved(fragments, rows * columns)
        case b"SV02":
            grid = _read_permuted(fragments, rows * columns)
        case _:
            grid = _read_pairs(fragments, rows * columns)
    for fragment in fragments:
        fragment.finish()
    return idctn(grid.reshape(rows, columns), norm="ortho", overwrite_x=True)


def _read_largest(fragments: list[Cursor], rows: int, columns: int) -> np.ndarray:
    """Reads a matrix's DCT coefficients, flat, from HCT's `3TCH` layout, which keeps the largest.

    `fragments` are the pieces of the file's data. The first has the shape, counts, and a bitmap of
    the coefficients that are kept. Their float16 values follow in the bitmap's order, through all
    the fragments. Coefficients that are not kept are zero.
    """
    first, numel = fragments[0], rows * columns
    width, height, kept, essential, stride = first.unpack("4x5I")
    _expect("shape", [height, width], [rows, columns])
    bitmap = first.array("u1", -(-numel // 8))
    is_kept = np.unpackbits(bitmap, count=numel, bitorder="little").view(bool)
    _expect("number of bits set", np.count_nonzero(is_kept), kept)
    runs, filled = [first.array("f2", essential)], essential
    for number, fragment in enumerate(fragments[1:], start=1):
        *header, count = fragment.unpack("HHI")
        _expect("fragment number and count", header, [number, len(fragments)])
        if count:
            _expect(f"start of fragment {number}", essential + (number - 1) * stride, filled)
        runs.append(fragment.array("f2", count))
        filled += count
    _expect("number of coefficients", filled, kept)
    grid = np.zeros(numel, np.float32)
    grid[is_kept] = np.concatenate(runs)
    return grid


def _read_interleaved(fragments: list[Cursor], numel: int) -> np.ndarray:
    """Reads `numel` DCT coefficients into a flat array, from HCT's `SV03` layout.

    `fragments` are the n pieces of the file's data. Piece k holds coefficients `[k::n]`, in
    float32.
    """
    grid, step = np.zeros(numel, np.float32), len(fragments)
    for number, fragment in enumerate(fragments):
        share = grid[number::step]
        head = (b"SV03", numel, step, number, len(share))
        _expect(f"head of fragment {number}", fragment.unpack("4s4I"), head)
        share[:] = fragment.array("f4", len(share))
    return grid


def _read_permuted(fragments: list[Cursor], numel: int) -> np.ndarray:
    """Reads `numel` DCT coefficients into a flat array, from HCT's `SV02` layout.

    `fragments` are the n pieces of the file's data. Piece 0 lists all the positions in some order,
    and piece k holds the float32 values for `positions[k::n]`.
    """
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


def _read_pairs(fragments: list[Cursor], numel: int) -> np.ndarray:
    """Reads `numel` DCT coefficients into a flat array, from the HCT layout with no magic number.

    `fragments` are the pieces of the file's data. After 8 bytes, each holds pairs of a uint32
    position and a float32 value. The first value for a position wins, and a position that is not
    listed is zero.
    """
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
    """Raises Undecodable unless `found` equals `expected`. `what` names the value in the error."""
    if found != expected:
        raise Undecodable(f"the {what} is {found}, where {expected} is expected")
