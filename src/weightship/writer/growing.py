"""Lets other threads read a release's shards while they are being written.

`checks.while_writing` uses this to run the behaviour check just behind the writer.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path

from weightship.checkpoints.formats.safetensors_file import encode_header
from weightship.errors import Cancelled
from weightship.storage.files import File, LocalFile
from weightship.tensors.arithmetic import repeatable_arithmetic
from weightship.tensors.digests import Extent, extent_of
from weightship.tensors.lazy import Stored, Tensor, stored_parts
from weightship.tensors.page_cache import CachePolicy, TrailingEvictor
from weightship.writer.contents import Shards


class GrowingFile(File):
    """A shard whose reads wait until the writer has got that far, and then come from the file.

    Loading a model reads the header and the vectors, such as norms and biases, before anything is
    written. Those few bytes are precomputed, and compared with the finished file afterwards.

    Attributes:
        tensors: Where each tensor will lie in the file.
    """

    is_local = True

    def __init__(self, path: Path, tensors: Mapping[str, Tensor]) -> None:
        self.label, self.fingerprint, self.written_at = str(path), str(path), 0.0
        self._precomputed = {0: encode_header(tensors)}  # By offset.
        self.size, self.tensors = len(self._precomputed[0]), {}
        for name, tensor in tensors.items():
            if len(tensor.shape) < 2 and tensor.numel:
                self._precomputed[self.size] = tensor.array_reader()(0, tensor.numel).tobytes()
            self.tensors[name] = Stored(tensor.shape, tensor.dtype, self, self.size)
            self.size += tensor.nbytes
        self._change, self._written, self._may_grow = threading.Condition(), 0, False

    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fills `buffer` with the shard's bytes at `offset`, waiting until they are written.

        The header and the 1-D tensors were computed in advance, so reading one from its start never
        waits. Raises Cancelled if the bytes are missing and nothing is writing the shard.
        """
        if buffer.nbytes <= len(precomputed := self._precomputed.get(offset, b"")):
            buffer[:] = precomputed[: buffer.nbytes]
        else:
            self.wait_for(offset + buffer.nbytes)
            self._file.read_into(offset, buffer)

    def check_unchanged(self) -> None:
        """Does nothing, though other files raise here if they have changed since they were opened.

        This file is still being written, and the writer verifies its bytes by reading them back.
        """

    def uncache(self, start: int, stop: int) -> None:
        """Drops a byte range of the written file from the page cache."""
        self._file.uncache(start, stop)

    def wait_for(self, size: int) -> None:
        """Waits until the shard's first `size` bytes are written.

        Raises Cancelled if they are missing and nothing is writing the shard.
        """
        with self._change:
            self._change.wait_for(lambda: self._written >= size or not self._may_grow)
            if self._written < size:
                raise Cancelled

    def mark_written(self, size: int) -> None:
        """Notes that the shard's first `size` bytes are written, and wakes the waiting readers."""
        with self._change:
            self._written = size
            self._change.notify_all()

    def set_growing(self, may_grow: bool) -> None:
        """Sets whether the shard is being written, and wakes the waiting readers.

        With `may_grow`, a read of missing bytes waits for them. Without, it raises Cancelled.
        """
        with self._change:
            self._may_grow = may_grow
            self._change.notify_all()

    def has_precomputed_bytes(self) -> bool:
        """Tells whether the finished shard holds the bytes that readers were given in advance.

        Those are the header and the 1-D tensors, which were computed before anything was written.
        """
        finished = LocalFile(Path(self.label))
        return all(finished.read(at, len(each)) == each for at, each in self._precomputed.items())

    @functools.cached_property
    def _file(self) -> LocalFile:
        """Opens the real file on first use, since it does not exist until the writer starts it."""
        return LocalFile(Path(self.label))


class GrowingShards:
    """All shards of a release as `GrowingFile`s, with the order in which they are written.

    Other threads can thus read each weight just after the writer, from the page cache.
    """

    def __init__(self, folder: Path, shards: Shards) -> None:
        with repeatable_arithmetic():
            self._files = {name: GrowingFile(folder / name, shards[name]) for name in shards}
        # The writer's steps, in order: each tensor that it writes, and what it reads for that.
        self._ends: list[tuple[GrowingFile, int]] = []
        steps = []
        for shard, file in self._files.items():
            for name, written in file.tensors.items():
                self._ends.append((file, written.offset + written.nbytes))
                steps.append((written, *stored_parts(shards[shard][name])))
        self._first_step: dict[Extent, int] = {}
        for number, step in enumerate(steps):
            for part in step:
                self._first_step.setdefault(extent_of(part), number)
        cache = CachePolicy.for_model(sum(file.size for file in self.files))
        self._trail = None if cache.keeps_output else TrailingEvictor(steps)

    @property
    def files(self) -> tuple[GrowingFile, ...]:
        """Returns the shards, in the order in which they are written."""
        return tuple(self._files.values())

    @contextlib.contextmanager
    def being_written(self) -> Iterator[None]:
        """Marks the shards as being written, so that reads of missing bytes wait within the block.

        Outside it, such reads raise Cancelled.
        """
        try:
            for file in self.files:
                file.set_growing(True)
            yield
        finally:
            for file in self.files:
                file.set_growing(False)

    def mark_written(self, shard: str, size: int) -> None:
        """Notes that the writer has written and read back the first `size` bytes of a shard."""
        self._files[shard].mark_written(size)

    def wait_for_weight(self, weight: Tensor) -> None:
        """Waits until the writer has written `weight`, or the first tensor made from it.

        `weight` may be the release's or an input's. It returns at once for a weight that the writer
        neither reads nor writes. If the model is too large for the page cache, this also evicts the
        weights that all readers have passed. Raises Cancelled if the writer stops before it gets
        there.
        """
        for part in stored_parts(weight):
            if (step := self._first_step.get(extent_of(part))) is not None:
                if self._trail:
                    self._trail.advance_to(step)
                file, end = self._ends[step]
                file.wait_for(end)

    def have_precomputed_bytes(self) -> bool:
        """Tells whether every finished shard holds the bytes that readers were given in advance.

        Those are the header and the 1-D tensors, which were computed before anything was written.
        """
        return all(file.has_precomputed_bytes() for file in self.files)
