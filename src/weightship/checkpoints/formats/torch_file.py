"""Reads the files that `torch.save` writes, without torch and without running their pickles.

Such a file holds a pickle of the saved object, and the *storages*: flat runs of elements. In the
pickle, a tensor is a storage's key with an offset, a shape and strides. There are two layouts:

- Zip: an uncompressed archive of `NAME/data.pkl`, and `NAME/data/KEY` for each storage.
- Legacy: five pickles (a magic number, a protocol version, system information, the object, the list
  of storage keys), then each storage as an 8-byte count of elements and those elements.

`torch.load` either runs pickled code or refuses a file with any unknown object in it. This reader
puts an `Inert` in such an object's stead, and gives each tensor as a byte range of the file.
"""

import functools
import io
import struct
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any

from weightship.checkpoints.formats.pickles import MAX_PICKLE_BYTES, Inert, read_pickle
from weightship.checkpoints.formats.safetensors_file import is_shape
from weightship.errors import InputError, first_line
from weightship.storage.files import File
from weightship.tensors.dtypes import DTYPES
from weightship.tensors.lazy import ArchiveMember, Stored, Tensor
from weightship.tensors.views import is_contiguous, span, window

MAX_EXPANDED_BYTES = 256 << 20
# For `read_pickle`: makes a pickled torch dtype load as its name.
DTYPE_BUILDERS = {f"torch.{name}": name for name in DTYPES}

_DAMAGE_ERRORS = (
    zipfile.BadZipFile,
    struct.error,
    OSError,
    ValueError,
    OverflowError,
    RuntimeError,
)
_ZIP_MAGIC = b"PK\x03\x04"
_LEGACY_MAGIC = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
_STORAGE_DTYPES = DTYPE_BUILDERS | {
    "torch.DoubleStorage": "float64",
    "torch.FloatStorage": "float32",
    "torch.HalfStorage": "float16",
    "torch.BFloat16Storage": "bfloat16",
    "torch.ComplexFloatStorage": "complex64",
    "torch.LongStorage": "int64",
    "torch.IntStorage": "int32",
    "torch.ShortStorage": "int16",
    "torch.CharStorage": "int8",
    "torch.ByteStorage": "uint8",
    "torch.BoolStorage": "bool",
    "torch.storage.UntypedStorage": "uint8",
}
# Tensors whose values are not simply in the file, by the function or class that rebuilds them.
_UNREADABLE_TENSORS = {
    "_rebuild_meta_tensor_no_storage": "on the meta device, with no values",
    "_rebuild_sparse_tensor": "sparse",
    "_rebuild_nested_tensor": "nested",
    "_rebuild_qtensor": "quantised by torch.ao",
    "_rebuild_wrapper_subclass": "a tensor subclass, such as one rank's DTensor or torchao's",
    "_rebuild_device_tensor_from_numpy": "stored as a NumPy array",
    "ShardedTensor": "one rank's part of a ShardedTensor",
}

# Finds a storage's bytes in the file by its key, as (offset, size, CRC-32 or 0).
_StorageFinder = Callable[[str], tuple[int, int, int]]


@dataclass(frozen=True)
class Unreadable:
    """Stands in for a tensor that cannot be read, which is an error only among the weights.

    Attributes:
        reason: Completes the sentence "The tensor is ...".
    """

    reason: str


@dataclass(frozen=True)
class _Storage:
    """A pickle's reference to a storage. `dtype` is an `Inert` class if the type is unknown."""

    key: str
    dtype: str | type[Inert]
    numel: int


def is_torch_file(file: File) -> bool:
    """Tells whether a file starts like one from `torch.save`, in its zip or its legacy format.

    Any other zip archive passes too.
    """
    start = file.read(0, 32)
    return start.startswith(_ZIP_MAGIC) or _LEGACY_MAGIC in start


def name_when_saved(file: File) -> str | None:
    """Returns the stem of the file name under which `torch.save` wrote a file, even if renamed.

    The zip format records it as the folder of its members. The legacy format gives None.
    """
    start = file.read(0, 300)
    if not start.startswith(_ZIP_MAGIC):
        return None
    return start[30:].partition(b"/")[0].decode(errors="replace")


def as_tensor(value: Any) -> Tensor | Unreadable | None:
    """Returns an unpickled value if it is a lazy tensor, and None if it is no tensor at all.

    For a kind of tensor that cannot be read, such as a sparse one, it returns an `Unreadable` with
    the reason.
    """
    if isinstance(value, Inert):
        reason = _UNREADABLE_TENSORS.get(value.origin.rpartition(".")[2])
        return Unreadable(reason) if reason else None
    return value if isinstance(value, Tensor | Unreadable) else None


