"""Compares each layer that PEFT adapts with the same layer of the release, on one-hot inputs.

A one-hot input reads a column of the weight, so the only honest difference is one rounding. No
bound on logits can be that tight. A method other than LoRA may change only a few columns, so its
layers are run on dense inputs too.
"""

import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from peft.tuners.ln_tuning.layer import LNTuningLayer
from peft.tuners.lora.layer import ParamWrapper
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import nn
from transformers.pytorch_utils import Conv1D

from weightship.checks.loaded_models import SourceAndRelease, adapted_layers
from weightship.checks.rounding import FLOAT32_SLACK, coarsest, float_dtypes, spacing_at
from weightship.client.witness.weights import trained_tokens
from weightship.errors import CheckFailed, listed
from weightship.inference.on_disk import keep_columns
from weightship.model.runtime_tensors import runtime_tensors
from weightship.model.vocab_size import vocabulary_axes
from weightship.progress import counted
from weightship.release.manifest import Check, passed
from weightship.tensors.dtypes import torch_dtype

_PROBES = 8
_ENTRIES_PER_OUTLIER = 10_000
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_LINEAR_LAYERS = (nn.Linear, Conv1D, *_CONVOLUTIONS)

# What probing one tensor gives: its run-time name, the source's values, the release's values, and
# the size of any bias that was subtracted from both, which adds float32 noise.
_ProbedValues = tuple[str, torch.Tensor, torch.Tensor, torch.Tensor | float]


def prepare(pair: SourceAndRelease) -> None:
    """Makes each adapted linear layer on disk keep a few weight columns in memory when next run.

    `check` compares just those columns of the source and the release, so it need not read the
    layers from disk a second time.
    """
    for name, layer in adapted_layers(pair.source).items():
        for module in (*layer.modules(), *pair.release.get_submodule(name).modules()):
            if isinstance(module, nn.Linear):
                keep_columns(module.weight, _probed_indices(name, module.in_features, _PROBES))


def check(pair: SourceAndRelease) -> list[Check]:
    """Checks that each adapted layer of the release computes what PEFT's layer does in the source.

    The layers are compared on a few weight columns, which may differ by one rounding. Returns the
    passed check, or an empty list if the source has no adapted layer. Raises CheckFailed with the
    tensors that differ.
    """
    count = len(adapted_layers(pair.source))
    if not count:
        return []
    dtypes = {name: tensor.dtype for name, tensor in runtime_tensors(pair.written.model).items()}
    source_rows = dict.fromkeys(vocabulary_axes(pair.planned.model), pair.source_vocab_size)
    if faults := sorted(_find_faults(pair, dtypes, source_rows)):
        hint = (
            "\nPEFT's own merge differs from its unmerged layer here. Release the adapter itself "
            "with lora.merge: false."
        ) * (_is_other_than_lora(pair) and not pair.written.adapters)
        raise CheckFailed(
            f"These released tensors are not what PEFT computes:{listed(faults)}{hint}"
        )
    return [
        passed(
            "behaviour per module",
            f"{counted(count, 'module')} equal to PEFT's own, but for one rounding",
        )
    ]


def _find_faults(
    pair: SourceAndRelease, dtypes: Mapping[str, str], source_rows: Mapping[str, int]
) -> Iterator[str]:
    """Yields an error line for each released tensor of an adapted layer that differs from PEFT's.

    Only a few columns or rows of a large tensor are compared, and a difference that one rounding
    explains is allowed.

    Args:
        dtypes: The dtype in which the release stores each tensor, by its run-time name.
        source_rows: For each tensor with a row per token, how many rows the source knows.
    """
    slack = FLOAT32_SLACK + _unmerged_slack(pair)
    for name, layer in adapted_layers(pair.source).items():
        released_layer = pair.release.get_submodule(name)
        for tensor, expected, found, noise in _probe_layer(
            name, layer, released_layer, source_rows
        ):
            spacing = spacing_at(found, torch_dtype(dtypes.get(tensor, "float32")))
            allowed = spacing / 2 + slack * (expected.abs().max() + noise)
            error = (found - expected).abs()
            if (~(error <= allowed)).sum() > _allowed_outliers(pair, error):
                yield f"{tensor}: off by up to {float(error.max()):.3g}"
        if _is_other_than_lora(pair):
            share = _dense_error(name, layer, released_layer, source_rows.get(f"{name}.weight"))
            rounding = torch.finfo(torch_dtype(dtypes.get(f"{name}.weight", "float32"))).eps
            if not share <= rounding + slack:
                yield f"{name}: off by {share:.3g} of its output on dense inputs"


