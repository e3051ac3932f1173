"""Computes single ops of an ML Program on NumPy arrays.

Most ops use coremltools' own definition: it can fold an op whose inputs are constants. Its graph
builder copies every operand and keeps it alive in reference cycles, so the op's class is given
plain stand-ins for variables.

`KERNELS` has our own code for the ops for which coremltools computes no value, or takes too long
to. A kernel's name and parameters are those of the op's specification.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from weightship.targets.coreml.toolkit import load_coremltools

Array = np.ndarray


def apply_op(op_type: str, opset: str, arguments: Mapping[str, Any]) -> Sequence[Any]:
    """Computes one Core ML op, such as "conv", on NumPy arrays, and returns a list of its results.

    It uses our own implementation in `KERNELS` if there is one, and else coremltools' constant
    folding. Raises NotImplementedError if neither gives a value.
    """
    if op_type in KERNELS:
        results = KERNELS[op_type](**arguments)
    else:
        results = _infer_value(_op_class(op_type, opset), arguments)
    if results is None:
        raise NotImplementedError("coremltools gives no value for these inputs")
    return results if isinstance(results, tuple | list) else [results]


@functools.cache
def is_variadic(op_type: str, opset: str, parameter: str) -> bool:
    """Tells whether a Core ML op's parameter takes a list of tensors, even if given only one."""
    if op_type == "write_state":  # Only saved graphs have this op: it has no class.
        return False
    kind = _op_class(op_type, opset).input_spec.input_types.get(parameter)
    return type(kind).__name__ == "TupleInputType"


