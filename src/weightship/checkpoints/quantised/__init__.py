"""Quantised weights, read as plain floats. Each scheme that can be read has a module here."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from weightship.checkpoints.quantised import bitsandbytes, compressed, fp8, gptq, mxfp4
from weightship.errors import InputError, listed
from weightship.tensors.dtypes import PLAIN_FLOATS
from weightship.tensors.lazy import Tensor
from weightship.tensors.views import transposed

_HINT = (
    "Use the 16-bit model that this one was made from; an adapter that was trained on this one "
    "merges into it."
)
_FOUR_BITS = "bitsandbytes 4-bit"
# Takes a module's tensors out of the dict, and returns its weight.
_Weight = Callable[[str, dict[str, Tensor], Mapping[str, Any], str], Tensor | None]
# By method: its name, the end of a name that marks a quantised module, and how to read one.
_PACKED: dict[str, tuple[str, str, _Weight]] = {
    "8-bit": ("bitsandbytes 8-bit", bitsandbytes.MARK_OF_8_BITS, bitsandbytes.eight_bit),
    "gptq": ("GPTQ", gptq.MARK, gptq.gptq),
    "awq": ("AWQ", gptq.MARK, gptq.awq),
    "mxfp4": ("MXFP4", mxfp4.MARK, mxfp4.experts),
    "compressed-tensors": ("compressed-tensors", compressed.MARK, compressed.weight),
}
_VARIANTS = {
    "gptq": gptq.unsupported,
    "awq": gptq.unsupported,
    "compressed-tensors": compressed.unsupported,
}
# Quantisers turn these models' Conv1D layers, which store (in, out), into linear ones.
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt")
_CONV1D_WEIGHT = re.compile(r".*\.(c_attn|q_attn|c_proj|c_fc)(\.base_layer)?\.weight")
_TELLTALE_NAMES = {
    r"SCB": "bitsandbytes 8-bit",
    r"qweight|qzeros": "GPTQ or AWQ",
    r"weight_packed": "compressed-tensors",
    r"W_q": "HQQ",
    r"weight_scale_inv": "an FP8 scale",
    r"(nested_)?quant_map": "bitsandbytes 4-bit, without its quant state",
}


def dequantise(
    tensors: Mapping[str, Tensor], config: Mapping[str, Any], label: str
) -> tuple[dict[str, Tensor], str | None]:
    """Returns the tensors as plain floats, and the name of the scheme that they were in."""
    settings = _settings(config, label)
    method, dtype = _method(settings), _float_dtype(config)
    if method not in (None, _FOUR_BITS, *_PACKED, *fp8.METHODS):
        raise InputError(f"{label} is quantised with {method}, which is not read.\n{_HINT}")
    if method in _VARIANTS and (variant := _VARIANTS[method](settings)):
        raise InputError(
            f"{label} is quantised with {_PACKED[method][0]}, using {variant}.\n{_HINT}"
        )
    plain, scheme = dict(tensors), None
    if method in _PACKED:
        plain, scheme = _unpack(tensors, method, settings, dtype, label), _PACKED[method][0]
    elif method == _FOUR_BITS or any(map(bitsandbytes.is_quant_state, tensors)):
        plain, scheme = bitsandbytes.dequantise(tensors, label), _FOUR_BITS
    rebuilt = [name for name in plain if plain[name] is not tensors.get(name)]
    if config.get("model_type") in _CONV1D_MODELS:
        layers = [n for n in rebuilt if _CONV1D_WEIGHT.fullmatch(n) and len(plain[n].shape) == 2]
        plain |= {name: transposed(plain[name]) for name in layers}
    if method in fp8.METHODS:
        plain, scheme = fp8.dequantise(plain, settings, dtype, label), scheme if rebuilt else "FP8"
    if left := [f"{name}: {why}" for name in plain if (why := _why_not_plain(name, plain[name]))]:
        raise InputError(
            f"{label} holds quantised tensors that no quantization_config in its config.json "
            f"explains.\n{_HINT}{listed(left)}"
        )
    return plain, scheme


def _unpack(
    tensors: Mapping[str, Tensor], method: str, settings: Mapping[str, Any], dtype: str, label: str
) -> dict[str, Tensor]:
    (scheme, mark, read), plain = _PACKED[method], dict(tensors)
    for module in [name.removesuffix(mark) for name in tensors if name.endswith(mark)]:
        try:
            weight = read(module, plain, settings, dtype)
        # A tensor may be missing, or have any shape.
        except (LookupError, ValueError, TypeError, ZeroDivisionError, RuntimeError) as error:
            problem = f"{error.args[0]} is missing" if isinstance(error, KeyError) else error
            raise InputError(
                f"{label}: {module} is quantised with {scheme}, but {problem}.\n{_HINT}"
            ) from error
        if weight:
            plain[module if mark == mxfp4.MARK else f"{module}.weight"] = weight
    return plain


def _settings(config: Mapping[str, Any], label: str) -> dict[str, Any]:
    for holder in _with_text_config(config):
        for key in ("quantization_config", "compression_config"):
            if settings := holder.get(key):
                if not isinstance(settings, dict):
                    raise InputError(f"{label}: {key} in config.json must be an object.")
                return settings
    return {}


def _with_text_config(config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    inner = config.get("text_config")
    return [config, inner] if isinstance(inner, dict) else [config]


def _method(settings: Mapping[str, Any]) -> str | None:
    if not settings:
        return None
    # Early bitsandbytes configs have only these switches.
    if settings.get("load_in_8bit"):
        return "8-bit"
    if settings.get("load_in_4bit") or settings.get("quant_method") == "bitsandbytes":
        return _FOUR_BITS
    return str(settings.get("quant_method") or "a scheme that its config does not name").lower()


def _float_dtype(config: Mapping[str, Any]) -> str:
    named = (
        holder.get(key) for holder in _with_text_config(config) for key in ("dtype", "torch_dtype")
    )
    return next((dtype for dtype in named if dtype in PLAIN_FLOATS), "bfloat16")


def _why_not_plain(name: str, tensor: Tensor) -> str | None:
    leaf = name.rpartition(".")[2]
    for pattern, scheme in _TELLTALE_NAMES.items():
        if re.fullmatch(pattern, leaf):
            return scheme
    if tensor.dtype.startswith("float8"):
        return f"FP8 ({tensor.dtype})"
    if leaf.endswith("_blocks") and tensor.dtype == "uint8":
        return "MXFP4"
    if leaf == "weight" and "int" in tensor.dtype:
        return f"packed or integer ({tensor.dtype})"
    return None
