"""Evaluates an ML Program with NumPy, op by op, and makes inputs to evaluate it on.

Arithmetic is done in float32, and each result is rounded to the type that the graph declares, so
float16 overflows as it would on a device. This shows what a graph means, not what a given chip
computes. A weight is read when an op needs it, and dropped afterwards.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from weightship.errors import Error, first_line
from weightship.targets.coreml import graph
from weightship.targets.coreml.graph import Message, dtype_of, read_value, shape_of
from weightship.targets.coreml.ops import apply_op, is_variadic
from weightship.targets.coreml.package import Package

MAX_ELEMENTS = 1 << 30
_ONLY_MOVE_VALUES = ("transpose", "reshape", "expand_dims", "squeeze", "split", "concat", "select")

Tensors = dict[str, np.ndarray]

MAX_INPUT_ELEMENTS = 1 << 27
_MEL_SIZES = (40, 64, 80, 128)
_SHORTEST_WAVEFORM = 1600  # 0.1 s at 16 kHz: less may hold no frame to normalise by.

_BLOCK = 1 << 16
_EXPONENT_BITS = np.int32(0x7F800000)
_SMALLEST_NORMAL = np.float32(2.0**-14).view(np.int32)
_OVERFLOWS = 65520  # Halfway from the largest float16 to the next power of two.


class CannotEvaluate(Exception):
    """The graph may well be sound, but its values cannot be computed here."""


def evaluate(
    package: Package, function_name: str, feeds: Sequence[Tensors], outputs: Sequence[str] = ()
) -> list[Tensors]:
    """Runs one function of a Core ML package with NumPy, on each set of named inputs in `feeds`.

    Returns a dict of outputs for each set. `outputs` names those to compute; by default, all. Each
    op is applied to all sets before the next, so that its weights are read once for all. Raises
    CannotEvaluate if the graph cannot be computed here, as with an unsupported op or type.
    """
    function = package.spec.mlProgram.functions[function_name]
    block = graph.main_block(function)
    outputs = outputs or block.outputs
    operations = [block.operations[at] for at in sorted(graph.live_positions(block, outputs))]
    stored = {r.name: op for op in operations if op.type.startswith("const") for r in op.outputs}
    steps = [op for op in operations if not op.type.startswith("const")]
    last_use = {name: step for step, op in enumerate(steps) for name in graph.names_read(op)}

    def load_constants(names: set[str]) -> Tensors:
        """Loads those tensors in `names` that are constants of the Core ML graph."""
        loaded: Tensors = {}
        for name in names & stored.keys():
            known = load_constants(graph.names_read(stored[name]))
            loaded |= _run_operation(stored[name], known, package, function.opset)
        return loaded

    with np.errstate(all="ignore"):  # An overflow shows in the results.
        cases = [
            {v.name: _cast_to_declared_type(feed[v.name], v.type) for v in function.inputs}
            for feed in feeds
        ]
        for step, operation in enumerate(steps):
            read = graph.names_read(operation)
            weights = load_constants(read)
            for known in cases:
                known |= _run_operation(operation, known | weights, package, function.opset)
                for name in read:
                    if last_use[name] == step and name not in outputs:
                        known.pop(name, None)
        fixed = load_constants(set(outputs))
    return [{name: (known | fixed)[name] for name in outputs} for known in cases]


def probe_inputs(spec: Message, function_name: str) -> dict[str, Tensors]:
    """Returns seeded random test inputs for a function of a Core ML speech model.

    There are three sets: in "full" the audio or features fill the input, in "padded" about three
    fifths of it, and in "shortest" very little. The inputs' roles are guessed. The audio or
    features are the first float input of several dimensions, and their length goes into the first
    one-element input with "len" in its name. Masks cover that length, and states start at zero.

    Raises CannotEvaluate if an input cannot be made.
    """
    variables = spec.mlProgram.functions[function_name].inputs
    described = {f.name: f.type for f in graph.interfaces(spec)[function_name].input}
    probes = {}
    for case in ("full", "padded", "shortest"):
        random = np.random.default_rng(0)
        feed = {
            v.name: _zero_input(v, described.get(v.name), case == "shortest") for v in variables
        }
        fed = {name: feed[name] for name in described if name in feed}
        floats = [n for n, x in fed.items() if x.dtype.kind == "f" and "mask" not in n.lower()]
        for name in floats:
            fed[name][...] = 0.3 * random.standard_normal(fed[name].shape, np.float32)
        signals = sorted((fed[n] for n in floats if fed[n].size > 1), key=lambda x: x.ndim < 2)
        if signals:
            _shorten_signal(signals[0], case, fed)
        probes[case] = feed
    return probes


def round_to_float16(values: np.ndarray) -> np.ndarray:
    """Returns the nearest float16 to each value, ties to even, in a float32 array.

    A zero loses its sign. NumPy converts to and from float16 one element at a time, which takes
    longer than a model's matrix products. This gives the same numbers by whole-array arithmetic, a
    cache-sized block at a time.
    """
    flat = np.ravel(values).astype(np.float32, copy=False)
    result = np.empty_like(flat)
    for start in range(0, flat.size, _BLOCK):
        block, target = flat[start : start + _BLOCK], result[start : start + _BLOCK]
        if not _is_in_float16_range(block):
            target[...] = block.astype(np.float16)
            continue
        # Adding a number 2**13 times as large pushes out the 13 bits that float16 lacks.
        large = np.maximum(block.view(np.int32) & _EXPONENT_BITS, _SMALLEST_NORMAL).view(np.float32)
        large *= 1.5 * 2**13
        np.add(block, large, out=target)
        target -= large
    return result.reshape(values.shape)


def widen_float16(values: np.ndarray) -> np.ndarray:
    """Returns a float16 array as float32, and any other array as it is.

    It converts by bit arithmetic on many elements at once, because NumPy's `astype` is slow here.
    """
    if values.dtype != np.float16:
        return values
    flat = np.ravel(values)
    result = np.empty(flat.size, np.float32)
    for start in range(0, flat.size, _BLOCK):
        block, target = flat[start : start + _BLOCK], result[start : start + _BLOCK]
        # Move the fields into place, clear the copies of the sign, and correct the exponent's bias.
        bits = target.view(np.int32)
        bits[...] = block.view(np.int16)
        bits <<= 13
        bits &= ~0x70000000
        target *= 2.0**112
        if not _is_in_float16_range(target):
            target[...] = block
    return result.reshape(values.shape)


def _run_operation(operation: Message, known: Tensors, package: Package, opset: str) -> Tensors:
    """Computes one Core ML op from the NumPy arrays in `known`, and returns its results by name.

    A `write_state` op returns the state's new value under the state's name. Raises CannotEvaluate
    if the op cannot be computed here, as with a branch, a loop or a result that is too large.
    """
    try:
        if operation.blocks:
            raise NotImplementedError("branches and loops are not evaluated")
        if operation.type == graph.WRITE_STATE:
            (state,) = graph.states_written(operation)
            return {state: _operation_arguments(operation, known, package, opset)["data"]}
        for result in operation.outputs:
            if math.prod(size or 1 for size in shape_of(result.type)) > MAX_ELEMENTS:
                raise NotImplementedError(f"its result has over {MAX_ELEMENTS:,} elements")
        if operation.type == "const":
            value = read_value(operation.attributes["val"], package.weight_files)
            return {operation.outputs[0].name: widen_float16(value)}
        values = apply_op(
            operation.type, opset, _operation_arguments(operation, known, package, opset)
        )
        pairs = zip(operation.outputs, values, strict=True)
        is_rounded = operation.type in _ONLY_MOVE_VALUES
        return {
            result.name: _cast_to_declared_type(x, result.type, is_rounded) for result, x in pairs
        }
    except Error:
        raise
    except Exception as error:  # coremltools raises every kind for what it does not cover.
        raise CannotEvaluate(
            f"the op {operation.type} cannot be evaluated: {first_line(error)}"
        ) from error


def _operation_arguments(
    operation: Message, known: Tensors, package: Package, opset: str
) -> dict[str, Any]:
    """Returns a Core ML op's arguments as arrays, by parameter name.

    Results of earlier ops come from `known`. Constants that the op holds itself are read from the
    graph, or from the weight files of `package`.
    """

    def load(value: Message) -> np.ndarray:
        """Reads a Core ML constant as an array, with float16 widened to float32."""
        return widen_float16(read_value(value, package.weight_files))

    # Before iOS 18, compressed weights are attributes of their op.
    arguments: dict[str, Any] = {k: load(v) for k, v in operation.attributes.items() if k != "name"}
    for name, argument in operation.inputs.items():
        values = [
            known[b.name] if b.HasField("name") else load(b.value) for b in argument.arguments
        ]
        arguments[name] = values if is_variadic(operation.type, opset, name) else values[0]
    return arguments


def _cast_to_declared_type(value: Any, value_type: Message, is_rounded: bool = False) -> np.ndarray:
    """Casts `value` to an array of the Core ML type `value_type`, and checks its shape.

    For float16, the values are rounded to float16 but returned as float32. `is_rounded` skips that
    rounding, for values that already fit. Raises CannotEvaluate if NumPy lacks the type, or the
    shape is not the declared one.
    """
    dtype, shape = dtype_of(value_type), shape_of(value_type)
    if dtype is None:
        raise CannotEvaluate("its type is not one that numpy has")
    array = np.asarray(value)
    if array.size == 1 and all(size == 1 for size in shape):
        array = array.reshape([1] * len(shape))
    if len(shape) != array.ndim or any(
        declared not in (None, found) for declared, found in zip(shape, array.shape, strict=True)
    ):
        raise CannotEvaluate(f"a tensor has the shape {array.shape}, where {shape} is declared")
    if dtype != np.float16:
        return array.astype(dtype, copy=False)
    return array.astype(np.float32, copy=False) if is_rounded else round_to_float16(array)


def _shorten_signal(signal: np.ndarray, case: str, fed: Tensors) -> None:
    """Zeroes the end of a test input of audio or features, `signal`, to imitate a padded clip.

    `case` says how much is kept: all for "full", three fifths for "padded", and one frame or 1,600
    samples for "shortest". `fed` holds the model's inputs by name. Its length and masks are set to
    match, also in place. Time is taken to be the longest axis, preferring one whose size is not a
    usual number of mel bins.
    """
    long_axes = [axis for axis, size in enumerate(signal.shape) if size > 1]
    time = max(
        long_axes, key=lambda axis: (signal.shape[axis] not in _MEL_SIZES, signal.shape[axis])
    )
    full = signal.shape[time]
    shortest = _SHORTEST_WAVEFORM if len(long_axes) == 1 and full > _SHORTEST_WAVEFORM else 1
    length = {"full": full, "padded": max(full * 3 // 5, shortest), "shortest": shortest}[case]
    np.moveaxis(signal, time, 0)[length:] = 0
    lengths = [x for name, x in fed.items() if x.size == 1 and "len" in name.lower()]
    if lengths:
        lengths[0][...] = length
    for name, mask in fed.items():
        if "mask" in name.lower() and mask.ndim:
            mask[..., : math.ceil(mask.shape[-1] * length / full)] = 1


def _zero_input(variable: Message, described: Message | None, smallest: bool) -> np.ndarray:
    """Returns zeros with the type and shape of a Core ML function's input or state, `variable`.

    A flexible shape is settled by `described`, the input's type in the model's description. It
    becomes the largest shape enumerated there (the smallest, with `smallest`), or the default if
    none is. Raises CannotEvaluate if the shape or the type is unknown, or the shape is too large.
    """
    declared, dtype = shape_of(variable.type), dtype_of(variable.type)
    shape = tuple(size for size in declared if size is not None)
    if None in declared and described is not None:
        array = described.multiArrayType
        choices = [tuple(choice.shape) for choice in array.enumeratedShapes.shapes]
        shape = (min if smallest else max)(choices or [tuple(array.shape)], key=math.prod)
    if dtype is None or len(shape) != len(declared) or min(shape, default=1) < 1:
        raise CannotEvaluate(f"no test input can be made for {variable.name}")
    if math.prod(shape) > MAX_INPUT_ELEMENTS or len(shape) > 5:
        raise CannotEvaluate(f"the input {variable.name} is too large to make")
    return np.zeros(shape, dtype)


def _is_in_float16_range(block: np.ndarray) -> bool:
    """Tells whether every value rounds to a finite float16. A NaN does not."""
    return block.min() > -_OVERFLOWS and block.max() < _OVERFLOWS
