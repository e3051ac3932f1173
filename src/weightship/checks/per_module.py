"""Compares each adapted layer with its released twin, on one-hot inputs.

A one-hot input reads a column of the weight, so the only honest difference is one rounding.
No bound on logits can be that tight.
"""

import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from peft.tuners.lora.layer import ParamWrapper
from peft.utils.other import AuxiliaryTrainingWrapper, TrainableTokensWrapper
from torch import nn
from transformers.pytorch_utils import Conv1D

from weightship.checkpoints.keys import plain_name
from weightship.checks.rounding import FLOAT32_SLACK, coarsest, float_dtypes, step_at
from weightship.errors import CheckFailed, listed
from weightship.inference.building import Pair
from weightship.inference.on_disk import keep_columns
from weightship.model.runtime import runtime_tensors
from weightship.model.vocab_size import vocabulary_axes
from weightship.progress import counted
from weightship.release.manifest import Check, passed
from weightship.tensors.dtypes import torch_dtype

_PROBES = 8
_CLOSE_CALL_ENTRIES = 10_000
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)

# The name of a run-time tensor, the source's values, the release's, and float32 noise beside them.
_Comparison = tuple[str, torch.Tensor, torch.Tensor, torch.Tensor | float]


def prepare(pair: Pair) -> None:
    """Has the next forward passes keep the probed columns, which spares a read of both models."""
    for name, layer in adapted_layers(pair.source).items():
        for module in (*layer.modules(), *pair.release.get_submodule(name).modules()):
            if isinstance(module, nn.Linear):
                keep_columns(module.weight, _places(name, module.in_features, _PROBES))


def check(pair: Pair) -> list[Check]:
    count = len(adapted_layers(pair.source))
    if not count:
        return []
    dtypes = {name: tensor.dtype for name, tensor in runtime_tensors(pair.written.model).items()}
    old_rows = dict.fromkeys(vocabulary_axes(pair.planned.model), pair.tokens)
    if faults := sorted(_faults(pair, dtypes, old_rows)):
        raise CheckFailed(f"These released tensors are not what PEFT computes:{listed(faults)}")
    return [
        passed(
            "behaviour per module",
            f"{counted(count, 'module')} equal to PEFT's own, but for one rounding",
        )
    ]


def adapted_layers(model: Any) -> dict[str, nn.Module]:
    """PEFT's wrappers, outermost only."""
    layers: dict[str, nn.Module] = {}
    for name, layer in model.named_modules():
        is_wrapper = isinstance(layer, LoraLayer | AuxiliaryTrainingWrapper)
        if is_wrapper and plain_name(f"{name}.") == f"{name}.":
            layers[name] = layer
    return layers


def _faults(pair: Pair, dtypes: Mapping[str, str], old_rows: Mapping[str, int]) -> Iterator[str]:
    """Names each tensor that is more than half a step of its dtype from PEFT's result.

    `old_rows` says, for tensors with a row for each token, how many belong to the source's.
    """
    slack = FLOAT32_SLACK + _unmerged_slack(pair)
    for name, layer in adapted_layers(pair.source).items():
        twin = pair.release.get_submodule(name)
        for tensor, expected, found, noise in _comparisons(name, layer, twin, old_rows):
            step = step_at(found, torch_dtype(dtypes.get(tensor, "float32")))
            allowed = step / 2 + slack * (expected.abs().max() + noise)
            error = (found - expected).abs()
            if (~(error <= allowed)).sum() > _close_calls(pair, error):
                yield f"{tensor}: off by up to {float(error.max()):.3g}"


def _close_calls(pair: Pair, probed: torch.Tensor) -> int:
    """How many entries may be off. Under TIES, the last bit decides whether some are kept."""
    how = pair.planned.combine
    return 1 + probed.numel() // _CLOSE_CALL_ENTRIES if how and how.elects_signs else 0


def _unmerged_slack(pair: Pair) -> float:
    """In an adapter's release it is the factors and the base that may be rounded, not their sum."""
    if not pair.written.adapters:
        return 0.0
    planned, written = pair.planned.model, pair.written
    dtypes = float_dtypes(planned.tensors, written.model.tensors, written.adapters[0].tensors)
    return 2 * torch.finfo(coarsest(dtypes)).eps if dtypes else 0.0


