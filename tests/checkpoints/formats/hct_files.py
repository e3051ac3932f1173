"""Writes HCT files of every layout, and says what each should decode to."""

import struct
from pathlib import Path

import lz4.block
import numpy as np
import torch
import xxhash
import zstandard

digest = xxhash.xxh3_64_intdigest
DTYPE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.int8: 3}


def write_folder(folder: Path, files: dict[str, bytes]) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / f"{name.replace('.', '_')}.hct").write_bytes(content)
    return folder


def blocks(payload, shape, code, *, version=1, zstd=False, block=256, record=False):
    pieces = [payload[at : at + block] for at in range(0, len(payload), block)]
    stored = [
        zstandard.compress(piece) if zstd else lz4.block.compress(piece, store_size=False)
        for piece in pieces
    ]
    flags = (3 if version == 2 else 0) | (4 if record else 0)
    sizes = (len(payload), sum(map(len, stored)), block, len(stored))
    header = struct.pack("<4sIBBHQQII", b"HCTN", version, zstd, code, flags, *sizes)
    header = (header + struct.pack(f"<B{len(shape)}Q", len(shape), *shape)).ljust(64, b"\0")
    if version == 2:
        header = header[:56] + struct.pack("<Q", digest(header[:56]))
    index, offset = b"", 0
    for piece in stored:
        index += struct.pack("<IIQ", offset, len(piece), digest(piece))[: 8 * version]
        offset += len(piece)
    return header + b"\7" * 8 * record + index + b"".join(stored)


def lossless(tensor, **options):
    payload = tensor.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
    return blocks(payload, tensor.shape, DTYPE_CODES[tensor.dtype], **options)


