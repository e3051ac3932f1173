"""Chooses the weights to quantise, and turns them into 8-bit codes.

A matrix is stored as its codes and one scale for each row. Both are computed lazily, a few rows at
a time.
"""

import re
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING

from weightship.errors import InputError, listed
from weightship.model.architecture import architecture_of, is_text_generator
from weightship.model.layout import layout_of
from weightship.model.model import Model
from weightship.tensors.dtypes import torch_dtype
from weightship.tensors.lazy import Observer, Reader, Tensor, by_rows

# Routers, and the layers of linear attention, lose most by quantising and save least space.
_NEVER_QUANTISED = re.compile(r"\.(gate|shared_expert_gate)$|router|\.linear_attn\.")

SCALE_SUFFIX = "_scale"  # A weight's scales are stored under its name with this added.

_LARGEST_SCALE_BYTES = 4


@dataclass(frozen=True)
class Selection:
    """The weights that are quantised, and the layers that a runtime must leave alone.

    Attributes:
        weights: The tensors to quantise, by their names on disk.
        ignore: The other linear layers and routers, each under its name in the loaded model and its
            name on disk.
    """

    weights: frozenset[str]
    ignore: tuple[str, ...]


@dataclass(frozen=True)
class Scheme:
    """An 8-bit number format for weights.

    Attributes:
        dtype: The dtype of the codes.
        kind: "float" or "int", as compressed-tensors calls the format.
        divisor: A row's scale is its largest magnitude divided by this.
        low: The lowest code.
        high: The highest code.
    """

    dtype: str
    kind: str
    divisor: float
    low: float
    high: float


SCHEMES = {
    "fp8": Scheme("float8_e4m3fn", "float", 448, -448, 448),
    "int8": Scheme("int8", "int", 127.5, -128, 127),
}


def require_decoder(model: Model, *, has_task: bool) -> None:
    """Raises InputError unless the model is a text decoder whose answers can be proven.

    One that generates no text, such as an embedder, can be proven only if it `has_task`.
    """
    architecture = architecture_of(model)
    family = type(architecture.config)
    # transformers can make a decoder of BERT too, which is why its family must be no encoder's.
    is_body = family in MODEL_FOR_CAUSAL_LM_MAPPING and family not in MODEL_FOR_MASKED_LM_MAPPING
    is_body = is_body and not architecture.config.is_encoder_decoder
    if not (is_text_generator(model) or (is_body and has_task)):
        raise InputError(
            f"compressed is for text decoders that generate, embed or rank, and this "
            f"{architecture.name} is none.\nRemove compressed."
        )


def select_weights(model: Model) -> Selection:
    """Selects the decoder's linear layers and experts for quantising, as llm-compressor does.

    The output head, routers, linear attention and all that is outside the decoder are left alone.

    Raises InputError if the model has nothing to quantise, or stores several layers or experts
    fused in one tensor.
    """
    architecture = architecture_of(model)
    layout, decoder = layout_of(architecture, model.tensors), architecture.skeleton.get_decoder()
    inside = set(decoder.modules()) - {architecture.skeleton.get_output_embeddings()}
    weights, ignore, fused = set(), set(), []
    for name, shape in architecture.shapes.items():
        module = name.rpartition(".")[0]
        layer, sources = architecture.modules[module], layout.sources.get(name, ())
        is_linear = isinstance(layer, torch.nn.Linear) and len(shape) == 2
        is_experts = len(shape) == 3 and re.search(r"expert|moe", name) and "conv" not in name
        if layer in inside and (is_experts or (is_linear and not _NEVER_QUANTISED.search(module))):
            if name in layout.renamed if is_linear else name not in layout.renamed:
                weights |= set(sources)
            else:
                fused.append(name)
        elif is_linear or (len(shape) == 2 and _NEVER_QUANTISED.search(module)):
            ignore |= {module, *(source.rpartition(".")[0] for source in sources)}
    fused += [n for n in weights if len(model.tensors[n].shape) != 2 or not n.endswith(".weight")]
    if fused or not weights:
        why = f"stores these fused:{listed(fused, 3)}" if fused else "has no linear layers."
        raise InputError(
            f"compressed quantises one matrix for each layer or expert, and {architecture.name} "
            f"{why}\nRemove compressed."
        )
    return Selection(frozenset(weights), tuple(sorted(ignore)))


