"""Reads GPTQ and AWQ weights.

A module has `qweight`, `qzeros` and `scales`, all transposed: the inputs, or their groups, run down
the rows. Codes are packed into int32 words, and a weight is `(code - zero) * scale`.
"""

from collections.abc import Mapping
from typing import Any

from weightship.checkpoints.quantised.packed import integer_values, scale_by_group, unpack_codes
from weightship.tensors.lazy import Tensor
from weightship.tensors.views import transposed

SUFFIX = ".qweight"
# For each of eight consecutive outputs, the position of its code within the word.
_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)


def unsupported_variant(settings: Mapping[str, Any]) -> str | None:
    """Names the layout in a GPTQ or AWQ `quantization_config`, if it cannot be dequantised.

    Kernels such as Marlin and GEMV have layouts of their own. The phrase, such as "the layout
    marlin", goes into an error. Returns None for a supported layout.
    """
    layouts = {str(settings.get(key)).lower() for key in ("checkpoint_format", "format", "version")}
    others = {name for name in layouts if name.replace("_", "").isalpha()}
    others -= {"none", "gptq", "gemm"}
    if settings.get("is_marlin_format") or settings.get("backend") == "llm-awq":
        others.add("of its kernel")
    return f"the layout {min(others)}" if others else None


def read_gptq(
    module: str, tensors: dict[str, Tensor], settings: Mapping[str, Any], dtype: str
) -> Tensor:
    """Returns a GPTQ module's weight as lazy floats of (outputs, inputs).

    These are removed from `tensors`:

    - `qweight`: (inputs * bits / 32, outputs), packed along the inputs.
    - `qzeros`: (groups, outputs * bits / 32), packed along the outputs.
    - `scales`: (groups, outputs).
    - `g_idx`, if it is there: (inputs,), the group of each input.

    Each module may have its own number of bits, so that is worked out from the shapes.
    """
    words, zeros, scales = (tensors.pop(f"{module}.{n}") for n in ("qweight", "qzeros", "scales"))
    (rows, outputs), (_, zero_words) = words.shape, zeros.shape
    bits = 32 * zero_words // outputs
    codes = integer_values(bits)
    is_v2 = "gptq_v2" in (settings.get("checkpoint_format"), settings.get("format"))
    # The first format stores each zero point less one.
    points = unpack_codes(zeros, outputs, codes if is_v2 else (*codes[1:], codes[0]))
    return scale_by_group(
        unpack_codes(transposed(words), 32 * rows // bits, codes),
        transposed(scales),
        dtype,
        zeros=transposed(points),
        groups=tensors.pop(f"{module}.g_idx", None) or _group_size(settings),
    )


def read_awq(
    module: str, tensors: dict[str, Tensor], settings: Mapping[str, Any], dtype: str
) -> Tensor:
    """Returns a 4-bit AWQ module's weight as lazy floats of (outputs, inputs).

    `qweight` (inputs, outputs / 8), `qzeros` (groups, outputs / 8) and `scales` (groups, outputs)
    are removed from `tensors`. Codes are packed along the outputs, and interleaved in each word.
    """
    scales = tensors.pop(f"{module}.scales")
    codes, zeros = (
        transposed(
            unpack_codes(
                tensors.pop(f"{module}.{n}"), scales.shape[1], integer_values(4), _AWQ_ORDER
            )
        )
        for n in ("qweight", "qzeros")
    )
    return scale_by_group(
        codes, transposed(scales), dtype, zeros=zeros, groups=_group_size(settings)
    )


def _group_size(settings: Mapping[str, Any]) -> int | None:
    """Returns a `quantization_config`'s `group_size`, or None unless it is a positive integer."""
    size = settings.get("group_size")
    return size if isinstance(size, int) and size > 0 else None
