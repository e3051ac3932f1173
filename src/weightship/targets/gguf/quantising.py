"""Writes the file that llama-quantize would, byte for byte, in memory that does not grow.

llama-quantize holds each tensor whole in float32. So it only chooses the tensors' types here, and
ggml quantises a few rows at a time.
"""

import functools
import hashlib
import os
import re
import struct
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path

from weightship.checkpoints.formats.gguf_file import MAGIC, Header, TensorInfo, read_header
from weightship.errors import InputError
from weightship.processes.supervised import start_program
from weightship.progress import Progress
from weightship.release.manifest import FileRecord
from weightship.storage.files import LocalFile
from weightship.targets.gguf.ggml import Ggml, slabs, type_number, workers
from weightship.targets.gguf.installation import LlamaCpp

FILE_TYPE = "general.file_type"
_QUANTISATION_VERSION = "general.quantization_version"
_VERSION, _UINT32 = 3, 4
# [   2/ 272] token_embd.weight - [576, 49152, 1, 1], type = f16, size = 54 MiB -> 28 MiB (q8_0)
_PLANNED = re.compile(r"^\[ *\d+/ *\d+\] (\S+) .*?(?:\((\w+)\))?$", re.MULTILINE)


def quantise(llama_cpp: LlamaCpp, f16: Path, outputs: Mapping[str, Path]) -> dict[str, FileRecord]:
    """Both `outputs` and the result are by type."""
    source, records = read_header(LocalFile(f16)), {}
    for file_type, path in outputs.items():
        tensors = _chosen_types(llama_cpp, source, file_type)
        progress = Progress(f"Quantising to {file_type}", sum(t.nbytes for t in tensors.values()))
        digest = hashlib.sha256()
        with path.open("wb") as file:
            for content in _contents(Ggml(llama_cpp), source, file_type, tensors):
                digest.update(content)
                progress(file.write(content))
            file.flush()
            os.fsync(file.fileno())
            records[file_type] = FileRecord(size=file.tell(), sha256=digest.hexdigest())
    return records


def _chosen_types(llama_cpp: LlamaCpp, source: Header, file_type: str) -> dict[str, TensorInfo]:
    """In the order of the file, with offsets from the start of its data."""
    command = (str(llama_cpp.quantize), "--dry-run", source.file.label, file_type)
    with start_program(command, stdout=subprocess.DEVNULL) as child:
        status, log = child.wait(), child.output()
    planned = dict(_PLANNED.findall(log))
    if status or planned.keys() != source.tensors.keys():
        said = [line for line in log.splitlines() if "failed" in line or "error" in line]
        reason = said[0] if said else "its --dry-run does not list every tensor"
        raise InputError(f"llama-quantize cannot make {file_type} of this model: {reason}")
    tensors, offset = {}, 0
    for name, chosen in planned.items():
        before = source.tensors[name]
        tensors[name] = TensorInfo(before.shape, chosen.upper() or before.type, offset)
        offset += tensors[name].nbytes + -tensors[name].nbytes % source.alignment
    return tensors


def _contents(
    ggml: Ggml, source: Header, file_type: str, tensors: Mapping[str, TensorInfo]
) -> Iterator[bytes]:
    def slab(name: str, height: int, first: int) -> bytes:
        content, before = source.read_rows(name, first, height), source.tensors[name]
        if tensors[name].type == before.type:
            return content
        return ggml.quantise(ggml.dequantise(content, before), tensors[name].type)

    header = b"".join(_header(source, file_type, tensors))
    yield header + bytes(-len(header) % source.alignment)
    with workers() as pool:
        for name, tensor in tensors.items():
            firsts = slabs(tensor)
            yield from pool.map(functools.partial(slab, name, firsts.step), firsts)
            yield bytes(-tensor.nbytes % source.alignment)


def _header(source: Header, file_type: str, tensors: Mapping[str, TensorInfo]) -> Iterator[bytes]:
    import gguf

    entries = {key: entry for key, entry in source.entries.items() if key != FILE_TYPE}
    entries[_QUANTISATION_VERSION] = entries.pop(_QUANTISATION_VERSION)
    number = gguf.LlamaFileType[f"MOSTLY_{file_type}"]
    entries[FILE_TYPE] = _text(FILE_TYPE) + struct.pack("<II", _UINT32, number)
    yield MAGIC + struct.pack("<IQQ", _VERSION, len(tensors), len(entries))
    yield from entries.values()
    for name, tensor in tensors.items():
        sizes = significant(tensor.shape)[::-1]
        layout = (len(sizes), *sizes, type_number(tensor.type), tensor.offset)
        yield _text(name) + struct.pack(f"<I{len(sizes)}QIQ", *layout)


def significant(shape: tuple[int, ...]) -> tuple[int, ...]:
    """ggml does not count leading dimensions of one."""
    return significant(shape[1:]) if shape[0] == 1 and shape[1:] else shape


def _text(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()