def _comparisons(
    name: str, layer: Any, twin: Any, old_rows: Mapping[str, int]
) -> Iterator[_Comparison]:
    rows = old_rows.get(f"{name}.weight")
    plain = layer.get_base_layer() if isinstance(layer, LoraLayer) else layer.original_module
    if isinstance(layer, ParamWrapper):
        yield from _parameter_comparisons(name, layer, twin)
    elif isinstance(plain, nn.Embedding):
        ids = _places(name, rows or plain.weight.shape[0], 4 * _PROBES)
        if isinstance(layer, TrainableTokensWrapper):
            trained = [i for ids in layer.token_adapter.token_indices.values() for i in ids]
            trained = [index for index in trained if index < (rows or index + 1)]
            ids = torch.cat([ids, torch.tensor(trained, dtype=ids.dtype)])
        scale = getattr(plain, "embed_scale", None)
        scale = 1.0 if scale is None else scale
        yield f"{name}.weight", layer(ids[None]) / scale, twin(ids[None]) / scale, 0.0
    elif isinstance(plain, (nn.Linear, Conv1D, *_CONVOLUTIONS)):
        inputs = _one_hots(name, plain)
        expected, found = layer(inputs)[:, :rows], twin(inputs)[:, :rows]
        noise = expected[:1].abs()
        yield f"{name}.weight", expected[1:] - expected[:1], found[1:] - found[:1], noise
        yield f"{name}.bias", expected[0], found[0], 0.0
    else:
        trained = layer.modules_to_save[layer.active_adapters[0]].state_dict()
        released = _active(twin).state_dict()
        for key, expected in trained.items():
            if expected.is_floating_point() and expected.ndim:
                rows = old_rows.get(f"{name}.{key}")
                yield f"{name}.{key}", expected[:rows], released[key][:rows], 0.0


def _places(name: str, size: int, count: int) -> torch.Tensor:
    """Where a layer is probed: other places for each layer, and the same ones in every run."""
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return torch.randint(size, (count,), generator=generator)


def _one_hots(name: str, layer: Any) -> torch.Tensor:
    """A batch of zeros, which reads the bias, followed by inputs with a single one."""
    if isinstance(layer, _CONVOLUTIONS):
        reach = (
            dilation * size
            for dilation, size in zip(layer.dilation, layer.kernel_size, strict=True)
        )
        shape = (layer.in_channels, *reach)
    else:
        shape = (layer.weight.shape[0 if isinstance(layer, Conv1D) else 1],)
    inputs = torch.zeros(1 + _PROBES, *shape)
    places = _places(name, inputs[0].numel(), _PROBES)
    inputs.view(1 + _PROBES, -1)[torch.arange(1, 1 + _PROBES), places] = 1.0
    return inputs


def _parameter_comparisons(name: str, layer: Any, twin: Any) -> Iterator[_Comparison]:
    """Raw parameters have no forward pass of their own, so PEFT's sums are compared."""
    released = _as_peft_sums(twin)
    for parameter, expected in _as_peft_sums(layer).items():
        found = released[parameter] if released else getattr(twin, parameter)
        for index in range(len(expected)) if expected.ndim == 3 else [slice(None)]:
            yield f"{name}.{parameter}", expected[index], found[index], 0.0


def _as_peft_sums(layer: Any) -> dict[str, torch.Tensor]:
    sums: dict[str, torch.Tensor] = {}
    while isinstance(layer, ParamWrapper):
        total = sums.get(layer.parameter_name, layer.get_param())
        for adapter in layer.lora_A:
            total = total + layer.get_delta_weight(adapter)
        sums[layer.parameter_name] = total
        layer = layer.base_layer
    return sums


def _active(layer: Any) -> nn.Module:
    is_wrapper = isinstance(layer, AuxiliaryTrainingWrapper)
    return layer.modules_to_save[layer.active_adapters[0]] if is_wrapper else layer
