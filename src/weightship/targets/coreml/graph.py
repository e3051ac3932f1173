"""Reads an ML Program: its protobuf classes, its blocks and ops, and its tensors.

A model's `spec` holds functions. Each has a block of ops for every opset that it is specialized
for. An op names the earlier results that it reads, and may hold constants, whose bytes are in the
graph or in a weight file.

A weight file has a 64-byte header. Each tensor then has a 64-byte record, which the graph points
at, and which gives the size and offset of its data.
"""

import importlib
import importlib.machinery
import importlib.util
import math
import struct
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from weightship.errors import Error, InputError
from weightship.storage.files import File

Message: TypeAlias = Any  # Generated classes carry no annotations.

_ALIAS = "_weightship_coreml_proto"


def _import_proto(module: str) -> Any:
    """Imports one of coremltools' generated protobuf modules, without importing coremltools.

    Importing coremltools takes seconds, prints warnings, and loads torch and transformers. Its
    protobuf modules need none of that, so they are loaded under another package name.
    """
    if _ALIAS not in sys.modules:
        installed = importlib.util.find_spec("coremltools")
        if installed is None or installed.origin is None:
            raise Error("Core ML packages need coremltools. Run `pip install coremltools`.")
        alias = importlib.machinery.ModuleSpec(_ALIAS, None, is_package=True)
        alias.submodule_search_locations = [str(Path(installed.origin).parent / "proto")]
        sys.modules[_ALIAS] = importlib.util.module_from_spec(alias)
    return importlib.import_module(f"{_ALIAS}.{module}")


Model = _import_proto("Model_pb2").Model
MIL = _import_proto("MIL_pb2")

# The one op that matters for what it does, and not for what it returns.
WRITE_STATE = "write_state"

_RECORD = struct.Struct("<IIQQ40x")
_RECORD_MARKER = 0xDEADBEEF

_WHOLE_BYTES = "BOOL FLOAT16 FLOAT32 FLOAT64 INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64"
_PACKED_BITS = {MIL.INT4: 4} | {getattr(MIL, f"UINT{bits}"): bits for bits in (1, 2, 3, 4, 6)}
_DTYPES = (
    {getattr(MIL, name): np.dtype(name.lower()) for name in _WHOLE_BYTES.split()}
    | {code: np.dtype("int8" if code == MIL.INT4 else "uint8") for code in _PACKED_BITS}
    | {MIL.STRING: np.dtype(str)}
)
_BITS = (
    {code: 8 * dtype.itemsize for code, dtype in _DTYPES.items()}
    | _PACKED_BITS
    | {MIL.BFLOAT16: 16, MIL.FLOAT8E4M3FN: 8, MIL.FLOAT8E5M2: 8}
)


@dataclass(frozen=True)
class Blob:
    """Where a tensor's data lies in a weight file: `size` bytes from the offset `start`."""

    file: File
    start: int
    size: int


def interfaces(spec: Message) -> dict[str, Message]:
    """Maps each function of a Core ML model to the description of its inputs, outputs and states.

    A model that is not multifunction has one, under "main".
    """
    described = {function.name: function for function in spec.description.functions}
    return described or {"main": spec.description}


def blocks(spec: Message) -> Iterator[tuple[str, str, Message]]:
    """Yields (function name, opset, block of ops) for a Core ML model, sorted by name and opset.

    A function has one block for each opset that it is specialized for.
    """
    for name, function in sorted(spec.mlProgram.functions.items()):
        for opset, block in sorted(function.block_specializations.items()):
            yield name, opset, block


def main_block(function: Message) -> Message:
    """Returns the ops that a Core ML function runs: its block for the opset `function.opset`."""
    return function.block_specializations[function.opset]


def nested_operations(operations: Iterable[Message]) -> Iterator[Message]:
    """Yields the ops, each followed by the ops in its branches and loops."""
    for operation in operations:
        yield operation
        for block in operation.blocks:
            yield from nested_operations(block.operations)


def constants(operation: Message) -> Iterator[Message]:
    """Yields the constants inside a Core ML op: its attributes, then its literal arguments.

    Each group is sorted by name.
    """
    for _, value in sorted(operation.attributes.items()):
        yield value
    for _, argument in sorted(operation.inputs.items()):
        yield from (binding.value for binding in argument.arguments if binding.HasField("value"))


def names_read(operation: Message) -> set[str]:
    """Returns the names of the tensors that a Core ML op reads from outside itself.

    That includes those which the ops in its branches and loops read from outside.
    """
    names = {
        binding.name
        for argument in operation.inputs.values()
        for binding in argument.arguments
        if binding.HasField("name")
    }
    for block in operation.blocks:
        names |= free_names(block)
    return names


def free_names(block: Message) -> set[str]:
    """Returns the tensor names that a Core ML block reads or returns before defining them."""
    defined = {variable.name for variable in block.inputs}
    free: set[str] = set()
    for operation in block.operations:
        free |= names_read(operation) - defined
        defined.update(result.name for result in operation.outputs)
    return free | (set(block.outputs) - defined)


