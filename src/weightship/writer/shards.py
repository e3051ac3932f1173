"""Writes shards a tile at a time: read, apply, round once, hash, write and read back.

`write_shard` pulls the tiles through the lazy tensors, and `FileWriter` takes them to the disk on
threads of its own.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from blake3 import blake3

from weightship.checkpoints.formats.safetensors_file import encode_header
from weightship.errors import InputError
from weightship.progress import Progress
from weightship.release.verify import ReadBack, Scan
from weightship.storage.file_writer import FileWriter
from weightship.storage.files import LocalFile
from weightship.tensors.arithmetic import repeatable_arithmetic
from weightship.tensors.byte_scans import NAN, find_non_finite
from weightship.tensors.digests import Extent, IntegrityEvidence, SourceDigests, extent_of
from weightship.tensors.lazy import (
    Observer,
    Stored,
    Tensor,
    source_file_label,
    stored_parts,
    tile_bounds,
)
from weightship.tensors.page_cache import KEEP_ALL, CachePolicy
from weightship.writer.contents import Shards
from weightship.writer.growing import GrowingShards


@dataclass(frozen=True)
class WrittenShard:
    """What is known about a shard once it has been written.

    Attributes:
        tensor_digests: The digest of each written tensor, by name.
        source_digests: The digest of each stored input tensor that was read, by its extent.
        evidence: What the bytes of those input tensors say about whether their files are whole.
        read_back: The proof that the file holds the bytes that were sent. If it is None, as when
            other bytes came back, verify-hashes reads the file and names any fault.
    """

    size: int
    sha256: str
    tensor_digests: Mapping[str, str]
    source_digests: Mapping[Extent, str]
    evidence: Mapping[Extent, IntegrityEvidence]
    read_back: ReadBack | None


def write_shards(
    folder: Path,
    shards: Shards,
    masks: Collection[str],
    growing: GrowingShards | None = None,
    *,
    doing: str = "Writing",
) -> dict[str, WrittenShard]:
    """Writes the shards into `folder` one after another, and returns their records by name.

    Args:
        masks: The names of the tensors that may hold infinities.
        growing: Is told how far each shard has got, for readers that follow the writer.
        doing: The start of each line of progress.
    """
    total = sum(tensor.nbytes for shard in shards.values() for tensor in shard.values())
    progress = Progress(doing, total)
    # Readers behind the writer still need its pages, and drop them themselves.
    cache = KEEP_ALL if growing else CachePolicy.for_model(total)
    return {
        name: write_shard(folder / name, tensors, masks, progress, cache=cache, growing=growing)
        for name, tensors in shards.items()
    }


def write_shard(
    path: Path,
    tensors: Mapping[str, Tensor],
    masks: Collection[str],
    progress: Callable[[int], None] = lambda size: None,
    *,
    cache: CachePolicy = KEEP_ALL,
    growing: GrowingShards | None = None,
) -> WrittenShard:
    """Writes `tensors` as one safetensors file, and returns its size and digests.

    The digests cover the file, each tensor, and each input tensor that was read. Raises InputError
    for a NaN, or for an infinity in a tensor that `masks` does not name.

    Args:
        progress: Is called with the number of bytes in each piece that is written.
        cache: What stays in the page cache, of the input and of the output.
        growing: Is told how far the shard has got, for readers that follow the writer.
    """
    header, sources = encode_header(tensors), SourceDigests()
    # An unchanged tensor has its source's digest.
    hashers = {name: blake3() for name, t in tensors.items() if not isinstance(t, Stored)}

    def on_read(stored: Stored, offset: int, content: memoryview) -> None:
        """Hashes input bytes that were just read, and applies the page-cache policy to them."""
        sources.on_read(stored, offset, content)
        cache.after_read(stored, offset, content)

    def on_growth(size: int) -> None:
        """Tells any readers that follow the writer that the shard has reached `size` bytes."""
        if growing:
            growing.mark_written(path.name, size)

    with (
        path.open("wb") as file,
        FileWriter(file, keep_cached=cache.keeps_output, on_growth=on_growth) as writer,
        repeatable_arithmetic(),
    ):
        writer.write(memoryview(header))
        for name, tensor in tensors.items():
            for content in _tiles(name, tensor, masks, on_read):
                if name in hashers:  # Here, where the tile is still in the core's cache.
                    hashers[name].update(content)
                writer.write(content)
                progress(content.nbytes)
        written = writer.finish()
    read_back = (
        ReadBack(LocalFile(path).version, Scan(written.sha256)) if written.is_read_back else None
    )
    parts = stored_parts(*tensors.values())
    source_digests, evidence = sources.finish(parts)
    for source in {part.file for part in parts}:
        source.check_unchanged()
    digests = {
        name: source_digests[extent_of(t)] if isinstance(t, Stored) else hashers[name].hexdigest()
        for name, t in tensors.items()
    }
    tensor_digests = {name: f"blake3:{digest}" for name, digest in digests.items()}
    return WrittenShard(
        written.size, written.sha256, tensor_digests, source_digests, evidence, read_back
    )


def _tiles(
    name: str, tensor: Tensor, masks: Collection[str], on_read: Observer
) -> Iterator[memoryview]:
    """Yields a tensor's bytes a piece at a time, and calls `on_read` with the input bytes it reads.

    Raises InputError for a NaN, or for an infinity unless `name` is in `masks`.
    """
    if not tensor.numel:
        return
    read = tensor.array_reader(on_read)
    for start, stop in tile_bounds(tensor.shape):
        content = read(start, stop).view("uint8").data
        fault = find_non_finite(content, tensor.dtype)
        if fault and (fault == NAN or name not in masks):
            raise _not_finite_error(name, tensor, fault)
        yield content


def _not_finite_error(name: str, tensor: Tensor, fault: str) -> InputError:
    """Returns the error for a tensor that holds a NaN or an infinity, with the likely remedy.

    If an input file has changed since it was opened, this raises that error instead.
    """
    for part in stored_parts(tensor):
        part.file.check_unchanged()  # Half of a rewritten file looks like damage.
    if fault != NAN and tensor.dtype == "float16":
        hint = "If it is too large for float16, set serving.dtype: bfloat16."
    else:
        hint = "Training diverged or the file is damaged; use an earlier checkpoint."
    return InputError(
        f"{name} of {source_file_label(tensor)} holds {fault} in {tensor.dtype}.\n{hint}"
    )
