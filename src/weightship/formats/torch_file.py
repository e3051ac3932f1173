"""Files written by `torch.save`, in the zip layout or the one before it.

`torch.load` either runs pickled code or refuses a file with any unknown object in it. This
reader skips such objects, and gives each tensor as a place in the file.
"""

import struct
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any

from weightship.errors import InputError, first_line
from weightship.formats.pickles import read_pickle
from weightship.formats.safetensors_file import MAX_RANK
from weightship.storage.files import File
from weightship.tensors.dtypes import DTYPES
from weightship.tensors.lazy import Stored, Tensor
from weightship.tensors.views import is_contiguous, span, window

_ZIP_MAGIC = b"PK\x03\x04"
_LEGACY_MAGIC = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
_STORAGE_DTYPES = {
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
} | {f"torch.{name}": name for name in DTYPES}

# Finds a storage's bytes in the file by its key, as (offset, size).
_Finder = Callable[[str], tuple[int, int]]


@dataclass(frozen=True)
class _Storage:
    key: str
    dtype: str
    numel: int


def is_torch_file(file: File) -> bool:
    start = file.read(0, 32)
    return start.startswith(_ZIP_MAGIC) or _LEGACY_MAGIC in start


def read_torch_file(file: File) -> Any:
    """Returns what was saved, with lazy tensors for tensors and `Inert` for unknown objects."""
    stream = file.stream()
    try:
        if file.read(0, 4) == _ZIP_MAGIC:
            return _read_zip(file, stream)
        return _read_legacy(file, stream)
    except (zipfile.BadZipFile, struct.error, OSError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{file.label} ({file.size:,} bytes) is truncated or damaged: {first_line(error)}.\n"
            "Copy it again, or wait until its writer has finished."
        ) from error


def _read_zip(file: File, stream: IO[bytes]) -> Any:
    archive = zipfile.ZipFile(stream)
    members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
    if "data.pkl" not in members or "constants.pkl" in members:
        raise InputError(f"{file.label} is a zip archive, but not one that torch.save wrote.")

    def find(name: str) -> tuple[int, int]:
        info = members[name]
        if info.compress_type != zipfile.ZIP_STORED:
            raise InputError(f"{file.label} was recompressed. Save it again with torch.save.")
        name_size, extra_size = struct.unpack("<HH", file.read(info.header_offset + 26, 4))
        return info.header_offset + 30 + name_size + extra_size, info.file_size

    if "byteorder" in members and file.read(find("byteorder")[0], 3) == b"big":
        raise InputError(f"{file.label} is big-endian. Load and save it on this kind of machine.")
    stream.seek(find("data.pkl")[0])
    return _unpickle(file, stream, lambda key: find(f"data/{key}"))


def _read_legacy(file: File, stream: IO[bytes]) -> Any:
    for _ in ("magic number", "protocol version", "system information"):
        read_pickle(stream, file.label)
    start = stream.tell()
    # The storages follow the pickle, so a first pass has to learn their sizes.
    storages: dict[str, _Storage] = {}
    read_pickle(
        stream, file.label, _STORAGE_DTYPES, lambda pid: storages.update({pid[2]: _storage(pid)})
    )
    keys = read_pickle(stream, file.label)
    if not isinstance(keys, list) or sorted(map(str, keys)) != sorted(map(str, storages)):
        raise ValueError("its list of storages is wrong")
    places = {}
    offset = stream.tell()
    for storage in (storages[key] for key in keys):
        size = storage.numel * DTYPES[storage.dtype].size
        places[storage.key] = (offset + 8, size)
        offset += 8 + size
    stream.seek(start)
    return _unpickle(file, stream, places.__getitem__)


def _storage(pid: Any) -> _Storage:
    _, dtype, key, _device, numel = pid[:5]
    if not (isinstance(key, str) and isinstance(numel, int) and numel >= 0):
        raise ValueError("a storage has no key or size")
    if dtype not in DTYPES:
        raise ValueError(f"the storage type {getattr(dtype, 'origin', '?')} is not supported")
    return _Storage(key, dtype, numel)


def _unpickle(file: File, stream: IO[bytes], find: _Finder) -> Any:
    def tensor(storage: _Storage, offset: int, shape: Any, strides: Any, *rest: Any) -> Tensor:
        # The third version of torch's function names the dtype after two autograd arguments.
        dtype = rest[2] if len(rest) > 2 and isinstance(rest[2], str) else storage.dtype
        shape, strides = tuple(shape), tuple(strides)
        numbers = (offset, *shape, *strides)
        if len(shape) > MAX_RANK or not all(type(n) is int and 0 <= n < 2**48 for n in numbers):
            raise ValueError("a tensor's shape makes no sense")
        start, size = find(storage.key)
        item, length = DTYPES[dtype].size, span(shape, strides)
        if length and ((offset + length) * item > size or start + size > file.size):
            raise ValueError("a tensor lies outside its storage")
        if is_contiguous(shape, strides):
            return Stored(shape, dtype, file, start + offset * item)
        view = window(Stored((length,), dtype, file, start + offset * item), shape, 0, strides)
        if view.nbytes > max(file.size, 1 << 28):
            raise ValueError("a tensor is expanded far beyond the size of the file")
        return view

    builders = _STORAGE_DTYPES | {
        "torch._utils._rebuild_tensor": tensor,
        "torch._utils._rebuild_tensor_v2": tensor,
        "torch._utils._rebuild_tensor_v3": tensor,
        "torch._utils._rebuild_parameter": lambda data, *_: data,
        "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
        "torch._tensor._rebuild_from_type_v2": lambda build, _type, args, _state: build(*args),
    }
    return read_pickle(stream, file.label, builders, _storage)