def read_torch_file(file: File, start: int = 0, size: int | None = None) -> Any:
    """Reads the object in a `torch.save` file, without torch and without running pickled code.

    Tensors become lazy tensors, and objects of unknown classes become `Inert` stand-ins. `start`
    and `size` give the byte range of one save, in a file that holds several end to end. Raises
    InputError if the file is damaged, truncated or in a variant that is not supported.
    """
    part = _FileRange(file, start, file.size if size is None else size)
    try:
        return _read_zip(part) if part.read(0, 4) == _ZIP_MAGIC else _read_legacy(part)
    except _DAMAGE_ERRORS as error:
        raise InputError(
            f"{file.label} ({file.size:,} bytes) is truncated or damaged: {first_line(error)}.\n"
            "Copy it again, or wait until its writer has finished."
        ) from error


class _FileRange(File):
    """A byte range of a file, presented as a file of its own."""

    def __init__(self, whole: File, start: int, size: int) -> None:
        self.whole, self.start = whole, start
        self.label, self.size = whole.label, size

    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fills the buffer from the underlying file, counting `offset` from the range's start."""
        self.whole.read_into(self.start + offset, buffer)

    def check_unchanged(self) -> None:
        """Raises if the underlying file has changed since it was opened."""
        self.whole.check_unchanged()


def _read_zip(file: _FileRange) -> Any:
    """Returns the object in a zip-format `torch.save` file, with lazy tensors for its tensors.

    The CRC-32 of the pickle is checked, but not those of the tensors' data.
    """
    archive = zipfile.ZipFile(file.stream())
    members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
    if "data.pkl" not in members or "constants.pkl" in members:
        raise InputError(
            f"{file.label} is a zip archive, but not one that torch.save wrote.\n"
            "Unpack it; or, for a TorchScript model, save its `state_dict()`."
        )

    @functools.cache
    def find(name: str) -> tuple[int, int, int]:
        """Returns the offset in the file, the size and the CRC-32 of a zip member's data."""
        info = members[name]
        if info.compress_type != zipfile.ZIP_STORED:
            raise InputError(f"{file.label} was recompressed. Save it again with torch.save.")
        magic, name_size, extra_size = struct.unpack("<4s22xHH", file.read(info.header_offset, 30))
        found = file.read(info.header_offset + 30, name_size + extra_size)
        if magic != _ZIP_MAGIC or not found[:name_size].endswith(f"/{name}".encode()):
            raise ValueError(f"{name} is not where the archive's index says")
        return info.header_offset + 30 + name_size + extra_size, info.file_size, info.CRC

    if "byteorder" in members and file.read(find("byteorder")[0], 3) == b"big":
        raise InputError(f"{file.label} is big-endian. Load and save it on this kind of machine.")
    start, size, crc = find("data.pkl")
    if size > MAX_PICKLE_BYTES:
        raise InputError(
            f"{file.label} claims {size:,} bytes of pickled data beside its tensors; "
            f"the limit is {MAX_PICKLE_BYTES:,}.\nSave the weights on their own."
        )
    pickled = file.read(start, size)
    # torch writes zero where checksums are switched off.
    if crc not in (0, zlib.crc32(pickled)):
        raise ValueError("the list of its tensors fails its checksum")
    return _unpickle(file, io.BytesIO(pickled), lambda key: find(f"data/{key}"))


def _read_legacy(file: _FileRange) -> Any:
    """Returns the object in a `torch.save` file of the old, non-zip format, with lazy tensors.

    That format has no checksums.
    """
    stream = file.stream()
    for _ in ("magic number", "protocol version", "system information"):
        read_pickle(stream, file.label)
    start = stream.tell()

    # The storages follow the pickle, so a first pass has to learn their sizes.
    storages: dict[str, _Storage] = {}

    def note_storage(pid: Any) -> Any:
        """Resolves a pickle's persistent id and, if it is a storage, records it in `storages`."""
        if isinstance(found := _load_persistent_id(pid), _Storage):
            storages[found.key] = found
        return found

    read_pickle(stream, file.label, _STORAGE_DTYPES, note_storage)
    keys = read_pickle(stream, file.label)
    are_names = isinstance(keys, list) and all(isinstance(key, str) for key in keys)
    if not are_names or sorted(keys) != sorted(storages):
        raise ValueError("its list of storages is wrong")
    extents = {}
    offset = stream.tell()
    for storage in (storages[key] for key in keys):
        if not isinstance(storage.dtype, str):
            raise InputError(
                f"{file.label} is in torch's old layout, and holds a storage of an unsupported "
                "type.\nSave the weights again with a current torch."
            )
        if file.read(offset, 8) != storage.numel.to_bytes(8, "little"):
            raise ValueError("a storage is not where it should be")
        size = storage.numel * DTYPES[storage.dtype].size
        extents[storage.key] = (offset + 8, size, 0)
        offset += 8 + size
    if offset > file.size:
        raise ValueError(f"its tensors need {offset:,} bytes")
    stream.seek(start)
    return _unpickle(file, stream, extents.__getitem__)