def states_written(operation: Message) -> set[str]:
    """Returns the names of the Core ML states (buffers kept between calls) that an op writes.

    Writes inside its branches and loops count too.
    """
    return {
        binding.name
        for inner in nested_operations([operation])
        if inner.type == WRITE_STATE and "input" in inner.inputs
        for binding in inner.inputs["input"].arguments
    }


def live_positions(block: Message, outputs: Iterable[str]) -> set[int]:
    """Returns the indices of the ops in a Core ML block that are needed to compute `outputs`.

    Ops that write a state, and those that they depend on, always count as needed.
    """
    needed = set(outputs)
    live = set()
    for position, operation in reversed(list(enumerate(block.operations))):
        if any(result.name in needed for result in operation.outputs) or states_written(operation):
            live.add(position)
            needed |= names_read(operation)
    return live


def producers(block: Message) -> dict[str, Message]:
    """Maps the name of each tensor that a Core ML block computes to the op that computes it."""
    return {result.name: op for op in block.operations for result in op.outputs}


def dtype_of(value_type: Message) -> np.dtype | None:
    """Returns the NumPy dtype of a Core ML type.

    Integers of under 8 bits give int8 or uint8. Returns None for lists, dictionaries and floats
    that NumPy lacks, such as bfloat16.
    """
    return _DTYPES.get(_tensor_type(value_type).dataType)


def shape_of(value_type: Message) -> tuple[int | None, ...]:
    """Returns the shape of a Core ML type, with None for a size that is only known at run time."""
    return tuple(
        dimension.constant.size if dimension.HasField("constant") else None
        for dimension in _tensor_type(value_type).dimensions
    )


def find_blob(value: Message, weight_files: Mapping[str, File]) -> Blob:
    """Returns the weight file, offset and size of the bytes of the Core ML constant `value`.

    Raises InputError unless the file holds, in full, a tensor of the size that the graph expects.
    """
    file, offset = weight_files[value.blobFileValue.fileName], value.blobFileValue.offset

    def damaged(fault: str) -> InputError:
        """Returns the error for a damaged weight file, with `fault` as the reason."""
        return InputError(
            f"{file.label} is truncated or damaged: {fault}.\nCopy or download it again."
        )

    if offset + _RECORD.size > file.size:
        raise damaged(f"the weight at byte {offset:,} is out of bounds of its {file.size:,} bytes")
    marker, _, size, start = _RECORD.unpack(file.read(offset, _RECORD.size))
    if marker != _RECORD_MARKER:
        raise damaged(f"the graph expects a weight at byte {offset:,}, and none starts there")
    if start + size > file.size:
        raise damaged(
            f"a weight ends at byte {start + size:,}, out of bounds of its {file.size:,} bytes"
        )
    bits = _BITS.get(value.type.tensorType.dataType, 0)
    expected = (math.prod(_fixed_shape(value)) * bits + 7) // 8
    if size != expected:
        raise damaged(f"the weight at byte {offset:,} has {size:,} bytes, not {expected:,}")
    return Blob(file, start, size)


def read_value(value: Message, weight_files: Mapping[str, File]) -> np.ndarray:
    """Reads a Core ML constant as a NumPy array, from the graph itself or from its weight file.

    Raises ValueError if NumPy has no dtype for it.
    """
    dtype, shape = dtype_of(value.type), _fixed_shape(value)
    if dtype is None:
        raise ValueError("it holds a type of value that numpy lacks")
    if value.HasField("blobFileValue"):
        blob = find_blob(value, weight_files)
        content = np.empty(blob.size, np.uint8)
        blob.file.read_into(blob.start, content.data)
    else:
        tensor = value.immediateValue.tensor
        field = tensor.WhichOneof("value")
        if field != "bytes":
            items = list(getattr(tensor, field).values) if field else []
            return np.array(items, dtype).reshape(shape)
        content = np.frombuffer(tensor.bytes.values, np.uint8)
    if bits := _PACKED_BITS.get(value.type.tensorType.dataType):
        return _unpack_integers(content, bits, math.prod(shape), dtype).reshape(shape)
    return content.view(dtype).reshape(shape)


def _tensor_type(value_type: Message) -> Message:
    """Returns the `tensorType` of a Core ML type, or of the type inside it if it is a state's."""
    is_state = value_type.HasField("stateType")
    return (value_type.stateType.wrappedType if is_state else value_type).tensorType


def _fixed_shape(value: Message) -> tuple[int, ...]:
    """Returns a constant's shape, with 0 for a size that is not fixed."""
    return tuple(size or 0 for size in shape_of(value.type))


def _unpack_integers(content: np.ndarray, bits: int, count: int, dtype: np.dtype) -> np.ndarray:
    """Unpacks `count` integers of `bits` bits each, lowest bit first, into a byte each."""
    digits = np.unpackbits(content, bitorder="little")[: count * bits].reshape(count, bits)
    unsigned = np.packbits(digits, axis=1, bitorder="little")
    # Shifting up and down again extends the sign of a signed type.
    return (unsigned << (8 - bits)).view(dtype) >> (8 - bits)