def quantised(shape, bits, rng):
    count = int(np.prod(shape))
    scales = rng.uniform(0.01, 1, -(-count // 32)).astype("<f2")
    levels = rng.integers(-(2 ** (bits - 1)), 2 ** (bits - 1), count).tolist()
    if bits == 4:
        pairs = zip(levels[::2], [*levels[1::2], 0], strict=False)
        packed = bytes((low + 8) + 16 * (high + 8) for low, high in pairs)
    else:
        packed = struct.pack(f"{count}b", *levels)
    values = [level * float(scales[at // 32]) for at, level in enumerate(levels)]
    content = blocks(scales.tobytes() + packed, shape, {4: 4, 8: 3}[bits])
    return content, np.reshape(values, shape)


def htns(bodies, shape, encoding, *, zstd=False, numbers=None):
    header = struct.pack("<4sIBBHHHQQ", b"HTNS", 1, encoding, 0, 3, len(bodies), 1, 0, 0)
    header = (header + struct.pack(f"<BB{len(shape)}Q", 0, len(shape), *shape)).ljust(88, b"\0")
    index = data = b""
    for number, body in zip(numbers or range(len(bodies)), bodies, strict=True):
        stored = zstandard.ZstdCompressor(write_content_size=False).compress(body) if zstd else body
        index += struct.pack("<HHIIIQ", number, zstd, len(data), len(stored), 0, digest(stored))
        data += stored
    return header + struct.pack("<Q", digest(header)) + index + data


def bundle(bodies):
    parts = (struct.pack("<HHQI", n, 0, digest(b), len(b)) + b for n, b in enumerate(bodies))
    return zstandard.compress(struct.pack("<H", len(bodies)) + b"".join(parts))


def dct_basis(size):
    """The orthonormal DCT-II from its definition, so that scipy does not check itself."""
    frequency, place = np.ogrid[:size, :size]
    basis = np.sqrt(2 / size) * np.cos(np.pi * (2 * place + 1) * frequency / (2 * size))
    basis[0] /= np.sqrt(2)
    return basis


def spectrum(matrix):
    return dct_basis(matrix.shape[0]) @ matrix @ dct_basis(matrix.shape[1]).T


def largest_coefficients(matrix, retention=0.45, fragments=3):
    """3TCH bodies, and the matrix that they stand for."""
    rows, columns = matrix.shape
    grid = spectrum(matrix).astype("<f2").reshape(-1)
    is_kept = np.abs(grid) >= np.quantile(np.abs(grid.astype(float)), 1 - retention)
    kept = grid[is_kept]
    essential = len(kept) // 5
    stride = -(-(len(kept) - essential) // (fragments - 1))
    head = struct.pack("<4s5I", b"3TCH", columns, rows, len(kept), essential, stride)
    bodies = [head + np.packbits(is_kept, bitorder="little").tobytes() + kept[:essential].tobytes()]
    for number in range(1, fragments):
        run = kept[essential + (number - 1) * stride :][:stride]
        bodies.append(struct.pack("<HHI", number, fragments, len(run)) + run.tobytes())
    sparse = (grid * is_kept).astype(float).reshape(rows, columns)
    return bodies, dct_basis(rows).T @ sparse @ dct_basis(columns)


def interleaved(matrix, count=3):
    grid = spectrum(matrix).astype("<f4").reshape(-1)
    return [
        struct.pack("<4s4I", b"SV03", grid.size, count, n, len(grid[n::count]))
        + grid[n::count].tobytes()
        for n in range(count)
    ]


def permuted(matrix, count=3):
    grid = spectrum(matrix).astype("<f4").reshape(-1)
    order = np.argsort(-np.abs(grid)).astype("<u4")
    heads = [struct.pack("<4sII", b"SV02", grid.size, count) + order.tobytes()]
    heads += [struct.pack("<4sII", b"SV02", n, len(order[n::count])) for n in range(1, count)]
    return [head + grid[order[n::count]].tobytes() for n, head in enumerate(heads)]


def pairs(matrix):
    """The second fragment repeats a position, with a value that must lose."""
    listed = b"".join(struct.pack("<If", *pair) for pair in enumerate(spectrum(matrix).flat))
    return [bytes(8) + listed, bytes(8) + struct.pack("<If", 0, 99)]


def low_rank(rows, columns, rng):
    terms = rng.normal(size=(4, 1 + rows + columns)).astype("<f4")
    matrix = sum(t[0] * np.outer(t[1 : 1 + rows], t[1 + rows :]) for t in terms.astype(float))
    parts = (terms[:3], terms[3:], terms[:0])
    return [struct.pack("<III", rows, columns, len(p)) + p.tobytes() for p in parts], matrix


def raw(matrix):
    return [struct.pack("<III", *matrix.shape, 0xFFFFFFFF) + matrix.astype("<f4").tobytes()]


def every_layout(rows=7, columns=13, seed=0):
    """Name to (content, expected values)."""
    rng = np.random.default_rng(seed)
    shape = (rows, columns)
    matrix = rng.normal(size=shape).astype(np.float32)
    tensor = torch.from_numpy(matrix)
    lossy, approximation = largest_coefficients(matrix)
    terms, product = low_rank(rows, columns, rng)
    return {
        "v1-lz4": (lossless(tensor), matrix),
        "v1-zstd": (lossless(tensor, zstd=True), matrix),
        "v2": (lossless(tensor, version=2, block=50), matrix),
        "v2-record": (lossless(tensor, version=2, record=True), matrix),
        "int4": quantised(shape, 4, rng),
        "int8": quantised(shape, 8, rng),
        "raw": (htns(raw(matrix), shape, 2, zstd=True), matrix),
        "low-rank": (htns(terms, shape, 2), product),
        "3tch": (htns(lossy, shape, 0, zstd=True), approximation),
        "sv03": (htns(interleaved(matrix)[::-1], shape, 0, numbers=[2, 1, 0]), matrix),
        "sv02": (htns(permuted(matrix), shape, 0), matrix),
        "pairs": (htns(pairs(matrix), shape, 0), matrix),
        "bundle": (bundle(lossy), approximation),
    }
