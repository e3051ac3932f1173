"""Turns the selected weights into 8-bit codes.

A matrix is stored as its codes and one scale for each row. Both are computed lazily, a few rows at
a time.
"""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from weightship.targets.compressed.selection import Selection
from weightship.tensors.dtypes import torch_dtype
from weightship.tensors.lazy import Observer, Reader, Tensor, by_rows

SCALE_SUFFIX = "_scale"  # A weight's scales are stored under its name with this added.

_LARGEST_SCALE_BYTES = 4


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


def quantise_tensors(selection: Selection, scheme: Scheme) -> dict[str, Tensor]:
    """Returns the selection's tensors, with its weights quantised lazily to FP8 or int8.

    Each such weight keeps its name, and gains a `NAME_scale` tensor with one scale for each row.
    """
    result = dict(selection.tensors)
    for name in selection.weights:
        weight = selection.tensors[name]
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