def _is_other_than_lora(pair: SourceAndRelease) -> bool:
    """Tells whether the source has an adapter of another method than LoRA."""
    return not all(adapter.is_lora for adapter in pair.planned.adapters)


def _dense_error(name: str, layer: Any, released_layer: Any, rows: int | None) -> float:
    """Returns the relative error of a released linear layer or convolution on inputs of noise.

    The roundings of a row's weights mostly cancel, so an honest error is a fraction of one. Any
    other kind of layer gives 0. Only the first `rows` outputs count.
    """
    if not isinstance(base_layer := _base_layer(layer), _LINEAR_LAYERS):
        return 0.0
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    inputs = torch.randn(_one_hot_inputs(name, base_layer).shape, generator=generator)
    expected, found = layer(inputs)[:, :rows], released_layer(inputs)[:, :rows]
    return float((found - expected).norm() / expected.norm().clamp(min=1e-30))


def _base_layer(layer: Any) -> Any:
    """Returns the model's own module inside one of PEFT's layers."""
    return layer.get_base_layer() if isinstance(layer, BaseTunerLayer) else layer.original_module


def _allowed_outliers(pair: SourceAndRelease, probed: torch.Tensor) -> int:
    """Returns how many elements of `probed` may exceed the error bound without failing the check.

    That is 0, unless adapters are combined by TIES: then it is 1, plus 1 for every 10,000 elements.
    Where TIES elects a sign, the last bit of a sum can decide whether an element is kept.
    """
    combine = pair.planned.combine
    return 1 + probed.numel() // _ENTRIES_PER_OUTLIER if combine and combine.elects_signs else 0


def _unmerged_slack(pair: SourceAndRelease) -> float:
    """Returns the extra relative error to allow for a release that is an unmerged adapter, else 0.

    In such a release the LoRA factors and the base may each have been rounded, and not only their
    sum.
    """
    if not pair.written.adapters:
        return 0.0
    planned, written = pair.planned.model, pair.written
    dtypes = float_dtypes(planned.tensors, written.model.tensors, written.adapters[0].tensors)
    return 2 * torch.finfo(coarsest(dtypes)).eps if dtypes else 0.0


def _probe_layer(
    name: str, layer: Any, released_layer: Any, source_rows: Mapping[str, int]
) -> Iterator[_ProbedValues]:
    """Yields sample values of one adapted layer's float tensors, from PEFT and from the release.

    Each item has the tensor's name, the values from `layer`, those from `released_layer`, and the
    size of any bias that was subtracted from both. An embedding is sampled with token ids, and a
    linear or convolutional layer with one-hot inputs. Other tensors, such as stacked experts or a
    norm that was trained whole, are read directly. `source_rows` limits a tensor with a row per
    token to the rows that the source knows.
    """
    rows = source_rows.get(f"{name}.weight")
    base_layer = _base_layer(layer)
    if isinstance(layer, ParamWrapper):
        yield from _probe_parameters(name, layer, released_layer)
    elif isinstance(base_layer, nn.Embedding):
        ids = _probed_indices(name, rows or base_layer.weight.shape[0], 4 * _PROBES)
        tokens = trained_tokens(layer._modules.get("token_adapter", layer))
        tokens = [index for index in tokens if index < (rows or index + 1)]
        ids = torch.cat([ids, torch.tensor(tokens, dtype=ids.dtype)])
        scale = getattr(base_layer, "embed_scale", None)
        scale = 1.0 if scale is None else scale
        yield f"{name}.weight", layer(ids[None]) / scale, released_layer(ids[None]) / scale, 0.0
    elif isinstance(base_layer, _LINEAR_LAYERS):
        inputs = _one_hot_inputs(name, base_layer)
        expected, found = layer(inputs)[:, :rows], released_layer(inputs)[:, :rows]
        noise = expected[:1].abs()
        yield f"{name}.weight", expected[1:] - expected[:1], found[1:] - found[:1], noise
        yield f"{name}.bias", expected[0], found[0], 0.0
    else:
        trained = _trained_copy(layer).state_dict()
        released = _active_module(released_layer).state_dict()
        for key, expected in trained.items():
            if expected.is_floating_point() and expected.ndim:
                rows = source_rows.get(f"{name}.{key}")
                yield f"{name}.{key}", expected[:rows], released[key][:rows], 0.0