def quantise_tensors(
    tensors: Mapping[str, Tensor], selection: Selection, scheme: Scheme
) -> dict[str, Tensor]:
    """Returns `tensors` with the weights in `selection` quantised lazily to FP8 or int8.

    Each such weight keeps its name, and gains a `NAME_scale` tensor with one scale for each row.
    """
    result = dict(tensors)
    for name in selection.weights:
        weight = tensors[name]
        dtype = "bfloat16" if weight.dtype == "bfloat16" else "float32"  # float16 would underflow.
        scales = torch.zeros((weight.shape[0], 1), dtype=torch_dtype(dtype), device="cpu")
        result[name] = codes = _Codes(weight.shape, scheme.dtype, weight, scheme, scales)
        result[name + SCALE_SUFFIX] = _Scales((weight.shape[0], 1), dtype, codes)
    return result


def quantization_config(selection: Selection, scheme: Scheme) -> dict[str, Any]:
    """Returns the `quantization_config` entry for the config.json of an FP8 or int8 export.

    It declares weights with a fixed scale for each row, and activations that the runtime quantises
    token by token.
    """
    numbers = {"num_bits": 8, "type": scheme.kind, "symmetric": True}
    layout = f"{scheme.kind}-quantized"
    group = {
        "targets": ["Linear"],
        "format": layout,
        "weights": numbers | {"strategy": "channel", "dynamic": False},
        "input_activations": numbers | {"strategy": "token", "dynamic": True},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "quantization_status": "compressed",
        "ignore": list(selection.ignore),
        "config_groups": {"group_0": group},
    }


def with_scales_last(shard: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """Moves the row scales to the end of a shard, if they are still aligned there.

    Writing the codes then yields them, and the saved weights are read only once.
    """
    scales = {name: each for name, each in shard.items() if isinstance(each, _Scales)}
    rest = {name: each for name, each in shard.items() if name not in scales}
    is_aligned = sum(each.nbytes for each in rest.values()) % _LARGEST_SCALE_BYTES == 0
    return rest | scales if is_aligned else shard


@dataclass(frozen=True, eq=False)
class _Codes(Tensor):
    """A lazy matrix that holds the 8-bit codes of the matrix `source`.

    Attributes:
        scales: A column that gets each row's scale as the row is read, and is zero until then.
    """

    tag = "Codes"
    source: Tensor
    scheme: Scheme
    scales: torch.Tensor

    def reader(self, on_read: Observer | None = None) -> Reader:
        """Returns a function that reads a range of `source`'s elements, quantised to 8 bits.

        Each row is divided by its scale as the file will store it, that is, rounded to the dtype of
        `scales`. The scale is the row's largest magnitude over the scheme's divisor, or 1 for zero.
        """
        width, read, scheme = self.shape[1], self.source.reader(on_read), self.scheme

        def read_rows(first: int, last: int) -> torch.Tensor:
            """Returns the rows from `first` up to but not including `last`, quantised to 8 bits."""
            rows = read(first * width, last * width).view(-1, width).to(torch.float32, copy=True)
            scales = (rows.abs().amax(1, keepdim=True) / scheme.divisor).to(self.scales.dtype)
            self.scales[first:last] = scales = scales.where(scales > 0, 1.0)
            codes = rows.div_(scales.float()).clamp_(scheme.low, scheme.high)
            return (codes.round_() if scheme.kind == "int" else codes).to(torch_dtype(self.dtype))

        return by_rows(width, read_rows)


@dataclass(frozen=True)
class _Scales(Tensor):
    """A lazy column that holds the scale of each row of `codes`."""

    tag = "RowScales"
    codes: _Codes

    def reader(self, on_read: Observer | None = None) -> Reader:
        """Returns a function that gives a range of the scales, quantising first if that is due."""
        if not self.codes.scales.all():
            deque(self.codes.tiles(on_read), maxlen=0)
        return lambda start, stop: self.codes.scales.view(-1)[start:stop]
