"""Tells the zeros that a stalled download leaves in a file from a model's own zeros.

A downloader gives the file its full size first, and stops wherever it stops. A model's own zeros
fill whole tensors or whole rows, or recur all through a sparse matrix.
"""

import bisect
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from weightship.storage.files import CHUNK_BYTES, File
from weightship.tensors.dtypes import DTYPES
from weightship.tensors.lazy import Stored, Tensor, stored_parts

_SHORTEST_TAIL_BYTES = 32
_SHORTEST_HOLE_BYTES = 512
_NEARBY_BYTES = 4096
_PAGE_BYTES = 4096
_WIDEST_KERNEL = 16

_TOKEN_MATRIX = re.compile(
    r"(.*\.)?(embed_tokens|(word|tok)_embeddings?|embed_(in|out)|wte|shared|lm_head)\.weight"
)
_MAY_BE_PADDED = re.compile(r"embed|wte|wpe|shared|head|predictions|proj_out|output\.weight")
_NORM = re.compile(r"(?i)(norm[^.]*|\bln_?[^.]*|\bbn\d*)\.(weight|gamma)$")
_GLORA_BUFFER = re.compile(r"\.glora_[A-E]\.(\w+\.)?zeros$")
_STARTS_AT_ZERO = re.compile(r"bias|\.lora_(B|embedding_A)\b")


