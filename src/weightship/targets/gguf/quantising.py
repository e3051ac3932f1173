"""Quantises the F16 file, and checks that a file was made from the F16 file.

The result is the file that llama-quantize would write, byte for byte, in memory that does not grow.
llama-quantize holds each tensor whole in float32. So it only chooses the tensors' types here, and
ggml quantises a slab, which is a few rows, at a time.
"""

import ctypes
import functools
import hashlib
import os
import re
import struct
import subprocess
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from weightship.checkpoints.formats.gguf_file import (
    MAGIC,
    Header,
    TensorInfo,
    block_sizes,
    read_header,
)
from weightship.errors import CheckFailed, InputError, listed
from weightship.processes.supervised import start_program
from weightship.progress import Progress
from weightship.release.manifest import Check, FileRecord, passed
from weightship.storage.files import LocalFile
from weightship.targets.gguf.installation import LlamaCpp

FILE_TYPE = "general.file_type"
_QUANTISATION_VERSION = "general.quantization_version"
_VERSION, _UINT32 = 3, 4
# Matches a line of llama-quantize's dry run, such as:
# [   2/ 272] token_embd.weight - [576, 49152, 1, 1], type = f16, size = 54 MiB -> 28 MiB (q8_0)
_PLANNED = re.compile(r"^\[ *\d+/ *\d+\] (\S+) .*?(?:\((\w+)\))?$", re.MULTILINE)

_EXACT_EVERY = 64  # One row in this many is quantised again, and must give the same bytes.

_SLAB_ELEMENTS = 1 << 18
_MAX_THREADS = 32