def _load_persistent_id(pid: Any) -> Any:
    """Resolves a persistent id, by which a `torch.save` pickle refers to data outside itself.

    `("storage", type, key, device, numel)` gives a `_Storage` with that key, type and count. The
    legacy format's `("module", class, ...)` gives the class. Raises ValueError for a malformed id,
    or a legacy view of another storage.
    """
    if pid[0] == "module":  # The old layout records the source of each nn.Module class.
        return pid[1]
    _, dtype, key, _device, numel, *view = pid
    if not (isinstance(key, str) and is_shape((numel,))) or any(view):
        raise ValueError("a storage has no key or size")
    if dtype not in DTYPES and not isinstance(dtype, type):
        raise ValueError("a storage has no type")
    return _Storage(key, dtype, numel)


def _unpickle(file: _FileRange, stream: IO[bytes], find: _StorageFinder) -> Any:
    """Unpickles the object in a `torch.save` file, with lazy tensors in place of real ones.

    Args:
        stream: Stands at the start of the pickle.
        find: Gives the offset in `file`, the size and the CRC-32 of a storage, by its key.
    """

    def tensor(
        storage: _Storage, offset: int, shape: Any, strides: Any, dtype: Any, flags: Any = None
    ) -> Tensor | Unreadable:
        """Returns a lazy strided view of a torch storage, whose `offset` counts elements.

        A view that is not supported, such as one of an unknown dtype, gives an `Unreadable`. Raises
        ValueError if the view is malformed or reaches outside the storage.
        """
        if dtype not in DTYPES:
            return Unreadable(f"of the unsupported type {dtype.origin}")
        if flags and any(flags.values()):
            return Unreadable("a lazily negated or conjugated view")
        if not all(map(is_shape, (shape, strides, (offset,)))):
            raise ValueError("a tensor's shape makes no sense")
        start, size, crc = find(storage.key)
        item, length = DTYPES[dtype].size, span(shape, strides)
        if length and ((offset + length) * item > size or start + size > file.size):
            raise ValueError("a tensor lies outside its storage")
        member = ArchiveMember(file.start + start, size, crc) if crc and length else None
        start += file.start + offset * item
        if is_contiguous(shape, strides):
            return Stored(shape, dtype, file.whole, start, member)
        view = window(Stored((length,), dtype, file.whole, start, member), shape, 0, strides)
        if view.nbytes > max(file.size, MAX_EXPANDED_BYTES):
            return Unreadable("expanded far beyond the size of the file")
        return view

    # Each takes a storage, an offset, a shape and strides, then two arguments for autograd.
    def typed_by_storage(*given: Any) -> Tensor | Unreadable:
        """Stands in for torch's `_rebuild_tensor_v2`, with a lazy view in the storage's dtype."""
        return tensor(*given[:4], given[0].dtype, *given[6:])  # type: ignore[call-arg]

    builders: dict[str, Any] = {
        **_STORAGE_DTYPES,
        "torch._utils._rebuild_tensor": typed_by_storage,
        "torch._utils._rebuild_tensor_v2": typed_by_storage,
        "torch._utils._rebuild_tensor_v3": lambda *given: tensor(*given[:4], *given[6:]),
        "torch._utils._rebuild_parameter": lambda data, *_: data,
        "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
        "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda data, *_: data,
        "torch._tensor._rebuild_from_type_v2": _rebuild_with_state,
    }
    return read_pickle(stream, file.label, builders, _load_persistent_id)


def _rebuild_with_state(build: Callable[..., Any], _type: Any, arguments: Any, state: Any) -> Any:
    """Returns `build(*arguments)`, standing in for torch's `_rebuild_from_type_v2` in a pickle.

    `state` holds the tensor's Python attributes. It is kept only if the result is a stand-in for an
    unknown class (`Inert`), such as a DTensor, which has the rank's shard among them.
    """
    built = build(*arguments)
    if isinstance(built, Inert):
        built.state = state
    return built