@dataclass(frozen=True)
class _Part:
    """A run of a tensor's bytes in a file, with the tensor's name."""

    name: str
    stored: Stored

    @property
    def start(self) -> int:
        """The file offset of the first byte."""
        return self.stored.offset

    @property
    def stop(self) -> int:
        """The file offset just past the last byte."""
        return self.stored.offset + self.stored.nbytes

    @property
    def item_bytes(self) -> int:
        """The size of one element, in bytes."""
        return DTYPES[self.stored.dtype].size

    @property
    def row_bytes(self) -> int:
        """The size of one row, in bytes. For a convolution, a row is a whole filter."""
        shape = self.stored.shape
        is_convolution = len(shape) > 2 and shape[-1] <= _WIDEST_KERNEL
        return self.item_bytes * math.prod(shape[1:] if is_convolution else shape[-1:])

    def has_zeros(self, count: int, start: int, stop: int) -> bool:
        """Tells whether the tensor has `count // 2` zero bytes in a row between two file offsets.

        The run must also be at least one element long. It shows that a suspect run of `count` zeros
        nearby may be normal for this tensor.
        """
        start, stop = max(start, self.start), min(stop, self.stop)
        return bytes(max(count // 2, self.item_bytes)) in self.stored.file.read(start, stop - start)


def describe_stalled_tail(file: File, tensors: Mapping[str, Tensor]) -> str | None:
    """Describes the zeros that end a weight file, if a stalled download seems to have left them.

    Returns None if there are none, or if they may be real values of `tensors`, such as padding.
    Most files cost one tiny read. The text follows the file's name in an error: "ends in 4,096
    bytes of zeros, ...".
    """
    if any(file.read(max(file.size - _SHORTEST_TAIL_BYTES, 0))):
        return None
    start, all_parts = _start_of_zeros(file, file.size), _weight_parts(tensors)
    touched = [part for part in _parts_in_file(all_parts, file) if part.stop > start]
    others = list(set(all_parts).difference(touched))
    empty = [part for part in touched if start < part.start + part.item_bytes]
    suspect = [part for part in empty if not _is_often_zero(part, others)]
    is_cut = any(_is_cut_off(part, start) for part in touched[:1] if part not in empty)
    # One zero matrix alone may be the model's own: a download would hardly stop just at its start.
    matrices = [part for part in suspect if len(part.stored.shape) > 1]
    if is_cut or len(matrices) > 1 or any(map(_is_never_zero, suspect)):
        first = touched[0] if is_cut else suspect[0]
        return f"ends in {file.size - start:,} bytes of zeros, from {first.name} on"
    return None


def describe_stalled_hole(
    file: File, offsets: Iterable[int], tensors: Mapping[str, Tensor]
) -> str | None:
    """Describes a run of zeros inside a weight file that a stalled download seems to have left.

    Such a run begins or ends in the middle of a row of a dense matrix among `tensors`. Returns None
    if there is none. The text follows the file's name in an error: "has 4,096 bytes of zeros from
    byte ...".

    Args:
        offsets: A file offset within each run of zeros that is to be examined.
    """
    parts = _parts_in_file(_weight_parts(tensors), file)
    stop = 0
    for offset in sorted(offsets):
        if offset < stop:
            continue
        start, stop = _start_of_zeros(file, offset), _end_of_zeros(file, offset)
        for edge in (start, stop - 1):
            before = bisect.bisect_right(parts, edge, key=lambda part: part.start)
            if before and _has_ragged_edge(part := parts[before - 1], start, stop):
                return f"has {stop - start:,} bytes of zeros from byte {start:,}, in {part.name}"
    return None


def _weight_parts(tensors: Mapping[str, Tensor]) -> list[_Part]:
    """Lists the byte ranges, in any file, that store the float or quantised `tensors`."""
    names = {part: name for name, tensor in tensors.items() for part in stored_parts(tensor)}
    return [_Part(name, part) for part, name in names.items() if _is_weight(name, part)]


def _is_weight(name: str, stored: Stored) -> bool:
    """Tells whether a tensor is not empty, and either holds floats or is named `*weight`.

    In those a long run of zeros is suspect, whereas counters, ids and masks are zero as often as
    not. Integers named `weight` are quantised weights. GLoRA saves a zero buffer for each path
    that is switched off.
    """
    is_float = "float" in stored.dtype and not _GLORA_BUFFER.search(name)
    return stored.nbytes > 0 and (is_float or name.endswith("weight"))


def _parts_in_file(parts: list[_Part], file: File) -> list[_Part]:
    """Returns the tensors' byte ranges among `parts` that lie in `file`, sorted by offset."""
    return sorted((p for p in parts if p.stored.file.label == file.label), key=lambda p: p.start)


def _is_cut_off(part: _Part, start: int) -> bool:
    """Tells whether a tensor's zeros from the file offset `start` to its end look like lost data.

    They do not if they cover at most one element, or seem to be an embedding's rows of padding. Nor
    do they if a similar run of zeros lies just before them, unless they are longer than
    `CHUNK_BYTES`.
    """
    zeros = (part.stop - start) // part.item_bytes * part.item_bytes
    is_whole_rows = zeros % part.row_bytes == 0 or len(part.stored.shape) == 1
    is_padding = is_whole_rows and 2 * zeros <= part.stored.nbytes
    # A stalled writer stops at a page boundary, where a row of padding seldom begins.
    if is_padding and _MAY_BE_PADDED.search(part.name) and (part.stop - zeros) % _PAGE_BYTES:
        return False
    nearby = max(_NEARBY_BYTES, min(2 * zeros, CHUNK_BYTES))
    return zeros > nearby or (
        zeros > part.item_bytes and not part.has_zeros(zeros, start - nearby, start)
    )


def _has_ragged_edge(part: _Part, start: int, stop: int) -> bool:
    """Tells whether the zeros from file offset `start` to `stop` begin or end mid-row in a tensor.

    That is a sign of lost data. Vectors do not count, nor runs under 512 bytes or two rows. An end
    of the run counts only if it zeroes at least four elements of its row, and has no similar zeros
    just beyond it, as a sparse matrix would.
    """
    if part.row_bytes == part.stored.nbytes or stop - start < max(
        _SHORTEST_HOLE_BYTES, 2 * part.row_bytes
    ):
        return False
    if "pos" in part.name and stop < part.start + part.row_bytes:  # The sines of position 0.
        return False
    nearby = max(_NEARBY_BYTES, 2 * part.row_bytes)
    edges = (
        (start, (part.stop - start) % part.row_bytes, start - nearby, start),
        (stop, (stop - part.start) % part.row_bytes, stop, stop + nearby),
    )
    return any(
        part.start < edge < part.stop
        and rest_of_row >= 4 * part.item_bytes
        and not part.has_zeros(rest_of_row, *beyond)
        for edge, rest_of_row, *beyond in edges
    )


def _is_often_zero(part: _Part, others: list[_Part]) -> bool:
    """Tells whether it would be normal for the tensor `part` to be all zeros.

    That is so for a bias and for LoRA's zero-initialised factor, and where a counterpart among
    `others`, such as the same weight in another layer, is zero too, judged by its first 4 KiB.
    """
    kind = _kind(part)
    return bool(_STARTS_AT_ZERO.search(part.name)) or any(
        not any(other.stored.file.read(other.start, min(other.stored.nbytes, _NEARBY_BYTES)))
        for other in others
        if _kind(other) == kind
    )


def _kind(part: _Part) -> str:
    """Returns a key that a tensor shares across layers: "norm", or its name without digits."""
    return "norm" if _NORM.search(part.name) else re.sub(r"\d+", "", part.name)


def _is_never_zero(part: _Part) -> bool:
    """Tells whether a tensor is a norm's weight, a token embedding, an LM head or a LoRA factor.

    These are rarely all zeros, so a single one that is can show that a file was cut short.
    """
    return bool(
        _NORM.search(part.name) or _TOKEN_MATRIX.fullmatch(part.name) or ".lora_" in part.name
    )


def _start_of_zeros(file: File, stop: int) -> int:
    """Returns the offset at which the run of zero bytes that ends at `stop` begins."""
    size = _NEARBY_BYTES
    while stop:
        start = max(stop - size, 0)
        if (block := file.read(start, stop - start)) != bytes(len(block)):
            return start + len(block.rstrip(b"\0"))
        stop, size = start, min(2 * size, CHUNK_BYTES)
    return 0


def _end_of_zeros(file: File, start: int) -> int:
    """Returns the offset just past the run of zero bytes that begins at `start`."""
    size = _NEARBY_BYTES
    while block := file.read(start, size):
        if block != bytes(len(block)):
            return start + len(block) - len(block.lstrip(b"\0"))
        start, size = start + len(block), min(2 * size, CHUNK_BYTES)
    return start
