"""Chooses the weights to quantise, turns them into 8-bit codes, and checks the written codes.

A matrix is stored as its codes and one scale for each row. Both are computed lazily, a few rows at
a time.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING

from weightship.checks.rounding import spacing_at
from weightship.errors import CheckFailed, InputError, listed
from weightship.model.architecture import architecture_of, is_text_generator
from weightship.model.layout import layout_of
from weightship.model.model import Model
from weightship.release.manifest import Check, passed
from weightship.tensors.compare import same_values
from weightship.tensors.dtypes import torch_dtype
from weightship.tensors.lazy import Observer, Reader, Tensor, by_rows, tile_bounds

# Routers, and the layers of linear attention, lose most by quantising and save least space.
_NEVER_QUANTISED = re.compile(r"\.(gate|shared_expert_gate)$|router|\.linear_attn\.")

SCALE_SUFFIX = "_scale"  # A weight's scales are stored under its name with this added.

_SCALE_ROUNDING = 2.0**-8  # A scale may be stored in bfloat16.
_FLOAT32_NOISE = 1 + 2.0**-14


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
        result[name] = _Codes(weight.shape, scheme.dtype, weight, scheme, dtype)
        result[name + SCALE_SUFFIX] = _Scales((weight.shape[0], 1), dtype, weight, scheme.divisor)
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


def check_matches_source(
    label: str, saved: Mapping[str, Tensor], found: Mapping[str, Tensor], scheme: Scheme
) -> Check:
    """Checks that an FP8 or int8 export's tensors, `found`, are the `saved` ones rounded to 8 bits.

    A quantised value must be within half a quantisation step of the saved one. The bound has almost
    no slack, so that it catches weights that lack a LoRA update: the update is smaller than a step,
    but it makes some values round the other way. A tensor that is not quantised must be equal.

    `label` is the export's folder name. Raises CheckFailed with the names of the tensors that
    differ.
    """
    scaled = {name for name in saved if name + SCALE_SUFFIX in found}
    expected = {*saved, *(name + SCALE_SUFFIX for name in scaled)}
    faults = [f"missing or extra: {name}" for name in sorted(expected ^ found.keys())]
    for name, weight in saved.items() if not faults else ():
        other = found[name]
        if weight.shape != other.shape or not (
            _has_nearest_codes(weight, other, found[name + SCALE_SUFFIX], scheme)
            if name in scaled
            else weight.dtype == other.dtype and same_values(weight, other)
        ):
            faults.append(f"values: {name}")
    if faults:
        raise CheckFailed(f"{label}/ was not made from the saved model:{listed(faults)}")
    detail = f"every value of {len(scaled)} matrices is the nearest code, and the rest is equal"
    return passed(f"{label} tied to the saved model", detail)


def _row_scales(rows: torch.Tensor, divisor: float, dtype: str) -> torch.Tensor:
    """Returns each row's quantisation scale, its largest magnitude over `divisor`, as a column.

    The column is in `dtype`. A scale of zero becomes 1.
    """
    scales = (rows.abs().amax(1, keepdim=True) / divisor).to(torch_dtype(dtype))
    return scales.where(scales > 0, 1.0)


@dataclass(frozen=True)
class _Scales(Tensor):
    """A lazy column that holds the scale of each row of the matrix `source`."""

    tag = "RowScales"
    source: Tensor
    divisor: float

    def reader(self, on_read: Observer | None = None) -> Reader:
        """Computes the quantisation scale of every row of `source`, in one pass over that matrix.

        Returns a function that gives the scales from index `start` to `stop`.
        """
        width, read = self.source.shape[1], self.source.reader(on_read)
        rows = (read(*bounds).float().view(-1, width) for bounds in tile_bounds(self.source.shape))
        scales = torch.cat([_row_scales(each, self.divisor, self.dtype) for each in rows]).view(-1)
        return lambda start, stop: scales[start:stop]


@dataclass(frozen=True)
class _Codes(Tensor):
    """A lazy matrix that holds the 8-bit codes of the matrix `source`."""

    tag = "Codes"
    source: Tensor
    scheme: Scheme
    scale_dtype: str

    def reader(self, on_read: Observer | None = None) -> Reader:
        """Returns a function that reads a range of `source`'s elements, quantised to 8 bits.

        Each row is divided by its scale as the file will store it, that is, rounded to
        `scale_dtype`.
        """
        width, read, scheme = self.shape[1], self.source.reader(on_read), self.scheme

        def read_rows(first: int, last: int) -> torch.Tensor:
            """Returns the rows from `first` up to but not including `last`, quantised to 8 bits."""
            rows = read(first * width, last * width).float().view(-1, width)
            codes = rows / _row_scales(rows, scheme.divisor, self.scale_dtype).float()
            codes = codes.clamp_(scheme.low, scheme.high)
            return (codes.round_() if scheme.kind == "int" else codes).to(torch_dtype(self.dtype))

        return by_rows(width, read_rows)


def _has_nearest_codes(weight: Tensor, codes: Tensor, scale: Tensor, scheme: Scheme) -> bool:
    """Tells whether the 8-bit values `codes` and row scales `scale` quantise `weight` correctly.

    Unless a row is all zeros, its scale must be its largest magnitude over 448 (FP8) or 127.5
    (int8), within bfloat16's rounding. Each code must be the 8-bit value nearest to the weight
    divided by that scale.
    """
    height, width = weight.shape
    if codes.dtype != scheme.dtype or scale.shape != (height, 1):
        return False
    scales, read, read_codes = scale.load().float(), weight.reader(), codes.reader()
    for start, stop in tile_bounds(weight.shape):
        exact = read(start, stop).float().view(-1, width) / scales[start // width : stop // width]
        largest = exact.abs().amax(1)
        is_scaled = ((largest / scheme.divisor - 1).abs() <= _SCALE_ROUNDING) | (largest == 0)
        exact = exact.clamp_(scheme.low, scheme.high)
        step = spacing_at(exact, torch_dtype(scheme.dtype)) if scheme.kind == "float" else 1.0
        error = (read_codes(start, stop).float().view(-1, width) - exact).abs_()
        if not (is_scaled.all() and (error <= step * (_FLOAT32_NOISE / 2)).all()):
            return False
    return True
