"""Writes shards: read, apply, round once, hash, write and read back, a tile at a time."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from blake3 import blake3

from weightship.checkpoints.formats.safetensors_file import encode_header
from weightship.errors import InputError
from weightship.progress import Progress
from weightship.release.scan import ReadBack, Scan
from weightship.storage.files import LocalFile
from weightship.tensors.digests import Evidence, Place, SourceDigests, place_of
from weightship.tensors.finite import NAN, fault_in
from weightship.tensors.lazy import Observer, Stored, Tensor, origin, stored_parts, tile_bounds
from weightship.tensors.page_cache import KEEP_ALL, CachePolicy
from weightship.tensors.threads import repeatable_arithmetic
from weightship.writer.growing import GrowingShards
from weightship.writer.sharding import Shards
from weightship.writer.writer import Writer


@dataclass(frozen=True)
class WrittenShard:
    """`read_back` is None if other bytes came back: verify-hashes then finds and names them."""

    size: int
    sha256: str
    tensor_digests: Mapping[str, str]
    source_digests: Mapping[Place, str]
    evidence: Mapping[Place, Evidence]
    read_back: ReadBack | None


def write_shards(
    folder: Path, shards: Shards, masks: Collection[str], growing: GrowingShards | None = None
) -> dict[str, WrittenShard]:
    """Writes the shards one after another, and tells `growing` how far each has got."""
    total = sum(tensor.nbytes for shard in shards.values() for tensor in shard.values())
    progress = Progress("Writing", total)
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
    """Writes one safetensors file, and refuses a NaN, or an infinity outside the `masks`."""
    header, sources = encode_header(tensors), SourceDigests()
    # An unchanged tensor has its source's digest.
    hashers = {name: blake3() for name, t in tensors.items() if not isinstance(t, Stored)}

    def observe(stored: Stored, offset: int, content: memoryview) -> None:
        sources.observe(stored, offset, content)
        cache.after_read(stored, offset, content)

    def on_growth(size: int) -> None:
        if growing:
            growing.has_grown(path.name, size)

    with (
        path.open("wb") as file,
        Writer(file, keep_cached=cache.keeps_output, on_growth=on_growth) as writer,
        repeatable_arithmetic(),
    ):
        writer.write(memoryview(header))
        for name, tensor in tensors.items():
            for content in _tiles(name, tensor, masks, observe):
                if name in hashers:  # Here, where the tile is still in the core's cache.
                    hashers[name].update(content)
                writer.write(content)
                progress(content.nbytes)
        sent = writer.finish()
    read_back = ReadBack(LocalFile(path).version, Scan(sent.sha256)) if sent.came_back else None
    parts = stored_parts(*tensors.values())
    source_digests, evidence = sources.finish(parts)
    for source in {part.file for part in parts}:
        source.check_unchanged()
    digests = {
        name: source_digests[place_of(t)] if isinstance(t, Stored) else hashers[name].hexdigest()
        for name, t in tensors.items()
    }
    tensor_digests = {name: f"blake3:{digest}" for name, digest in digests.items()}
    return WrittenShard(sent.size, sent.sha256, tensor_digests, source_digests, evidence, read_back)


def _tiles(
    name: str, tensor: Tensor, masks: Collection[str], observe: Observer
) -> Iterator[memoryview]:
    if not tensor.numel:
        return
    read = tensor.array_reader(observe)
    for start, stop in tile_bounds(tensor.shape):
        content = read(start, stop).view("uint8").data
        fault = fault_in(content, tensor.dtype)
        if fault and (fault == NAN or name not in masks):
            raise _not_finite(name, tensor, fault)
        yield content


def _not_finite(name: str, tensor: Tensor, fault: str) -> InputError:
    for part in stored_parts(tensor):
        part.file.check_unchanged()  # Half of a rewritten file looks like damage.
    if fault != NAN and tensor.dtype == "float16":
        hint = "If it is too large for float16, set serving.dtype: bfloat16."
    else:
        hint = "Training diverged or the file is damaged; use an earlier checkpoint."
    return InputError(f"{name} of {origin(tensor)} holds {fault} in {tensor.dtype}.\n{hint}")
