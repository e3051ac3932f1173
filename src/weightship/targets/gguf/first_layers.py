"""Cuts a large GGUF file down to its first layers, for a runtime that would hold the whole file.

The cut keeps the metadata, the embeddings, the head and one layer of each kind. So it shows how a
runtime reads all of those.
"""

import contextlib
import re
import struct
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from weightship.checkpoints.formats.gguf_file import Array, Header, read_header
from weightship.storage.files import LocalFile
from weightship.targets.gguf.headers import encode_header, encode_number, encode_string
from weightship.targets.gguf.kind import GgufFiles

_WHOLE_BYTES = 1 << 30
_BLOCK = re.compile(r"blk\.(\d+)\.(.+)")
# A file does not say which layers have a window. In Gemma 3, the sixth is the first that has none.
_DEPTH_WITH_A_WINDOW = 6


@contextlib.contextmanager
def small_enough_to_hold(path: Path) -> Iterator[Path]:
    """Yields `path` if that file is small, and else a temporary cut of it, in the same folder.

    A model whose embeddings have a part for each layer, such as Gemma 3n, cannot be cut.
    """
    header = read_header(LocalFile(path))
    if header.file.size <= _WHOLE_BYTES or "per_layer_token_embd.weight" in header.tensors:
        yield path
        return
    cut = path.with_name("first-layers.gguf")
    try:
        _write_cut(header, _depth_with_each_kind(header), cut)
        yield cut
    finally:
        cut.unlink(missing_ok=True)


def describe_cut(files: GgufFiles, path: Path) -> str:
    """Names what `small_enough_to_hold` has yielded for the Modelfile's file, for a check."""
    file_type = files.settings.types[0]
    part = "" if path == files.paths[file_type] else "first layers of the "
    return f"the {part}{file_type} file"


def _depth_with_each_kind(header: Header) -> int:
    """Returns how many of the first layers it takes to have one with each set of tensors."""
    layers = defaultdict(set)
    for name, tensor in header.tensors.items():
        if block := _BLOCK.fullmatch(name):
            layers[int(block[1])].add((block[2], tensor.shape))
    kinds = [layers[number] for number in range(len(layers))]
    has_window = any(key.endswith(".attention.sliding_window") for key in header.metadata)
    depth = max(max(map(kinds.index, kinds)) + 1, _DEPTH_WITH_A_WINDOW * has_window)
    return min(depth, len(kinds))


def _write_cut(header: Header, depth: int, path: Path) -> None:
    """Writes a GGUF file with only the first `depth` layers of the one that `header` describes."""
    tensors, size = {}, 0
    for name, tensor in header.tensors.items():
        if not (block := _BLOCK.fullmatch(name)) or int(block[1]) < depth:
            tensors[name] = replace(tensor, offset=size)
            size += tensor.nbytes + -tensor.nbytes % header.alignment
    with path.open("wb") as file:
        file.write(encode_header(_entries_for(header, depth), tensors, header.alignment))
        for tensor in map(header.tensors.__getitem__, tensors):
            for piece in header.file.chunks(tensor.offset, tensor.offset + tensor.nbytes):
                file.write(piece)
            file.write(bytes(-tensor.nbytes % header.alignment))


def _entries_for(header: Header, depth: int) -> dict[str, bytes]:
    """Returns the file's metadata for `depth` layers: their count, and each list by layer cut."""
    prefix = f"{header.metadata['general.architecture']}."
    entries, count_key = dict(header.entries), f"{prefix}block_count"
    count = header.metadata[count_key]
    entries[count_key] = encode_number(count_key, depth)
    for key, value in header.metadata.items():
        if key.startswith(prefix) and value == Array(count):
            start = len(encode_string(key)) + 8  # The list's length follows two numbers of types.
            items = entries[key][start + 8 :]
            kept = items[: len(items) // count * depth]
            entries[key] = entries[key][:start] + struct.pack("<Q", depth) + kept
    return entries
