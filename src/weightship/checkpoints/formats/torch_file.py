"""Files written by `torch.save`, in the zip layout or the one before it.

`torch.load` either runs pickled code or refuses a file with any unknown object in it. This
reader skips such objects, and gives each tensor as a place in the file.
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
from weightship.tensors.lazy import Member, Stored, Tensor
from weightship.tensors.views import is_contiguous, span, window

MAX_EXPANDED_BYTES = 256 << 20
DTYPE_BUILDERS = {f"torch.{name}": name for name in DTYPES}

_DAMAGE = (zipfile.BadZipFile, struct.error, OSError, ValueError, OverflowError, RuntimeError)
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
_OTHER_TENSORS = {
    "_rebuild_meta_tensor_no_storage": "on the meta device, with no values",
    "_rebuild_sparse_tensor": "sparse",
    "_rebuild_nested_tensor": "nested",
    "_rebuild_qtensor": "quantised by torch.ao",
    "_rebuild_wrapper_subclass": "a tensor subclass, such as one rank's DTensor or torchao's",
    "_rebuild_device_tensor_from_numpy": "stored as a NumPy array",
    "ShardedTensor": "one rank's part of a ShardedTensor",
}

# Finds a storage's bytes in the file by its key, as (offset, size, CRC-32 or 0).
_Finder = Callable[[str], tuple[int, int, int]]


@dataclass(frozen=True)
class Unreadable:
    """A tensor that cannot be read. That is an error only if it is among the weights."""

    reason: str


@dataclass(frozen=True)
class _Storage:
    key: str
    dtype: str | type[Inert]
    numel: int


def is_torch_file(file: File) -> bool:
    start = file.read(0, 32)
    return start.startswith(_ZIP_MAGIC) or _LEGACY_MAGIC in start


def name_when_saved(file: File) -> str | None:
    """The stem of the path that `torch.save` was given, which the zip layout records."""
    start = file.read(0, 300)
    if not start.startswith(_ZIP_MAGIC):
        return None
    return start[30:].partition(b"/")[0].decode(errors="replace")


def as_tensor(value: Any) -> Tensor | Unreadable | None:
    """What a value from a torch file is as a tensor, if it is one."""
    if isinstance(value, Inert):
        reason = _OTHER_TENSORS.get(value.origin.rpartition(".")[2])
        return Unreadable(reason) if reason else None
    return value if isinstance(value, Tensor | Unreadable) else None


def read_torch_file(file: File, start: int = 0, size: int | None = None) -> Any:
    """Returns what was saved, with lazy tensors for tensors and `Inert` for unknown objects.

    `start` and `size` say where it lies, in a file that holds several end to end.
    """
    part = _Part(file, start, file.size if size is None else size)
    try:
        return _read_zip(part) if part.read(0, 4) == _ZIP_MAGIC else _read_legacy(part)
    except _DAMAGE as error:
        raise InputError(
            f"{file.label} ({file.size:,} bytes) is truncated or damaged: {first_line(error)}.\n"
            "Copy it again, or wait until its writer has finished."
        ) from error


class _Part(File):
    def __init__(self, whole: File, start: int, size: int) -> None:
        self.whole, self.start = whole, start
        self.label, self.size = whole.label, size

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.whole.read_into(self.start + offset, buffer)

    def check_unchanged(self) -> None:
        self.whole.check_unchanged()


def _read_zip(file: _Part) -> Any:
    archive = zipfile.ZipFile(file.stream())
    members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
    if "data.pkl" not in members or "constants.pkl" in members:
        raise InputError(
            f"{file.label} is a zip archive, but not one that torch.save wrote.\n"
            "Unpack it; or, for a TorchScript model, save its `state_dict()`."
        )

    @functools.cache
    def find(name: str) -> tuple[int, int, int]:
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


def _read_legacy(file: _Part) -> Any:
    stream = file.stream()
    for _ in ("magic number", "protocol version", "system information"):
        read_pickle(stream, file.label)
    start = stream.tell()

    # The storages follow the pickle, so a first pass has to learn their sizes.
    storages: dict[str, _Storage] = {}

    def note(pid: Any) -> Any:
        if isinstance(found := _persistent(pid), _Storage):
            storages[found.key] = found
        return found

    read_pickle(stream, file.label, _STORAGE_DTYPES, note)
    keys = read_pickle(stream, file.label)
    are_names = isinstance(keys, list) and all(isinstance(key, str) for key in keys)
    if not are_names or sorted(keys) != sorted(storages):
        raise ValueError("its list of storages is wrong")
    places = {}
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
        places[storage.key] = (offset + 8, size, 0)
        offset += 8 + size
    if offset > file.size:
        raise ValueError(f"its tensors need {offset:,} bytes")
    stream.seek(start)
    return _unpickle(file, stream, places.__getitem__)


def _persistent(pid: Any) -> Any:
    if pid[0] == "module":  # The old layout records the source of each nn.Module class.
        return pid[1]
    _, dtype, key, _device, numel, *view = pid
    if not (isinstance(key, str) and is_shape((numel,))) or any(view):
        raise ValueError("a storage has no key or size")
    if dtype not in DTYPES and not isinstance(dtype, type):
        raise ValueError("a storage has no type")
    return _Storage(key, dtype, numel)


def _unpickle(file: _Part, stream: IO[bytes], find: _Finder) -> Any:
    def tensor(
        storage: _Storage, offset: int, shape: Any, strides: Any, dtype: Any, flags: Any = None
    ) -> Tensor | Unreadable:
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
        member = Member(file.start + start, size, crc) if crc and length else None
        start += file.start + offset * item
        if is_contiguous(shape, strides):
            return Stored(shape, dtype, file.whole, start, member)
        view = window(Stored((length,), dtype, file.whole, start, member), shape, 0, strides)
        if view.nbytes > max(file.size, MAX_EXPANDED_BYTES):
            return Unreadable("expanded far beyond the size of the file")
        return view

    # Each takes a storage, an offset, a shape and strides, then two arguments for autograd.
    def typed_by_storage(*given: Any) -> Tensor | Unreadable:
        return tensor(*given[:4], given[0].dtype, *given[6:])  # type: ignore[call-arg]

    builders: dict[str, Any] = {
        **_STORAGE_DTYPES,
        "torch._utils._rebuild_tensor": typed_by_storage,
        "torch._utils._rebuild_tensor_v2": typed_by_storage,
        "torch._utils._rebuild_tensor_v3": lambda *given: tensor(*given[:4], *given[6:]),
        "torch._utils._rebuild_parameter": lambda data, *_: data,
        "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
        "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda data, *_: data,
        "torch._tensor._rebuild_from_type_v2": _with_state,
    }
    return read_pickle(stream, file.label, builders, _persistent)


def _with_state(build: Callable[..., Any], _type: Any, arguments: Any, state: Any) -> Any:
    """A DTensor's state holds this rank's part of it."""
    built = build(*arguments)
    if isinstance(built, Inert):
        built.state = state
    return built