class Ggml:
    """Calls ggml's own routines for turning rows of floats into quantised blocks and back."""

    def __init__(self, llama_cpp: LlamaCpp) -> None:
        """Loads llama.cpp's libggml-base with ctypes, and declares the signatures that are used."""
        self._library = ctypes.CDLL(str(llama_cpp.library("ggml-base")))
        self._library.ggml_get_type_traits.restype = ctypes.POINTER(_TypeTraits)
        pointer, count = ctypes.c_void_p, ctypes.c_int64
        arguments = (ctypes.c_int, pointer, pointer, count, count, count, pointer)
        self._library.ggml_quantize_chunk.argtypes = arguments

    def dequantise(self, content: bytes, tensor: TensorInfo) -> np.ndarray:
        """Decodes `content`, the bytes of whole rows of a GGUF `tensor`, to a float32 matrix."""
        values = np.empty((len(content) // tensor.row_bytes, tensor.width), np.float32)
        traits = self._library.ggml_get_type_traits(_type_number(tensor.type)).contents
        traits.to_float(content, values.ctypes.data, values.size)
        return values

    def quantise(self, values: np.ndarray, tensor_type: str) -> bytes:
        """Quantises a matrix to the bytes of the GGUF type `tensor_type`, such as Q4_K.

        A row's bytes depend on no other row, so a tensor can be quantised a few rows at a time.
        """
        block, size = block_sizes(tensor_type)
        values = np.ascontiguousarray(values, np.float32)
        blocks = np.empty(values.size // block * size, np.uint8)
        self._library.ggml_quantize_chunk(
            _type_number(tensor_type),
            values.ctypes.data,
            blocks.ctypes.data,
            0,
            *values.shape,
            None,
        )
        return blocks.tobytes()


def quantise(llama_cpp: LlamaCpp, f16: Path, outputs: Mapping[str, Path]) -> dict[str, FileRecord]:
    """Quantises the GGUF file `f16` to each path in `outputs`, and returns their sizes and hashes.

    Both `outputs` and the result are keyed by file type, such as Q4_K_M.
    """
    source, records = read_header(LocalFile(f16)), {}
    for file_type, path in outputs.items():
        tensors = _plan_tensors(llama_cpp, source, file_type)
        progress = Progress(f"Quantising to {file_type}", sum(t.nbytes for t in tensors.values()))
        digest = hashlib.sha256()
        with path.open("wb") as file:
            for content in _file_contents(Ggml(llama_cpp), source, file_type, tensors):
                digest.update(content)
                progress(file.write(content))
            file.flush()
            os.fsync(file.fileno())
            records[file_type] = FileRecord(size=file.tell(), sha256=digest.hexdigest())
    return records


def check_ties(llama_cpp: LlamaCpp, files: Mapping[str, Path]) -> list[Check]:
    """Checks that each GGUF file, given by its type, was made from the F16 file among them."""
    others = (file_type for file_type in files if file_type != "F16")
    return [check_matches_f16(llama_cpp, files["F16"], files[each], each) for each in others]


def check_matches_f16(llama_cpp: LlamaCpp, f16: Path, path: Path, file_type: str) -> Check:
    """Checks that the GGUF file at `path` holds the metadata and weights of `f16`, in `file_type`.

    Being near the F16 weights is not enough, since a missing LoRA update changes weights and logits
    less than quantising does. So sampled rows of each quantised tensor must also be exactly what
    quantising the F16 rows gives. BF16 values must be within rounding. Raises CheckFailed with the
    entries and tensors that differ.
    """
    source, found = read_header(LocalFile(f16)), read_header(LocalFile(path))
    keys = (source.entries.keys() | found.entries.keys()) - {FILE_TYPE}
    faults = [
        f"metadata: {k}" for k in sorted(keys) if source.entries.get(k) != found.entries.get(k)
    ]
    shapes = [{(n, _ggml_shape(t.shape)) for n, t in h.tensors.items()} for h in (source, found)]
    faults += sorted({f"missing, extra or reshaped: {name}" for name, _ in shapes[0] ^ shapes[1]})
    if not faults:
        ggml = Ggml(llama_cpp)
        with _thread_pool() as pool:
            for name, tensor in found.tensors.items():
                starts = slab_starts(tensor)
                compare = functools.partial(
                    _is_slab_from_source, ggml, source, found, name, starts.step
                )
                if not all(pool.map(compare, starts)):
                    faults.append(f"values: {name}")
    if faults:
        raise CheckFailed(f"{path.name} was not made from the proven F16 file:{listed(faults)}")
    how = (
        "every value within rounding"
        if file_type == "BF16"
        else f"every row near its source, and one in {_EXACT_EVERY} requantised to the same bytes"
    )
    return passed(
        f"gguf {file_type} tied to F16",
        f"the same metadata and {len(found.tensors)} tensors; {how}",
    )


def slab_starts(tensor: TensorInfo) -> range:
    """Splits a GGUF tensor's rows into slabs of about 2**18 elements, and returns their first rows.

    The range's step is the number of rows in a slab.
    """
    return range(0, tensor.rows, max(_SLAB_ELEMENTS // tensor.width, 1))


def _plan_tensors(llama_cpp: LlamaCpp, source: Header, file_type: str) -> dict[str, TensorInfo]:
    """Asks llama-quantize, in a dry run, which type each tensor of `source` gets in `file_type`.

    `source` is the F16 GGUF file. Returns each tensor's shape, type and offset from the start of
    the new file's data, in the order in which to write them. Raises InputError if llama-quantize
    refuses the model.
    """
    command = (str(llama_cpp.quantize), "--dry-run", source.file.label, file_type)
    with start_program(command, stdout=subprocess.DEVNULL) as child:
        status, log = child.wait(), child.output()
    planned = dict(_PLANNED.findall(log))
    if status or planned.keys() != source.tensors.keys():
        errors = [line for line in log.splitlines() if "failed" in line or "error" in line]
        reason = errors[0] if errors else "its --dry-run does not list every tensor"
        raise InputError(f"llama-quantize cannot make {file_type} of this model: {reason}")
    tensors, offset = {}, 0
    for name, chosen in planned.items():
        before = source.tensors[name]
        tensors[name] = TensorInfo(before.shape, chosen.upper() or before.type, offset)
        offset += tensors[name].nbytes + -tensors[name].nbytes % source.alignment
    return tensors


def _file_contents(
    ggml: Ggml, source: Header, file_type: str, tensors: Mapping[str, TensorInfo]
) -> Iterator[bytes]:
    """Yields, piece by piece, the bytes of the F16 GGUF file `source` quantised to `file_type`.

    `tensors` gives each tensor's new type. They are quantised a few rows at a time, on several
    threads.
    """

    def slab(name: str, height: int, first: int) -> bytes:
        """Returns `height` rows of tensor `name`, from row `first`, as bytes of its new type."""
        content, before = source.read_rows(name, first, height), source.tensors[name]
        if tensors[name].type == before.type:
            return content
        return ggml.quantise(ggml.dequantise(content, before), tensors[name].type)

    header = b"".join(_header_contents(source, file_type, tensors))
    yield header + bytes(-len(header) % source.alignment)
    with _thread_pool() as pool:
        for name, tensor in tensors.items():
            starts = slab_starts(tensor)
            yield from pool.map(functools.partial(slab, name, starts.step), starts)
            yield bytes(-tensor.nbytes % source.alignment)


def _header_contents(
    source: Header, file_type: str, tensors: Mapping[str, TensorInfo]
) -> Iterator[bytes]:
    """Yields the header bytes for a copy of the GGUF file `source`, quantised to `file_type`.

    The header holds `source`'s metadata, and then the shapes, types and offsets in `tensors`. The
    quantisation version and the file type end the metadata, as they do from llama-quantize.
    """
    import gguf

    entries = {key: entry for key, entry in source.entries.items() if key != FILE_TYPE}
    entries[_QUANTISATION_VERSION] = entries.pop(_QUANTISATION_VERSION)
    number = gguf.LlamaFileType[f"MOSTLY_{file_type}"]
    entries[FILE_TYPE] = _encode_string(FILE_TYPE) + struct.pack("<II", _UINT32, number)
    yield MAGIC + struct.pack("<IQQ", _VERSION, len(tensors), len(entries))
    yield from entries.values()
    for name, tensor in tensors.items():
        sizes = _ggml_shape(tensor.shape)[::-1]
        layout = (len(sizes), *sizes, _type_number(tensor.type), tensor.offset)
        yield _encode_string(name) + struct.pack(f"<I{len(sizes)}QIQ", *layout)


def _ggml_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the shape without its leading dimensions of one, which ggml does not count."""
    return _ggml_shape(shape[1:]) if shape[0] == 1 and shape[1:] else shape


def _encode_string(text: str) -> bytes:
    """Encodes a string as GGUF does: its length in 64 bits, then its UTF-8 bytes."""
    return struct.pack("<Q", len(text.encode())) + text.encode()


def _is_slab_from_source(
    ggml: Ggml, source: Header, found: Header, name: str, height: int, first: int
) -> bool:
    """Tells whether some rows of tensor `name` in the GGUF file `found` were made from `source`'s.

    `source` is the F16 file, and `height` rows from row `first` are compared. Rows that kept their
    type must be equal, and BF16 rows within rounding. Of quantised rows, every 64th and any with an
    unusually large error must be exactly what quantising the F16 row gives.
    """
    before, after = source.tensors[name], found.tensors[name]
    original, content = source.read_rows(name, first, height), found.read_rows(name, first, height)
    if before.type == after.type or before.type != "F16" or after.type == "F32":
        return original == content
    expected, values = ggml.dequantise(original, before), ggml.dequantise(content, after)
    values -= expected
    if after.type == "BF16":  # Both are rounded from the saved model: to 8 bits, and to 11.
        return bool((np.abs(values) <= (2**-8 + 2**-10) * np.abs(expected) + 2**-24).all())
    block, size = block_sizes(after.type)
    # A correct row is usually off by half of this. One that is further off must requantise exactly.
    usual = 4 * 2 ** -(8 * size / block)
    exact = ~(_squared_norms(values) <= usual**2 * _squared_norms(expected))
    exact[-first % _EXACT_EVERY :: _EXACT_EVERY] = True
    rows = np.frombuffer(content, np.uint8).reshape(len(expected), -1)
    return not exact.any() or ggml.quantise(expected[exact], after.type) == rows[exact].tobytes()


def _squared_norms(rows: np.ndarray) -> np.ndarray:
    """Returns the sum of the squares in each row."""
    return np.einsum("ij,ij->i", rows, rows)


class _TypeTraits(ctypes.Structure):
    """The first fields of ggml's `ggml_type_traits`, as far as the routine that dequantises."""

    _fields_ = (
        ("type_name", ctypes.c_char_p),
        ("blck_size", ctypes.c_int64),
        ("blck_size_interleave", ctypes.c_int64),
        ("type_size", ctypes.c_size_t),
        ("is_quantized", ctypes.c_bool),
        ("to_float", ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_int64)),
    )


def _type_number(tensor_type: str) -> int:
    """Returns ggml's number for a tensor type, such as Q4_K."""
    import gguf

    return int(gguf.GGMLQuantizationType[tensor_type])


def _thread_pool() -> ThreadPoolExecutor:
    """Returns a pool with a thread for each CPU, up to 32."""
    return ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS))
