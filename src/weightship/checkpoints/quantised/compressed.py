"""Reads compressed-tensors' integer, NVFP4 and MXFP4 weights. Its FP8 is read in fp8.py.

A module with a weight of (outputs, inputs) has its codes in one of three forms:

- `weight`: int8, one code in each element.
- `weight_packed` in int32: integers packed along the inputs. `weight_shape` is the real shape.
- `weight_packed` in uint8: two FP4 codes in each byte.

`weight_scale` is (outputs, groups), or one scale for all. There may also be a `weight_zero_point`
for each scale, a `weight_global_scale` that divides them all, and `weight_g_idx`, each input's
group.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from weightship.checkpoints.quantised.packed import (
    FP4,
    integer_values,
    scale_by_group,
    unpack_codes,
)
from weightship.tensors.lazy import Tensor
from weightship.tensors.views import transposed

SUFFIX = ".weight_scale"
_SUPPORTED_TYPES = {("int", 2), ("int", 4), ("int", 8), ("float", 4), ("float", 8)}


def weight_schemes(settings: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """Yields the `weights` settings of those `config_groups` in `settings` that have any.

    `settings` is a compressed-tensors `quantization_config`.
    """
    groups = settings.get("config_groups")
    for group in groups.values() if isinstance(groups, dict) else ():
        if isinstance(group, dict) and isinstance(group.get("weights"), dict):
            yield group["weights"]


def unsupported_variant(settings: Mapping[str, Any]) -> str | None:
    """Names a feature of a compressed-tensors `quantization_config` that cannot be dequantised.

    The phrase, such as "blocks of integers", goes into an error. Returns None if all is supported.
    """
    if settings.get("transform_config"):
        return "rotations (transform_config)"
    match settings.get("sparsity_config"):
        case {"format": str(layout)} if layout != "dense":
            return f"the sparse format {layout}"
    if "marlin" in str(settings.get("format")):
        return f"the layout {settings['format']}"
    for weights in weight_schemes(settings):
        kind, bits = str(weights.get("type")), weights.get("num_bits")
        if not isinstance(bits, int) or (kind, bits) not in _SUPPORTED_TYPES:
            return f"{bits}-bit {kind} weights"
        if kind == "float" and weights.get("symmetric") is False:
            return "asymmetric float weights"
        if kind == "int" and weights.get("strategy") == "block":
            return "blocks of integers"
    return None


def read_weight(
    module: str, tensors: dict[str, Tensor], settings: Mapping[str, Any], dtype: str
) -> Tensor | None:
    """Returns a module's compressed-tensors weight as lazy floats of (outputs, inputs).

    Its packed values, scales and zero points are removed from `tensors`. Raises KeyError if one is
    missing, and ValueError if one does not fit. Returns None, and changes nothing, for a weight
    that is neither packed nor int8, such as FP8. `settings` is the `quantization_config`.
    """
    words, unpacked_weight = (
        tensors.pop(f"{module}.weight_packed", None),
        tensors.get(f"{module}.weight"),
    )
    if words is None and (unpacked_weight is None or unpacked_weight.dtype != "int8"):
        return None
    scales, zeros = tensors.pop(module + SUFFIX), tensors.pop(f"{module}.weight_zero_point", None)
    global_scale = tensors.pop(f"{module}.weight_global_scale", None)
    if words is None:
        codes = tensors[f"{module}.weight"]
    elif words.dtype == "uint8":
        codes = unpack_codes(words, 2 * words.shape[-1], FP4)
    else:
        rows, columns = tensors.pop(f"{module}.weight_shape").load().tolist()
        values = _packed_integer_values(words, columns, settings)
        codes = unpack_codes(words, columns, values)
        if zeros and zeros.dtype == "int32":
            zeros = transposed(unpack_codes(transposed(zeros), rows, values))
    if zeros is None and all(each.get("symmetric") is False for each in weight_schemes(settings)):
        raise KeyError(f"{module}.weight_zero_point")
    order = tensors.pop(f"{module}.weight_g_idx", None)
    return scale_by_group(
        codes,
        scales,
        dtype,
        zeros=zeros,
        groups=order if order and order.load().min() >= 0 else None,  # -1 stands for no order.
        divisor=global_scale.load().item() if global_scale else 1.0,
    )


def _packed_integer_values(
    words: Tensor, columns: int, settings: Mapping[str, Any]
) -> tuple[float, ...]:
    """Returns the table from a packed bit pattern to its signed integer: -8 to 7 for 4 bits.

    `settings`, the `quantization_config`, may name several bit widths. This takes the width at
    which `columns` packed values fill just one row of the int32 tensor `words`, and raises
    ValueError unless exactly one fits.
    """
    widths = {each["num_bits"] for each in weight_schemes(settings) if each["type"] == "int"}
    fitting = [bits for bits in widths if -(-columns * bits // 32) == words.shape[-1]]
    if len(fitting) != 1:
        raise ValueError("its shape fits no one scheme of quantization_config")
    return integer_values(fitting[0], first=-(2 ** (fitting[0] - 1)))
