"""Finds where a GGUF file leaves the range of float16: in its weights, or while llama.cpp runs it.

llama.cpp computes in float32. But by default it rounds the keys and values to float16, and also
the input of each F16 matrix. The comparison of logits avoids both.
"""

from collections.abc import Sequence
from pathlib import Path

from weightship.checkpoints.formats.gguf_file import read_header
from weightship.checks.float16 import LARGEST, overflows
from weightship.errors import CheckFailed, listed
from weightship.release.manifest import Check, passed
from weightship.storage.files import LocalFile
from weightship.targets.gguf.ggml import slabs
from weightship.targets.gguf.installation import LlamaCpp
from weightship.targets.gguf.libllama import running
from weightship.tensors.finite import fault_in

# Without BLAS, llama.cpp is slow. Activations are largest at the first tokens.
_TOKENS = 32
_HINT = (
    "llama.cpp holds keys, values and the input of an F16 matrix in float16. If this is the F16 "
    "file, choose BF16 or Q8_0 in gguf.types; otherwise remove gguf."
)


def require_finite_weights(f16: Path) -> None:
    """Raises CheckFailed if a weight became infinite in the conversion to F16."""
    header = read_header(LocalFile(f16))

    def is_too_large(name: str) -> bool:
        firsts = slabs(header.tensors[name])
        parts = (header.read_rows(name, first, firsts.step) for first in firsts)
        return any(fault_in(memoryview(part), "float16") for part in parts)

    names = (name for name, tensor in header.tensors.items() if tensor.type == "F16")
    if too_large := list(filter(is_too_large, names)):
        raise CheckFailed(
            f"These tensors have weights above {LARGEST:,}, which float16 cannot hold:"
            f"{listed(too_large)}\nEvery GGUF file is made from the F16 file or proven against "
            "it. Remove gguf, and serve the model in bfloat16."
        )


def check_finite(
    llama_cpp: LlamaCpp, path: Path, file_type: str, ids: Sequence[int], threads: int
) -> Check:
    """Runs the file with llama.cpp's default arithmetic, and raises CheckFailed on an overflow."""
    ids = ids[:_TOKENS]
    with running(llama_cpp, path, length=len(ids), threads=threads, as_served=True) as model:
        list(model.feed(ids, skip=len(ids) - 1))
    if model.overflows:
        raise overflows(f"In llama.cpp, the {file_type} file", model.overflows[0], _HINT)
    detail = f"with llama.cpp's default arithmetic and cache, over {len(ids)} tokens"
    return passed(f"gguf {file_type} finite", detail)
