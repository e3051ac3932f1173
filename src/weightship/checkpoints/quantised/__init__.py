"""Reads quantised weights as lazy tensors of plain floats.

Start with `dequantise` below, which chooses the scheme from the model's `quantization_config`. Each
scheme has a module that describes its layout: `bitsandbytes`, `gptq` (with AWQ), `compressed`
(compressed-tensors), `fp8` and `mxfp4`. `packed` has the unpacking and scaling that most share.
"""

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
# Is given a module's name, all the tensors, the quantization_config and the float dtype. Removes
# the module's scales and the like from the tensors, and returns its weight, or None to leave it.
_WeightReader = Callable[[str, dict[str, Tensor], Mapping[str, Any], str], Tensor | None]
# By method: the scheme's name for users, the suffix of the tensor that marks a quantised module,
# and the function that reads such a module.
_PACKED_METHODS: dict[str, tuple[str, str, _WeightReader]] = {
    "8-bit": ("bitsandbytes 8-bit", bitsandbytes.SUFFIX_OF_8_BITS, bitsandbytes.read_8_bit),
    "gptq": ("GPTQ", gptq.SUFFIX, gptq.read_gptq),
    "awq": ("AWQ", gptq.SUFFIX, gptq.read_awq),
    "mxfp4": ("MXFP4", mxfp4.SUFFIX, mxfp4.read_experts),
    "compressed-tensors": ("compressed-tensors", compressed.SUFFIX, compressed.read_weight),
}
# By method: the function that names a variant of it that cannot be read.
_VARIANT_CHECKS = {
    "gptq": gptq.unsupported_variant,
    "awq": gptq.unsupported_variant,
    "compressed-tensors": compressed.unsupported_variant,
}
# Quantisers turn these models' Conv1D layers, which store (in, out), into linear ones.
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt")
_CONV1D_WEIGHT = re.compile(r".*\.(c_attn|q_attn|c_proj|c_fc)(\.base_layer)?\.weight")
# The last parts of names that only quantised tensors have, each with the scheme that it suggests.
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
    """Replaces a model's quantised weights by lazy floats, and drops their scales and tables.

    In GPT-2 and its like, the restored weights are transposed back into Conv1D's layout.

    Args:
        config: The content of the model's config.json.
        label: Names the model in errors.

    Returns:
        The tensors, and the name of the scheme that they were in, or None if they were plain.

    Raises:
        InputError: The scheme is not supported, its tensors do not fit it, or some tensors look
            quantised although the config does not explain them.
    """
    settings = _quantization_config(config, label)
    method, dtype = _method_of(settings), _float_dtype(config)
    if method not in (None, _FOUR_BITS, *_PACKED_METHODS, *fp8.METHODS):
        raise InputError(f"{label} is quantised with {method}, which is not read.\n{_HINT}")
    if method in _VARIANT_CHECKS and (variant := _VARIANT_CHECKS[method](settings)):
        raise InputError(
            f"{label} is quantised with {_PACKED_METHODS[method][0]}, using {variant}.\n{_HINT}"
        )
    plain, scheme = dict(tensors), None
    if method in _PACKED_METHODS:
        plain, scheme = (
            _dequantise_packed(tensors, method, settings, dtype, label),
            _PACKED_METHODS[method][0],
        )
    elif method == _FOUR_BITS or any(map(bitsandbytes.is_quant_state, tensors)):
        plain, scheme = bitsandbytes.dequantise(tensors, label), _FOUR_BITS
    rebuilt = [name for name in plain if plain[name] is not tensors.get(name)]
    if config.get("model_type") in _CONV1D_MODELS:
        layers = [n for n in rebuilt if _CONV1D_WEIGHT.fullmatch(n) and len(plain[n].shape) == 2]
        plain |= {name: transposed(plain[name]) for name in layers}
    if method in fp8.METHODS:
        plain, scheme = fp8.dequantise(plain, settings, dtype, label), scheme if rebuilt else "FP8"
    if unexplained := [
        f"{name}: {why}" for name in plain if (why := _suspected_scheme(name, plain[name]))
    ]:
        raise InputError(
            f"{label} holds quantised tensors that no quantization_config in its config.json "
            f"explains.\n{_HINT}{listed(unexplained)}"
        )
    return plain, scheme


def _dequantise_packed(
    tensors: Mapping[str, Tensor], method: str, settings: Mapping[str, Any], dtype: str, label: str
) -> dict[str, Tensor]:
    """Returns `tensors` with the weights that `method`, such as "gptq", quantised as lazy floats.

    Their scales and zero points are dropped. `settings` is the `quantization_config`. Raises an
    InputError that names the module, if one of its tensors is missing or does not fit.
    """
    (scheme, suffix, read), plain = _PACKED_METHODS[method], dict(tensors)
    for module in [name.removesuffix(suffix) for name in tensors if name.endswith(suffix)]:
        try:
            weight = read(module, plain, settings, dtype)
        # A tensor may be missing, or have any shape.
        except (LookupError, ValueError, TypeError, ZeroDivisionError, RuntimeError) as error:
            problem = f"{error.args[0]} is missing" if isinstance(error, KeyError) else error
            raise InputError(
                f"{label}: {module} is quantised with {scheme}, but {problem}.\n{_HINT}"
            ) from error
        if weight:
            plain[module if suffix == mxfp4.SUFFIX else f"{module}.weight"] = weight
    return plain


def _quantization_config(config: Mapping[str, Any], label: str) -> dict[str, Any]:
    """Returns a config's `quantization_config`, or its older `compression_config`, or else {}.

    A multimodal model's `text_config` is searched too. Raises InputError, which calls the model
    `label`, if the value is no dict.
    """
    for holder in _config_and_text_config(config):
        for key in ("quantization_config", "compression_config"):
            if settings := holder.get(key):
                if not isinstance(settings, dict):
                    raise InputError(f"{label}: {key} in config.json must be an object.")
                return settings
    return {}


def _config_and_text_config(config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Returns a list of the config and, for a multimodal model, the `text_config` inside it."""
    inner = config.get("text_config")
    return [config, inner] if isinstance(inner, dict) else [config]


def _method_of(settings: Mapping[str, Any]) -> str | None:
    """Returns the method that a `quantization_config` names, or None if the settings are empty.

    That is `quant_method` in lower case, or a phrase for an error if it is missing. bitsandbytes
    gives "8-bit" or "bitsandbytes 4-bit".
    """
    if not settings:
        return None
    # Early bitsandbytes configs have only these switches.
    if settings.get("load_in_8bit"):
        return "8-bit"
    if settings.get("load_in_4bit") or settings.get("quant_method") == "bitsandbytes":
        return _FOUR_BITS
    return str(settings.get("quant_method") or "a scheme that its config does not name").lower()


def _float_dtype(config: Mapping[str, Any]) -> str:
    """Returns the dtype to dequantise to: the float type that the config names, or bfloat16."""
    named = (
        holder.get(key)
        for holder in _config_and_text_config(config)
        for key in ("dtype", "torch_dtype")
    )
    return next((dtype for dtype in named if dtype in PLAIN_FLOATS), "bfloat16")


def _suspected_scheme(name: str, tensor: Tensor) -> str | None:
    """Returns the quantisation scheme that a tensor's name or dtype suggests, or None if none.

    For example, a `qweight` gives "GPTQ or AWQ".
    """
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