def _probed_indices(name: str, size: int, count: int) -> torch.Tensor:
    """Returns `count` random indices below `size`, seeded by a layer's `name`.

    They may repeat. They differ from layer to layer, and are the same in every run.
    """
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return torch.randint(size, (count,), generator=generator)


def _one_hot_inputs(name: str, layer: Any) -> torch.Tensor:
    """Returns a batch of inputs that read out a linear or convolutional layer's bias and weight.

    The first is all zeros, and gives the bias. The other 8 are one-hot, at positions seeded by
    `name`, and each gives one column of the weight on top of the bias.
    """
    if isinstance(layer, _CONVOLUTIONS):
        reach = (
            dilation * size
            for dilation, size in zip(layer.dilation, layer.kernel_size, strict=True)
        )
        shape = (layer.in_channels, *reach)
    else:
        shape = (layer.weight.shape[0 if isinstance(layer, Conv1D) else 1],)
    inputs = torch.zeros(1 + _PROBES, *shape)
    indices = _probed_indices(name, inputs[0].numel(), _PROBES)
    inputs.view(1 + _PROBES, -1)[torch.arange(1, 1 + _PROBES), indices] = 1.0
    return inputs


def _probe_parameters(name: str, layer: Any, released_layer: Any) -> Iterator[_ProbedValues]:
    """Yields the source's and the release's values of parameters that LoRA adapts directly.

    These are PEFT's `target_parameters`, such as stacked experts, which come one expert at a time.
    They have no forward pass of their own, so the update is added to the weight here. Each item has
    the name, the values from `layer`, those from `released_layer`, and 0 for the bias.
    """
    released = _parameters_with_updates(released_layer)
    for parameter, expected in _parameters_with_updates(layer).items():
        found = released[parameter] if released else getattr(released_layer, parameter)
        for index in range(len(expected)) if expected.ndim == 3 else [slice(None)]:
            yield f"{name}.{parameter}", expected[index], found[index], 0.0


def _parameters_with_updates(layer: Any) -> dict[str, torch.Tensor]:
    """Returns weight plus LoRA updates for each of PEFT's `target_parameters` in a layer, by name.

    The result is empty for a layer that PEFT has not wrapped.
    """
    sums: dict[str, torch.Tensor] = {}
    while isinstance(layer, ParamWrapper):
        total = sums.get(layer.parameter_name, layer.get_param())
        for adapter in layer.lora_A:
            total = total + layer.get_delta_weight(adapter)
        sums[layer.parameter_name] = total
        layer = layer.base_layer
    return sums


def _active_module(layer: Any) -> nn.Module:
    """Returns the trained copy inside PEFT's wrapper around a whole module, or the layer itself."""
    is_wrapper = isinstance(layer, AuxiliaryTrainingWrapper | LNTuningLayer)
    return _trained_copy(layer) if is_wrapper else layer


def _trained_copy(layer: Any) -> nn.Module:
    """Returns the module that a wrapper for `modules_to_save` or LN tuning runs."""
    copies = layer.ln_tuning_layers if isinstance(layer, LNTuningLayer) else layer.modules_to_save
    return copies[layer.active_adapters[0]]