def conv(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    strides: Any = 1,
    pad_type: Any = "valid",
    pad: Any = 0,
    dilations: Any = 1,
    groups: Any = 1,
) -> Array:
    """Convolves `x`, of shape (batch, channel, *position), over any number of spatial axes."""
    kernel, group_count = weight.shape[2:], int(groups)
    windows = _sliding_windows(x, kernel, strides, dilations, pad_type, pad, fill=0)
    batch, spatial = x.shape[0], windows.shape[2 : x.ndim]
    # To (batch, channel, *kernel, *position), which makes each group one matrix product.
    windows = np.moveaxis(windows, range(x.ndim, windows.ndim), range(2, x.ndim))
    filters = weight.reshape(group_count, weight.shape[0] // group_count, -1)
    result = np.empty((batch, weight.shape[0], *spatial), x.dtype)
    # Unfolding multiplies the input by the kernel's size, so it is done a stretch at a time.
    stretch = max(1, (1 << 22) * spatial[0] // max(windows.size, 1))
    for start in range(0, spatial[0], stretch):
        part = windows[(slice(None),) * x.ndim + (slice(start, start + stretch),)]
        columns = np.ascontiguousarray(part).reshape(batch, group_count, filters.shape[2], -1)
        target = result[:, :, start : start + stretch]
        target[...] = (filters @ columns).reshape(target.shape)
    return result if bias is None else result + _per_channel(bias, x)


def max_pool(x: Array, **settings: Any) -> Array:
    """Computes Core ML's `max_pool`, the largest value of each sliding window, ignoring padding.

    `settings` are the op's other parameters, such as `kernel_sizes` and `strides`.
    """
    return _pool(np.max, x, fill=-np.inf, **settings)


def avg_pool(x: Array, exclude_padding_from_average: Any = False, **settings: Any) -> Array:
    """Computes Core ML's `avg_pool`, the mean of each sliding window.

    Padding counts as zeros, unless `exclude_padding_from_average`. `settings` are the op's other
    parameters, such as `kernel_sizes` and `strides`.
    """
    counted = _pool(np.sum, np.ones_like(x), fill=not exclude_padding_from_average, **settings)
    return _pool(np.sum, x, fill=0, **settings) / counted


def batch_norm(
    x: Array, mean: Array, variance: Array, gamma: Any = 1, beta: Any = 0, epsilon: Any = 1e-5
) -> Array:
    """Normalises each channel with the given mean and variance, and then scales and shifts it."""
    normal = (x - _per_channel(mean, x)) / np.sqrt(_per_channel(variance, x) + epsilon)
    return normal * _per_channel(gamma, x) + _per_channel(beta, x)


def instance_norm(x: Array, gamma: Any = 1, beta: Any = 0, epsilon: Any = 1e-5) -> Array:
    """Normalises each channel of each sample over its positions, and then scales and shifts it."""
    axes = tuple(range(2, x.ndim))
    normal = (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)
    return normal * _per_channel(gamma, x) + _per_channel(beta, x)


def silu(x: Array) -> Array:
    """Returns x * sigmoid(x)."""
    return x / (1 + np.exp(-x))


def erf(x: Array) -> Array:
    """Approximates the error function, by Abramowitz and Stegun's formula 7.1.26.

    coremltools' own definition calls Python once for each element.
    """
    t = 1 / (1 + 0.3275911 * np.abs(x))
    series = t * 1.061405429
    for coefficient in (-1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series += coefficient
        series *= t
    return np.copysign(1 - series * np.exp(-x * x), x)


def gelu(x: Array, mode: Any = "EXACT") -> Array:
    """Returns GELU, either exact or in the approximation that `mode` names."""
    if mode == "SIGMOID_APPROXIMATION":
        return x / (1 + np.exp(-1.702 * x))
    if mode == "TANH_APPROXIMATION":
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))


class _Operand:
    """Stands in for coremltools' `Var`, with only the attributes that value inference reads."""

    op = None

    def __init__(self, value: Any) -> None:
        array = np.asarray(value)
        self.shape, self.rank = array.shape, array.ndim
        is_flag = array.ndim == 0 and array.dtype == bool  # numpy refuses its own as `keepdims`.
        self.val = self.sym_val = bool(array) if is_flag else array[()]
        self._numpy_dtype = array.dtype

    @property
    def dtype(self) -> Any:
        """coremltools' type for one element of this operand's array, such as `types.fp32`."""
        return _mil().types.numpy_type_to_builtin_type(self._numpy_dtype.type)

    @property
    def sym_type(self) -> Any:
        """coremltools' type for this operand: a tensor type with its shape, or a scalar's type."""
        return _mil().types.tensor(self.dtype, self.shape) if self.rank else self.dtype


@functools.cache
def _op_class(op_type: str, opset: str) -> Any:
    """Returns coremltools' class for a Core ML op in an opset, or raises NotImplementedError."""
    versions = {name: version for version, name in load_coremltools()._OPSET.items()}
    variants = _mil().ops.registry.SSAOpRegistry.core_ops.get(op_type)
    if opset not in versions or versions[opset] not in (variants or ()):
        raise NotImplementedError(f"coremltools does not define it for {opset}")
    return variants[versions[opset]]


def _mil() -> Any:
    """Imports coremltools if needed, and returns its `mil` package, which defines Core ML's ops."""
    return load_coremltools().converters.mil.mil


def _infer_value(op_class: Any, arguments: Mapping[str, Any]) -> Any:
    """Computes a Core ML op on NumPy `arguments`, by coremltools' constant folding for `op_class`.

    No graph is built around the op. Returns None if coremltools cannot compute it for these
    arguments.
    """
    op = object.__new__(op_class)
    op.name = op_class.__name__
    op._input_types = op_class.input_spec.input_types
    op._input_vars = dict.fromkeys(op._input_types)

    def bind(values: Mapping[str, Any]) -> None:
        """Sets those inputs of the op that are still unset to the given `values`, skipping None."""
        for name, value in values.items():
            if value is not None and op._input_vars[name] is None:
                many = name in arguments and isinstance(value, list)
                op._input_vars[name] = tuple(map(_Operand, value)) if many else _Operand(value)
        vars(op).update(op._input_vars)

    bind(arguments)
    bind(dict(op.default_inputs().items()))
    is_compressed = hasattr(op, "materialized_val_inference")
    return op.materialized_val_inference() if is_compressed else op.value_inference()


def _per_channel(values: Any, x: Array) -> Array:
    """Reshapes a scalar or per-channel `values` to broadcast over `x`, (batch, channel, ...)."""
    return np.asarray(values, x.dtype).reshape(-1, *[1] * (x.ndim - 2))


def _pool(
    reduce: Callable[..., Array],
    x: Array,
    fill: float,
    kernel_sizes: Array,
    strides: Any = 1,
    pad_type: Any = "valid",
    pad: Any = 0,
    ceil_mode: Any = False,
) -> Array:
    """Pools `x` by applying `reduce`, such as `np.max`, to each sliding window of `kernel_sizes`.

    Padding has the value `fill`. `ceil_mode` raises NotImplementedError.
    """
    if ceil_mode:
        raise NotImplementedError("ceil_mode is not covered")
    windows = _sliding_windows(x, tuple(kernel_sizes), strides, 1, pad_type, pad, fill)
    return reduce(windows, axis=tuple(range(x.ndim, windows.ndim)))


def _sliding_windows(
    x: Array,
    kernel: tuple[int, ...],
    strides: Any,
    dilations: Any,
    pad_type: Any,
    pad: Any,
    fill: float,
) -> Array:
    """Pads `x` with `fill`, and returns its sliding windows for a convolution or a pooling.

    The result is a view with the axes (batch, channel, *output position, *kernel).
    """
    rank = len(kernel)
    strides, dilations = np.broadcast_to(strides, rank), np.broadcast_to(dilations, rank)
    spans = (np.array(kernel) - 1) * dilations + 1
    if pad_type in ("same", "same_lower"):
        sizes = np.array(x.shape[2:])
        total = np.maximum((-(-sizes // strides) - 1) * strides + spans - sizes, 0)
        before = total // 2 if pad_type == "same" else total - total // 2
        margins = np.stack([before, total - before], axis=1)
    else:
        margins = np.broadcast_to(pad if pad_type == "custom" else 0, 2 * rank).reshape(rank, 2)
    if margins.any():
        x = np.pad(x, [(0, 0), (0, 0), *margins.tolist()], constant_values=fill)
    view: Any = sliding_window_view(x, tuple(spans), axis=tuple(range(2, x.ndim)))
    return view[(..., *(slice(None, None, step) for step in (*strides, *dilations)))]


KERNELS: dict[str, Callable[..., Any]] = {
    kernel.__name__: kernel
    for kernel in (conv, max_pool, avg_pool, batch_norm, instance_norm, silu, erf, gelu)
} | {
    "cast": lambda x, dtype: x,  # The evaluator gives every result its declared type.
    # coremltools computes only short ranges.
    "range_1d": lambda start, end, step: np.arange(start, end, step),
    "read_state": lambda input: input,
}
