"""Checks that each further GGUF file was made from the F16 file, whose answers are proven.

Being near the F16 weights is not enough, since a missing LoRA update changes weights and logits
less than quantising does. So sampled rows of each quantised tensor must also be exactly what
quantising the F16 rows gives.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from weightship.checkpoints.formats.gguf_file import Header, TensorInfo, block_sizes, read_header
from weightship.errors import CheckFailed, listed
from weightship.release.manifest import Check, passed
from weightship.storage.files import LocalFile
from weightship.targets.gguf.ggml import Ggml, ggml_shape
from weightship.targets.gguf.installation import LlamaCpp
from weightship.targets.gguf.quantising import FILE_TYPE
from weightship.targets.gguf.slabs import Slab, map_slabs

_EXACT_EVERY = 64  # One row in this many is quantised again, and must give the same bytes.


def check_ties(llama_cpp: LlamaCpp, files: Mapping[str, Path]) -> list[Check]:
    """Checks that each file, given by its type, has the metadata and weights of the F16 one.

    That is read once for all. Raises CheckFailed with the entries or tensors that differ.
    """
    others = {file_type: read_header(LocalFile(path)) for file_type, path in files.items()}
    source, ggml = others.pop("F16"), Ggml(llama_cpp)
    for file_type, found in others.items():
        _require_no_faults(files[file_type], _header_faults(source, found))

    def differing_files(slab: Slab) -> list[str]:
        """Returns the types of the files whose rows of this slab were not made from F16's."""
        before, original = source.tensors[slab.name], slab.read(source)
        expected = ggml.dequantise(original, before) if before.type == "F16" else None

        def is_tied(found: Header) -> bool:
            """Tells whether the file's rows are equal, if they kept their type, or else rounded."""
            after, rows = found.tensors[slab.name], slab.read(found)
            if expected is None or after.type in ("F16", "F32"):
                return after.type == before.type and np.array_equal(original, rows)
            return _is_rounded_from(ggml, expected, rows, after, slab.first)

        return [file_type for file_type, found in others.items() if not is_tied(found)]

    faults: dict[str, set[str]] = {file_type: set() for file_type in others}
    doing = f"Comparing {', '.join(others)} with the F16 file"
    for slab, differing in map_slabs(differing_files, source, source.tensors, doing):
        for file_type in differing:
            faults[file_type].add(slab.name)
    for file_type, found in others.items():
        names = (name for name in found.tensors if name in faults[file_type])
        _require_no_faults(files[file_type], [f"values: {name}" for name in names])
    return [_tie(file_type, len(source.tensors)) for file_type in others]


def _header_faults(source: Header, found: Header) -> list[str]:
    """Lists the metadata entries and the tensors' shapes in which two files differ."""
    keys = (source.entries.keys() | found.entries.keys()) - {FILE_TYPE}
    shapes = [{(n, ggml_shape(t.shape)) for n, t in h.tensors.items()} for h in (source, found)]
    return [
        *(f"metadata: {k}" for k in sorted(keys) if source.entries.get(k) != found.entries.get(k)),
        *sorted({f"missing, extra or reshaped: {name}" for name, _ in shapes[0] ^ shapes[1]}),
    ]


def _require_no_faults(path: Path, faults: list[str]) -> None:
    """Raises CheckFailed if the file at `path` differs from the F16 file in any of these ways."""
    if faults:
        raise CheckFailed(f"{path.name} was not made from the proven F16 file:{listed(faults)}")


def _is_rounded_from(
    ggml: Ggml, expected: np.ndarray, rows: np.ndarray, tensor: TensorInfo, first: int
) -> bool:
    """Tells whether `rows`, the bytes of `tensor` from row `first`, were made from `expected`.

    BF16 rows must be within rounding. Of quantised rows, every 64th and any with an unusually large
    error must be exactly what ggml makes of the expected row.
    """
    errors = ggml.dequantise(rows, tensor)
    errors -= expected
    if tensor.type == "BF16":  # Both are rounded from the saved model: to 8 bits, and to 11.
        return bool((np.abs(errors) <= (2**-8 + 2**-10) * np.abs(expected) + 2**-24).all())
    block, size = block_sizes(tensor.type)
    # A correct row is usually off by half of this. One that is further off must requantise exactly.
    usual = 4 * 2 ** -(8 * size / block)
    exact = ~(np.vecdot(errors, errors) <= usual**2 * np.vecdot(expected, expected))
    exact[-first % _EXACT_EVERY :: _EXACT_EVERY] = True
    return np.array_equal(ggml.quantise(expected[exact], tensor.type), rows[exact])


def _tie(file_type: str, tensors: int) -> Check:
    """Returns the passed check for a file of `file_type` with so many tensors."""
    how = (
        "every value within rounding"
        if file_type == "BF16"
        else f"every row near its source, and one in {_EXACT_EVERY} requantised to the same bytes"
    )
    detail = f"the same metadata and {tensors} tensors; {how}"
    return passed(f"gguf {file_type} tied to F16", detail)
