"""Shards as a reader sees them while they are being written."""

import contextlib
import functools
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path

from weightship.checkpoints.formats.safetensors_file import encode_header
from weightship.errors import CalledOff
from weightship.storage.files import File, LocalFile
from weightship.tensors.digests import Place, place_of
from weightship.tensors.lazy import Stored, Tensor, stored_parts
from weightship.tensors.page_cache import Trail, can_be_cached
from weightship.tensors.threads import repeatable_arithmetic
from weightship.writer.sharding import Shards


class GrowingFile(File):
    """A read waits until the writer has got that far, and then takes the bytes from the file.

    Loading a model needs the header and the vectors before there are any, so those are foretold.

    Attributes:
        tensors: Where each will lie in it.
    """

    is_local = True

    def __init__(self, path: Path, tensors: Mapping[str, Tensor]) -> None:
        self.label, self.fingerprint, self.written_at = str(path), str(path), 0.0
        self._foretold = {0: encode_header(tensors)}
        self.size, self.tensors = len(self._foretold[0]), {}
        for name, tensor in tensors.items():
            if len(tensor.shape) < 2 and tensor.numel:
                self._foretold[self.size] = tensor.array_reader()(0, tensor.numel).tobytes()
            self.tensors[name] = Stored(tensor.shape, tensor.dtype, self, self.size)
            self.size += tensor.nbytes
        self._change, self._written, self._may_grow = threading.Condition(), 0, False

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if buffer.nbytes <= len(foretold := self._foretold.get(offset, b"")):
            buffer[:] = foretold[: buffer.nbytes]
        else:
            self.wait_for(offset + buffer.nbytes)
            self._file.read_into(offset, buffer)

    def check_unchanged(self) -> None:
        """It is meant to change. The writer's read-back vouches for the finished file."""

    def uncache(self, start: int, stop: int) -> None:
        self._file.uncache(start, stop)

    def wait_for(self, size: int) -> None:
        with self._change:
            self._change.wait_for(lambda: self._written >= size or not self._may_grow)
            if self._written < size:
                raise CalledOff

    def has_grown_to(self, size: int) -> None:
        with self._change:
            self._written = size
            self._change.notify_all()

    def set_growing(self, may_grow: bool) -> None:
        with self._change:
            self._may_grow = may_grow
            self._change.notify_all()

    def is_as_foretold(self) -> bool:
        finished = LocalFile(Path(self.label))
        return all(finished.read(at, len(each)) == each for at, each in self._foretold.items())

    @functools.cached_property
    def _file(self) -> LocalFile:
        return LocalFile(Path(self.label))


class GrowingShards:
    """Lets forward passes read each weight just after the writer, from the page cache."""

    def __init__(self, folder: Path, shards: Shards) -> None:
        self.folder = folder
        with repeatable_arithmetic():
            self._files = {name: GrowingFile(folder / name, shards[name]) for name in shards}
        # The writer's steps, in order: each tensor that it writes, and what it reads for that.
        self._ends: list[tuple[GrowingFile, int]] = []
        steps = []
        for shard, file in self._files.items():
            for name, written in file.tensors.items():
                self._ends.append((file, written.offset + written.nbytes))
                steps.append((written, *stored_parts(shards[shard][name])))
        self._first_step: dict[Place, int] = {}
        for number, step in enumerate(steps):
            for part in step:
                self._first_step.setdefault(place_of(part), number)
        fits = can_be_cached(2 * sum(file.size for file in self.files))
        self._trail = None if fits else Trail(steps)

    @property
    def files(self) -> tuple[GrowingFile, ...]:
        return tuple(self._files.values())

    @contextlib.contextmanager
    def being_written(self) -> Iterator[None]:
        """Outside this block, a read of what is not there is called off."""
        try:
            for file in self.files:
                file.set_growing(True)
            yield
        finally:
            for file in self.files:
                file.set_growing(False)

    def has_grown(self, shard: str, size: int) -> None:
        self._files[shard].has_grown_to(size)

    def follow(self, weight: Tensor) -> None:
        """Waits until the writer is through with a weight, of the release or of its source."""
        for part in stored_parts(weight):
            if (step := self._first_step.get(place_of(part))) is not None:
                if self._trail:
                    self._trail.take(step)
                file, end = self._ends[step]
                file.wait_for(end)

    def are_as_foretold(self) -> bool:
        return all(file.is_as_foretold() for file in self.files)
