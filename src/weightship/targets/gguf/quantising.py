"""Quantises the F16 file, to all the released types in one pass.

The result is the file that llama-quantize would write, byte for byte, in memory that does not grow.
llama-quantize holds each tensor whole in float32. So it only chooses the tensors' types here, and
they are quantised a slab at a time.
"""

import contextlib
import re
import subprocess
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from weightship.checkpoints.formats.gguf_file import Header, TensorInfo, read_header
from weightship.errors import InputError
from weightship.processes.supervised import start_program
from weightship.storage.file_writer import FileWriter, WrittenFile
from weightship.storage.files import LocalFile
from weightship.targets.gguf.ggml import Ggml, quantise_q8_0
from weightship.targets.gguf.headers import encode_header, encode_number
from weightship.targets.gguf.installation import LlamaCpp
from weightship.targets.gguf.slabs import Slab, map_slabs

FILE_TYPE = "general.file_type"
_QUANTISATION_VERSION = "general.quantization_version"
# Matches a line of llama-quantize's dry run, such as:
# [   2/ 272] token_embd.weight - [576, 49152, 1, 1], type = f16, size = 54 MiB -> 28 MiB (q8_0)
_PLANNED = re.compile(r"^\[ *\d+/ *\d+\] (\S+) .*?(?:\((\w+)\))?$", re.MULTILINE)


def quantise(llama_cpp: LlamaCpp, f16: Path, outputs: Mapping[str, Path]) -> dict[str, WrittenFile]:
    """Quantises the GGUF file `f16` to each path in `outputs`, and returns their sizes and hashes.

    Both `outputs` and the result are keyed by file type, such as Q4_K_M.
    """
    source, ggml = read_header(LocalFile(f16)), Ggml(llama_cpp)
    plans = {file_type: _plan_tensors(llama_cpp, source, file_type) for file_type in outputs}
    names = next(iter(plans.values()))  # llama-quantize has one order for all types.

    def in_each_type(slab: Slab) -> dict[str, np.ndarray]:
        """Returns a slab's bytes by tensor type, so that files which share one share the work."""
        before, rows = source.tensors[slab.name], slab.read(source)
        made = {before.type: rows}
        if wanted := {plan[slab.name].type for plan in plans.values()} - {before.type}:
            values = (
                rows.view(np.float32) if before.type == "F32" else ggml.dequantise(rows, before)
            )
            for each in wanted:
                is_quick = (before.type, each) == ("F16", "Q8_0")
                made[each] = (
                    quantise_q8_0(rows, values) if is_quick else ggml.quantise(values, each)
                )
        return made

    with contextlib.ExitStack() as stack:
        writers = {}
        for file_type, path in outputs.items():
            file = stack.enter_context(path.open("wb", buffering=0))
            writers[file_type] = stack.enter_context(FileWriter(file, keep_cached=True))
            header = encode_header(
                _entries_of(source, file_type), plans[file_type], source.alignment
            )
            writers[file_type].write(memoryview(header))
        doing = f"Quantising to {', '.join(outputs)}"
        for slab, made in map_slabs(in_each_type, source, names, doing):
            for file_type, writer in writers.items():
                tensor = plans[file_type][slab.name]
                writer.write(made[tensor.type].data)
                if slab.last == tensor.rows and (padding := -tensor.nbytes % source.alignment):
                    writer.write(memoryview(bytes(padding)))
        return {file_type: writer.finish() for file_type, writer in writers.items()}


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


def _entries_of(source: Header, file_type: str) -> dict[str, bytes]:
    """Returns the metadata for a copy of the GGUF file `source`, quantised to `file_type`.

    The quantisation version and the file type come last, as they do from llama-quantize.
    """
    import gguf

    entries = {key: entry for key, entry in source.entries.items() if key != FILE_TYPE}
    entries[_QUANTISATION_VERSION] = entries.pop(_QUANTISATION_VERSION)
    number = gguf.LlamaFileType[f"MOSTLY_{file_type}"]
    entries[FILE_TYPE] = encode_number(FILE_TYPE, number)
    return entries
