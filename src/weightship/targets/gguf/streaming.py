"""Makes llama.cpp's converter write a tensor a tile at a time, and watches what it writes.

Left alone, it holds each tensor whole in float32: 2 GB for the embedding of an 8B Llama, and more
for a layer's stacked experts. Its tensors are lazy, so what it would do to one can be read from
it, and be done by weightship's own lazy tensors instead. The bytes written do not change.

This module runs in the converter's process, and imports `gguf` and transformers only on use.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from weightship.errors import CheckFailed, listed
from weightship.progress import Progress
from weightship.storage.files import LocalFile
from weightship.tensors.byte_scans import find_non_finite
from weightship.tensors.dtypes import BY_CODE
from weightship.tensors.lazy import Stored, Tensor, tile_bounds
from weightship.tensors.views import Joined, cast, window

_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def write_streamed(model: Any, doing: str) -> None:
    """Has the converter's object `model` write its file, and logs the progress as `doing`.

    Raises CheckFailed if a weight becomes infinite in float16.
    """
    writer, too_large = model.gguf_writer, {}
    modify, add, write = model.modify_tensors, writer.add_tensor, writer.write_tensors_to_file
    rearranged: dict[str, Tensor | None] = {}
    sources: dict[str, Tensor] = {}

    def modify_tensors(*arguments: Any) -> Iterator[tuple[str, Any]]:
        """Yields the converter's output tensors, and notes which can be streamed."""
        for name, tensor in modify(*arguments):
            rearranged[name] = _as_rearranged(tensor)
            yield name, tensor

    def add_tensor(name: str, tensor: Any, *arguments: Any, **options: Any) -> None:
        """Adds a tensor to the GGUF writer, and notes its source in the dtype that it is given."""
        source = rearranged.pop(name, None)
        dtype = _DTYPES.get(getattr(options.get("raw_dtype"), "name", ""))
        if source and dtype:
            sources[name] = cast(source, dtype)
        add(name, tensor, *arguments, **options)

    def write_tensors_to_file(**_: Any) -> None:
        """Has the GGUF writer write its tensors through `_WatchedArray`."""
        (entries,) = writer.tensors
        progress = Progress(doing, sum(entry.nbytes for entry in entries.values()))
        for name, entry in entries.items():
            is_half = entry.dtype.name == "F16"

            def watch(content: memoryview, name: str = name, is_half: bool = is_half) -> None:
                """Counts a written piece of the tensor, and looks for infinities in it."""
                progress(content.nbytes)
                if is_half and find_non_finite(content, "float16"):
                    too_large[name] = True

            entry.tensor = _WatchedArray(entry.tensor, sources.get(name), entry.nbytes, watch)
        write()

    model.modify_tensors, writer.add_tensor = modify_tensors, add_tensor
    writer.write_tensors_to_file = write_tensors_to_file
    model.write()
    if too_large:
        from weightship.checks.float16 import LARGEST  # This takes a second, for transformers.

        raise CheckFailed(
            f"These tensors have weights above {LARGEST:,}, which float16 cannot hold:"
            f"{listed(list(too_large))}\nEvery GGUF file is made from the F16 file or proven "
            "against it. Remove gguf, and serve the model in bfloat16."
        )


def write_hollow(model: Any) -> None:
    """Has the converter's object `model` write its file with a hole in place of the weights."""
    writer = model.gguf_writer

    def leave_a_hole(**_: Any) -> None:
        """Writes the tensors' names and shapes, and extends the file to its full size."""
        writer.write_ti_data_to_file()
        (file,), (entries,) = writer.fout, writer.tensors
        sizes = (file.tell(), *(entry.nbytes for entry in entries.values()))
        file.truncate(sum(writer.ggml_pad(size, writer.data_alignment) for size in sizes))

    writer.write_tensors_to_file = leave_a_hole
    model.write()


@dataclass(frozen=True)
class _WatchedArray:
    """Stands in for an array in the GGUF writer.

    Attributes:
        array: The converter's own array, which is lazy.
        source: The same values, if they can be streamed.
        watch: Is shown each piece that is written.
    """

    array: Any
    source: Tensor | None
    nbytes: int
    watch: Callable[[memoryview], None]

    def tofile(self, file: IO[bytes]) -> None:
        """Writes the values at the file's position."""
        if self.source:
            read = self.source.array_reader()
            for bounds in tile_bounds(self.source.shape):
                content = read(*bounds).data
                file.write(content)
                self.watch(content)
            return
        start = file.tell()
        self.array.tofile(file)
        file.flush()
        for content in LocalFile(Path(file.name)).chunks(start, file.tell()):
            self.watch(content)


def _as_rearranged(lazy: Any) -> Tensor | None:
    """Returns the converter's tensor `lazy` as a tensor over the saved model's files.

    Returns None if the converter does more than widen, slice, permute and stack the stored values,
    or if it has computed them already, and so may have changed them in place.
    """
    import gguf
    import torch

    if getattr(lazy, "_data", lazy) is not None:  # An eager tensor has no such attribute.
        return None
    shape = tuple(lazy.shape)
    match lazy._args:
        case _ if not math.prod(shape):
            return None
        case (gguf.utility.LocalTensor() as local,) if local.dtype in _DTYPES:
            extent = local.data_range
            return Stored(shape, BY_CODE[local.dtype], LocalFile(extent.filename), extent.offset)
        case (list() | tuple() as inputs, *axis) if lazy._func in (torch.stack, torch.cat):
            parts = [part for part in map(_as_rearranged, inputs) if part]
            dtypes = {part.dtype for part in parts}
            if any((*axis, *lazy._kwargs.values())) or len(parts) < len(inputs) or len(dtypes) > 1:
                return None
            return Joined(shape, dtypes.pop(), tuple(parts))
    return _as_view(lazy)


def _as_view(lazy: Any) -> Tensor | None:
    """Returns `lazy` as a view of its one input, or None if its operation is anything else.

    The operation is tried on a contiguous float32 tensor without data. Widening, reshaping and
    `contiguous` then give views too, since they keep the values and their order.
    """
    import torch

    inputs = []

    def stand_in(tensor: Any) -> torch.Tensor:
        """Notes an input of the operation, and returns its stand-in without data."""
        empty = torch.empty(tensor.shape, dtype=torch.float32, device="meta")
        inputs.append((tensor, empty))
        return empty

    with torch.inference_mode(False):  # In that mode, torch notes neither views nor changes.
        arguments = lazy._recurse_apply(lazy._args, stand_in)
        source = _as_rearranged(inputs[0][0]) if len(inputs) == 1 else None
        if source is None or lazy.dtype not in (torch.float32, inputs[0][0].dtype):
            return None
        empty = inputs[0][1]
        try:
            result = lazy._func(*arguments, **lazy._kwargs)
        except RuntimeError:  # It needs data, or another dtype.
            return None
    is_view = (result is empty or result._base is empty) and result.dtype == empty.dtype
    if not is_view or empty._version or result.shape != lazy.shape:
        return None
    return window(source, tuple(result.shape), result.storage_offset(), result.stride())
