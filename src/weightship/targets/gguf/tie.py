"""Ties a file to the proven F16 file, tensor by tensor.

Quantisation moves the logits more than a lost adapter does, and the weights too. So beside being
near their source, some rows of every tensor must be exactly what quantising it gives.
"""

import functools
from pathlib import Path

import numpy as np

from weightship.checkpoints.formats.gguf_file import Header, block_sizes, read_header
from weightship.errors import CheckFailed, listed
from weightship.release.manifest import Check, passed
from weightship.storage.files import LocalFile
from weightship.targets.gguf.ggml import Ggml, slabs, workers
from weightship.targets.gguf.installation import LlamaCpp
from weightship.targets.gguf.quantising import FILE_TYPE, significant

_EXACT_EVERY = 64  # Rows.


def tie(llama_cpp: LlamaCpp, f16: Path, path: Path, file_type: str) -> Check:
    source, found = read_header(LocalFile(f16)), read_header(LocalFile(path))
    keys = (source.entries.keys() | found.entries.keys()) - {FILE_TYPE}
    faults = [
        f"metadata: {k}" for k in sorted(keys) if source.entries.get(k) != found.entries.get(k)
    ]
    shapes = [{(n, significant(t.shape)) for n, t in h.tensors.items()} for h in (source, found)]
    faults += sorted({f"missing, extra or reshaped: {name}" for name, _ in shapes[0] ^ shapes[1]})
    if not faults:
        ggml = Ggml(llama_cpp)
        with workers() as pool:
            for name, tensor in found.tensors.items():
                firsts = slabs(tensor)
                compare = functools.partial(_is_from, ggml, source, found, name, firsts.step)
                if not all(pool.map(compare, firsts)):
                    faults.append(f"values: {name}")
    if faults:
        raise CheckFailed(f"{path.name} was not made from the proven F16 file:{listed(faults)}")
    how = (
        "every value within rounding"
        if file_type == "BF16"
        else f"every row near its source, and one in {_EXACT_EVERY} requantised to the same bytes"
    )
    return passed(
        f"gguf {file_type} tied to F16",
        f"the same metadata and {len(found.tensors)} tensors; {how}",
    )


def _is_from(ggml: Ggml, source: Header, found: Header, name: str, height: int, first: int) -> bool:
    before, after = source.tensors[name], found.tensors[name]
    original, content = source.read_rows(name, first, height), found.read_rows(name, first, height)
    if before.type == after.type or before.type != "F16" or after.type == "F32":
        return original == content
    expected, values = ggml.dequantise(original, before), ggml.dequantise(content, after)
    values -= expected
    if after.type == "BF16":  # Both are rounded from the saved model: to 8 bits, and to 11.
        return bool((np.abs(values) <= (2**-8 + 2**-10) * np.abs(expected) + 2**-24).all())
    block, size = block_sizes(after.type)
    # Honest rows are off by half of this. One that is further off is no fault if it is exact.
    usual = 4 * 2 ** -(8 * size / block)
    exact = ~(_squares(values) <= usual**2 * _squares(expected))
    exact[-first % _EXACT_EVERY :: _EXACT_EVERY] = True
    rows = np.frombuffer(content, np.uint8).reshape(len(expected), -1)
    return not exact.any() or ggml.quantise(expected[exact], after.type) == rows[exact].tobytes()


def _squares(rows: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", rows, rows)
