"""Compares the weights that a probe does not reach with the saved ones: tokens' rows, and experts.

Running the F16 file proves the weights that its few hundred tokens pass through. For the others,
each row of an embedding and each expert must have the norm of the saved one. A norm is the same
however the converter splits or transposes an expert, and a row that is lost or moved changes it.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import torch

from weightship.checkpoints.formats.gguf_file import read_header
from weightship.errors import CheckFailed, listed
from weightship.model.architecture import architecture_of
from weightship.model.layout import layout_of
from weightship.model.libraries import torch_lock
from weightship.model.model import Model
from weightship.progress import Progress, counted
from weightship.release.manifest import Check, passed
from weightship.storage.files import LocalFile
from weightship.tensors.lazy import Stored, Tensor

# Tensors with an entry for each token or each expert along their first axis, by their owner's name.
Groups = Mapping[str, Sequence[Tensor]]

_IN_THE_FILE = re.compile(r"(\w*token_embd)\.weight|(blk\.\d+)\.ffn_\w+_exps\.weight")
_DTYPES = {"F16": "float16", "F32": "float32"}
_ROUNDING = 2.0**-11  # Of a value in float16, and so at most of a norm.
_SMALLEST = 2.0**-24
_PIECE_ELEMENTS = 1 << 20


def check_unreached_weights(path: Path, model: Model) -> Check:
    """Checks the embeddings and experts of the F16 file at `path`, or raises CheckFailed."""
    saved, written = _saved_groups(model), _written_groups(path)
    total = sum(t.nbytes for each in (saved, written) for group in each.values() for t in group)
    progress = Progress("Comparing the F16 file's embeddings and experts", total)
    found = [_norms(group, progress) for group in written.values()]
    lacking = []
    for name, group in saved.items():
        expected, size = _norms(group, progress), sum(t.numel // t.shape[0] for t in group)
        if not any(_are_alike(expected, each, size) for each in found):
            lacking.append(name)
    if lacking:
        raise CheckFailed(
            f"{path.name} has lost or moved rows or experts of the saved model:{listed(lacking)}"
        )
    tables = counted(len(saved), "table")
    return passed("gguf F16 weights", f"each token and expert has its saved norm, in {tables}")


@torch_lock()
def _saved_groups(model: Model) -> Groups:
    """Returns the decoder's embeddings of tokens and its stacks of experts, by their modules."""
    architecture = architecture_of(model)
    inside = set(architecture.skeleton.get_decoder().modules())
    groups = defaultdict(list)
    for name, tensor in layout_of(architecture, model.tensors).to_runtime(model.tensors).items():
        module = name.rpartition(".")[0]
        layer = architecture.modules[module]
        is_tokens = layer is architecture.skeleton.get_input_embeddings() or "embed_tokens" in name
        is_experts = len(tensor.shape) == 3 and module.endswith(".experts")
        if layer in inside and (is_experts or (is_tokens and len(tensor.shape) == 2)):
            groups[module].append(tensor)
    return groups


def _written_groups(path: Path) -> Groups:
    """Returns the file's embeddings of tokens, and each block's stacks of experts."""
    header, groups = read_header(LocalFile(path)), defaultdict(list)
    for name, info in header.tensors.items():
        if (match := _IN_THE_FILE.fullmatch(name)) and info.type in _DTYPES:
            tensor = Stored(info.shape, _DTYPES[info.type], header.file, info.offset)
            groups[match[1] or match[2]].append(tensor)
    return groups


def _norms(group: Iterable[Tensor], progress: Progress) -> torch.Tensor:
    """Returns the norm of each token's or each expert's weights, over all tensors of the group."""
    squares = []
    for tensor in group:
        read, count, size = tensor.reader(), tensor.shape[0], math.prod(tensor.shape[1:])
        step, sums = max(_PIECE_ELEMENTS // size, 1), torch.empty(count, dtype=torch.float64)
        for first in range(0, count, step):
            piece = read(first * size, min(first + step, count) * size)
            rows = piece.view(-1, tensor.shape[-1]).float().square().sum(1)
            sums[first : first + step] = rows.double().view(-1, size // tensor.shape[-1]).sum(1)
            progress(piece.nbytes)
        squares.append(sums)
    return torch.stack(squares).sum(0).sqrt()


def _are_alike(expected: torch.Tensor, found: torch.Tensor, size: int) -> bool:
    """Tells whether two lists of norms, of `size` values each, differ by one factor at most.

    A converter may fold a scale into a table, which running the file proves. It may also pad a
    vocabulary, or cut off the rows that no token has.
    """
    count = min(len(expected), len(found))
    expected, found = expected[:count], found[:count]
    factor = found.sum() / expected.sum().clamp(min=_SMALLEST)
    allowed = 2 * _ROUNDING * factor * expected + _SMALLEST * math.sqrt(size)
    is_lost = bool(expected.any() and not found.any())
    return not is_lost and bool(((found - factor * expected).abs() <= allowed).all())
