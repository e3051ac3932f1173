"""compressed-tensors: whole or packed integers, NVFP4 and MXFP4. Its FP8 is in fp8.py."""

from collections.abc import Iterator, Mapping
from typing import Any

from weightship.checkpoints.quantised.packed import FP4, grouped, integers, unpacked
from weightship.tensors.lazy import Tensor
from weightship.tensors.views import transposed

MARK = ".weight_scale"
_READ = {("int", 2), ("int", 4), ("int", 8), ("float", 4), ("float", 8)}


def schemes(settings: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """How each group's weights are quantised."""
    groups = settings.get("config_groups")
    for group in groups.values() if isinstance(groups, dict) else ():
        if isinstance(group, dict) and isinstance(group.get("weights"), dict):
            yield group["weights"]


def unsupported(settings: Mapping[str, Any]) -> str | None:
    if settings.get("transform_config"):
        return "rotations (transform_config)"
    match settings.get("sparsity_config"):
        case {"format": str(layout)} if layout != "dense":
            return f"the sparse format {layout}"
    if "marlin" in str(settings.get("format")):
        return f"the layout {settings['format']}"
    for weights in schemes(settings):
        kind, bits = str(weights.get("type")), weights.get("num_bits")
        if not isinstance(bits, int) or (kind, bits) not in _READ:
            return f"{bits}-bit {kind} weights"
        if kind == "float" and weights.get("symmetric") is False:
            return "asymmetric float weights"
        if kind == "int" and weights.get("strategy") == "block":
            return "blocks of integers"
    return None


def weight(
    module: str, tensors: dict[str, Tensor], settings: Mapping[str, Any], dtype: str
) -> Tensor | None:
    """None for a weight that is stored in floats."""
    words, whole = tensors.pop(f"{module}.weight_packed", None), tensors.get(f"{module}.weight")
    if words is None and (whole is None or whole.dtype != "int8"):
        return None
    scales, zeros = tensors.pop(module + MARK), tensors.pop(f"{module}.weight_zero_point", None)
    overall = tensors.pop(f"{module}.weight_global_scale", None)
    if words is None:
        codes = tensors[f"{module}.weight"]
    elif words.dtype == "uint8":
        codes = unpacked(words, 2 * words.shape[-1], FP4)
    else:
        rows, columns = tensors.pop(f"{module}.weight_shape").load().tolist()
        values = _integers_in(words, columns, settings)
        codes = unpacked(words, columns, values)
        if zeros and zeros.dtype == "int32":
            zeros = transposed(unpacked(transposed(zeros), rows, values))
    if zeros is None and all(each.get("symmetric") is False for each in schemes(settings)):
        raise KeyError(f"{module}.weight_zero_point")
    order = tensors.pop(f"{module}.weight_g_idx", None)
    return grouped(
        codes,
        scales,
        dtype,
        zeros=zeros,
        groups=order if order and order.load().min() >= 0 else None,  # -1 stands for no order.
        divisor=overall.load().item() if overall else 1.0,
    )


def _integers_in(words: Tensor, columns: int, settings: Mapping[str, Any]) -> tuple[float, ...]:
    widths = {each["num_bits"] for each in schemes(settings) if each["type"] == "int"}
    fitting = [bits for bits in widths if -(-columns * bits // 32) == words.shape[-1]]
    if len(fitting) != 1:
        raise ValueError("its shape fits no one scheme of quantization_config")
    return integers(fitting[0], first=-(2 ** (fitting[0] - 1)))
