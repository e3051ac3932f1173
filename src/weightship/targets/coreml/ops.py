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
    """Computes an op from its arguments, and returns the list of its results.

    Raises NotImplementedError if neither `KERNELS` nor coremltools gives a value for it.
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
    """Tells whether an op's parameter takes a list of tensors, even when it is given only one."""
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
    """Returns the largest value of each window. Padding never counts."""
    return _pool(np.max, x, fill=-np.inf, **settings)


def avg_pool(x: Array, exclude_padding_from_average: Any = False, **settings: Any) -> Array:
    """Returns the mean of each window. Padding counts as zeros, unless it is excluded."""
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
        """coremltools' type for one element of the value."""
        return _mil().types.numpy_type_to_builtin_type(self._numpy_dtype.type)

    @property
    def sym_type(self) -> Any:
        """coremltools' type for the whole value: a tensor or a scalar."""
        return _mil().types.tensor(self.dtype, self.shape) if self.rank else self.dtype


@functools.cache
def _op_class(op_type: str, opset: str) -> Any:
    """Returns coremltools' class for an op in an opset, or raises NotImplementedError."""
    versions = {name: version for version, name in load_coremltools()._OPSET.items()}
    variants = _mil().ops.registry.SSAOpRegistry.core_ops.get(op_type)
    if opset not in versions or versions[opset] not in (variants or ()):
        raise NotImplementedError(f"coremltools does not define it for {opset}")
    return variants[versions[opset]]


def _mil() -> Any:
    """Returns coremltools' package of MIL types and ops, which it imports on first use."""
    return load_coremltools().converters.mil.mil


def _infer_value(op_class: Any, arguments: Mapping[str, Any]) -> Any:
    """Computes an op with its class's value inference, without building a graph around it.

    Returns None if coremltools computes no value for these arguments.
    """
    op = object.__new__(op_class)
    op.name = op_class.__name__
    op._input_types = op_class.input_spec.input_types
    op._input_vars = dict.fromkeys(op._input_types)

    def bind(values: Mapping[str, Any]) -> None:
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
    """Reshapes a value for each channel, or one for all, to broadcast over the positions of `x`."""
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
    """Applies `reduce` to each window of `x`, which is padded with `fill`."""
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
    """Pads `x` with `fill`, and returns a view with axes (batch, channel, *position, *kernel)."""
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
