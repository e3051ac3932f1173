"""GPTQ and AWQ: `qweight`, `qzeros` and `scales`, all with the inputs down the rows."""

from collections.abc import Mapping
from typing import Any

from weightship.checkpoints.quantised.packed import grouped, integers, unpacked
from weightship.tensors.lazy import Tensor
from weightship.tensors.views import transposed

MARK = ".qweight"
_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)


def unsupported(settings: Mapping[str, Any]) -> str | None:
    """Kernels such as Marlin and GEMV have layouts of their own."""
    layouts = {str(settings.get(key)).lower() for key in ("checkpoint_format", "format", "version")}
    others = {name for name in layouts if name.replace("_", "").isalpha()}
    others -= {"none", "gptq", "gemm"}
    if settings.get("is_marlin_format") or settings.get("backend") == "llm-awq":
        others.add("of its kernel")
    return f"the layout {min(others)}" if others else None


def gptq(
    module: str, tensors: dict[str, Tensor], settings: Mapping[str, Any], dtype: str
) -> Tensor:
    """Codes are packed along the inputs. Each module may have its own number of bits."""
    words, zeros, scales = (tensors.pop(f"{module}.{n}") for n in ("qweight", "qzeros", "scales"))
    (rows, outputs), (_, zero_words) = words.shape, zeros.shape
    bits = 32 * zero_words // outputs
    codes = integers(bits)
    is_second = "gptq_v2" in (settings.get("checkpoint_format"), settings.get("format"))
    # The first format stores each zero point less one.
    points = unpacked(zeros, outputs, codes if is_second else (*codes[1:], codes[0]))
    return grouped(
        unpacked(transposed(words), 32 * rows // bits, codes),
        transposed(scales),
        dtype,
        zeros=transposed(points),
        groups=tensors.pop(f"{module}.g_idx", None) or _group_size(settings),
    )


def awq(module: str, tensors: dict[str, Tensor], settings: Mapping[str, Any], dtype: str) -> Tensor:
    """Codes are packed along the outputs, and interleaved."""
    scales = tensors.pop(f"{module}.scales")
    codes, zeros = (
        transposed(unpacked(tensors.pop(f"{module}.{n}"), scales.shape[1], integers(4), _AWQ_ORDER))
        for n in ("qweight", "qzeros")
    )
    return grouped(codes, transposed(scales), dtype, zeros=zeros, groups=_group_size(settings))


def _group_size(settings: Mapping[str, Any]) -> int | None:
    size = settings.get("group_size")
    return size if isinstance(size, int) and size > 0 else None
