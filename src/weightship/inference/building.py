"""Builds a running model from lazy tensors, through unmodified transformers and PEFT."""

import contextlib
from collections.abc import Callable, Container
from typing import Any
from unittest import mock

import torch

from weightship.errors import CheckFailed, listed
from weightship.inference.layers import report_progress
from weightship.inference.on_disk import OnDisk, StacksOnDisk, WeightSession, on_disk
from weightship.model.architecture import architecture_of, load_config
from weightship.model.lora.adapter import (
    FACTORS,
    PATTERN_FIELDS,
    Adapter,
    joined_by_value,
    name_in_file,
)
from weightship.model.lora.config import peft_config
from weightship.model.lora.packing import packed
from weightship.model.lora.plain_torch import in_plain_torch
from weightship.model.plan import Adapted
from weightship.tensors.lazy import Tensor
from weightship.tensors.page_cache import CachePolicy

_MANY_PATTERNS = 100
# With eager attention, transformers inverts the mask of these, and they give NaN.
_NEED_SDPA = ("nemotron_asr_streaming", "nemotron3_5_asr")


def instantiate(
    adapted: Adapted,
    *,
    streamed: bool,
    read_settings: Callable[[Adapter], Any] = peft_config,
    in_float16: bool = False,
) -> Any:
    """Builds a transformers model from lazy tensors, with its adapters unmerged, for inference.

    Raises CheckFailed if a tensor is missing or misshapen, or if a quantised weight's scale or an
    adapter's tensor is left unused.

    Args:
        streamed: Whether the weights stay on disk until an operation needs them.
        read_settings: Returns PEFT's config for an adapter.
        in_float16: Load in float16 with the default attention, not in float32 with eager attention.
    """
    model = adapted.model
    nbytes = sum(tensor.nbytes for tensor in model.tensors.values())
    session = WeightSession(cache=CachePolicy.for_model(nbytes))

    def weight(tensor: Tensor) -> torch.Tensor:
        return on_disk(tensor, session) if streamed else tensor.load()

    architecture, config = architecture_of(model), load_config(model)
    is_quantised = hasattr(config, "quantization_config")
    with StacksOnDisk(session) if streamed and is_quantised else contextlib.nullcontext():
        module, report = type(architecture.skeleton).from_pretrained(
            None,
            config=config,
            state_dict={name: weight(tensor) for name, tensor in model.tensors.items()},
            dtype=torch.float16 if in_float16 else torch.float32,
            # SDPA keeps the scores in float32, where eager attention might overflow. With None,
            # transformers chooses between those two, whatever kernel the config names.
            attn_implementation=None if in_float16 or config.model_type in _NEED_SDPA else "eager",
            experts_implementation="eager",
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    faults = [f"missing: {n}" for n in report["missing_keys"] if not architecture.may_be_missing(n)]
    faults += [f"wrong shape: {entry[0]}" for entry in report["mismatched_keys"]]
    # Without its scale, a weight's codes are taken for its values.
    unused = report["unexpected_keys"] if is_quantised else ()
    faults += [f"unused: {name}" for name in unused if name.endswith("_scale")]
    if faults:
        raise CheckFailed(f"transformers cannot load {model.label} whole:{listed(sorted(faults))}")
    session.is_loading = False
    if streamed:
        report_progress(module, model.label)
    if adapted.adapters:
        adapters = tuple(packed(adapter, architecture) for adapter in adapted.adapters)
        with in_plain_torch():
            _attach_adapters(module, adapters, weight, read_settings)
    return module.eval().requires_grad_(False)


def _attach_adapters(
    module: Any,
    adapters: tuple[Adapter, ...],
    weight: Callable[[Tensor], torch.Tensor],
    read_settings: Callable[[Adapter], Any],
) -> None:
    """Has PEFT load `adapters` into `module`, and activates them all, each with its own scale.

    If several adapters have a module in `modules_to_save`, the last one's copy runs. Raises
    CheckFailed if a LoRA tensor is missing, or if PEFT leaves a tensor unused.

    Args:
        weight: Turns a lazy tensor into one that torch can use.
        read_settings: Returns PEFT's config for an adapter.
    """
    from peft import PeftModel, set_peft_model_state_dict
    from peft.tuners.lora import LoraLayer
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    names = [f"adapter{number}" for number in range(len(adapters))]
    configs = [_shorten_patterns(read_settings(adapter), adapter) for adapter in adapters]
    current = [_has_current_names(adapter, module) for adapter in adapters]
    # Without `target_parameters`, a config may be from before experts and routers were no layers.
    is_converted = all(current) and all(each.config.get("target_parameters") for each in adapters)
    with _conversion_off(
        is_converted, "convert_peft_config_for_transformers", lambda *_, **__: None
    ):
        wrapped = PeftModel(module, configs[0], names[0])
        for name, config in zip(names[1:], configs[1:], strict=True):
            wrapped.add_adapter(name, config)
    for name, adapter, is_current in zip(names, adapters, current, strict=True):
        # Other methods compute with their own tensors as they load them.
        lazy = adapter.tensors if adapter.is_lora else adapter.saved()
        tensors = {
            name_in_file(key): weight(tensor) if key in lazy else tensor.load()
            for key, tensor in adapter.tensors.items()
        }
        for layer_name, layer in wrapped.named_modules():
            # A whole PeftModel's state dict keeps unchanged buffers with the base's tensors.
            if isinstance(layer, AuxiliaryTrainingWrapper):
                own = layer.state_dict()
                for key, own_key in layer.adapter_state_dict_load_map(name).items():
                    tensors.setdefault(f"{layer_name}.{key}", own[own_key])
        conversion = "convert_peft_adapter_state_dict_for_transformers"
        with _conversion_off(is_current, conversion, lambda **given: given["adapter_state_dict"]):
            report = set_peft_model_state_dict(wrapped, tensors, adapter_name=name)
        faults = [
            f"unused: {k}" for k in report.unexpected_keys if not _is_duplicate_key(k, tensors)
        ]
        missing = report.missing_keys if adapter.is_lora else ()  # Others derive some tensors.
        faults += [f"missing: {k}" for k in missing if "lora_" in k and f".{name}" in k]
        if faults:
            raise CheckFailed(f"PEFT cannot load {adapter.label} whole:{listed(faults)}")

    # PeftModel activates one adapter at a time; its layers can run several.
    for layer in module.modules():
        if isinstance(layer, BaseTunerLayer) and not adapters[0].is_lora:  # It is the only adapter.
            _read_weight_for_each_call(layer)
        elif isinstance(layer, LoraLayer):
            layer.set_adapter(names, inference_mode=True)
            for name, adapter in zip(names, adapters, strict=True):
                layer.set_scale(name, adapter.weight)
        elif isinstance(layer, AuxiliaryTrainingWrapper):
            layer.set_adapter([name for name in names if name in layer._adapters][-1:])


def _has_current_names(adapter: Adapter, module: Any) -> bool:
    """Tells whether a checkpoint's LoRA names only modules that the loaded model has."""
    known = {name for name, _ in module.named_modules()}
    named = {name.replace(".base_layer", "") for name in adapter.modules(*FACTORS)}
    return adapter.is_lora and not adapter.is_released and named <= known


def _conversion_off(is_off: bool, function: str, unchanged: Callable[..., Any]) -> Any:
    """Returns a context in which one of PEFT's conversions from transformers 4 does nothing.

    PEFT also applies them to an adapter that was trained in transformers 5. For some families it
    then renames the keys twice, or doubles the experts' rank, and cannot load what it saved.
    """
    target = f"peft.utils.transformers_weight_conversion.{function}"
    return mock.patch(target, unchanged) if is_off else contextlib.nullcontext()


def _read_weight_for_each_call(layer: Any) -> None:
    """Gives a PEFT layer its base's weight in memory while it runs, if that weight is on disk.

    Some methods, such as PaCA, change the weight in place during their forward pass.
    """
    parameters = layer.get_base_layer()._parameters
    if isinstance(weight := parameters.get("weight"), OnDisk):
        layer.register_forward_pre_hook(lambda *_: parameters.update(weight=weight.read()))
        layer.register_forward_hook(lambda *_: parameters.update(weight=weight), always_call=True)


def _shorten_patterns(config: Any, adapter: Adapter) -> Any:
    """Shortens a long `rank_pattern` or `alpha_pattern` in a PEFT `config`, and returns the config.

    Where one has over 100 entries, those with equal values are joined into one regular expression,
    in place. That is for speed: once there are more patterns than Python's cache holds, PEFT
    compiles each anew for each module.
    """
    for field in PATTERN_FIELDS if adapter.is_lora else ():
        if len(patterns := getattr(config, field) or {}) > _MANY_PATTERNS:
            setattr(config, field, joined_by_value(patterns, adapter.modules(*FACTORS)))
    return config


def _is_duplicate_key(key: str, keys: Container[str]) -> bool:
    """Tells whether a key that PEFT left unused is only a second copy of a tensor that it loaded.

    PEFT saves a tied head's trainable tokens, and a resized module, twice, but loads one. So this
    holds for any `token_adapter` key, and for a `modules_to_save` key whose plain form is in
    `keys`, the names of all the adapter's tensors.
    """
    plain = key.replace(".modules_to_save.", ".")
    return ".token_adapter." in key or (plain != key and plain in keys)
