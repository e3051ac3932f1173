"""A matrix as 8-bit codes and a scale for each row, computed a few rows at a time."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from weightship.targets.compressed.choice import Choice
from weightship.tensors.dtypes import torch_dtype
from weightship.tensors.lazy import Observer, Reader, Tensor, by_rows, tile_bounds

SCALE = "_scale"  # After the weight's name.


@dataclass(frozen=True)
class Scheme:
    """A row's largest magnitude is divided by `top`, and its codes lie from `low` to `high`."""

    dtype: str
    kind: str
    top: float
    low: float
    high: float


SCHEMES = {
    "fp8": Scheme("float8_e4m3fn", "float", 448, -448, 448),
    "int8": Scheme("int8", "int", 127.5, -128, 127),
}


def _scales(rows: torch.Tensor, top: float, dtype: str) -> torch.Tensor:
    scales = (rows.abs().amax(1, keepdim=True) / top).to(torch_dtype(dtype))
    return scales.where(scales > 0, 1.0)


@dataclass(frozen=True)
class _Scales(Tensor):
    tag = "RowScales"
    source: Tensor
    top: float

    def reader(self, observe: Observer | None = None) -> Reader:
        width, read = self.source.shape[1], self.source.reader(observe)
        rows = (read(*bounds).float().view(-1, width) for bounds in tile_bounds(self.source.shape))
        scales = torch.cat([_scales(each, self.top, self.dtype) for each in rows]).view(-1)
        return lambda start, stop: scales[start:stop]


@dataclass(frozen=True)
class _Codes(Tensor):
    tag = "Codes"
    source: Tensor
    scheme: Scheme
    scale_dtype: str

    def reader(self, observe: Observer | None = None) -> Reader:
        width, read, scheme = self.shape[1], self.source.reader(observe), self.scheme

        def read_rows(first: int, last: int) -> torch.Tensor:
            rows = read(first * width, last * width).float().view(-1, width)
            codes = rows / _scales(rows, scheme.top, self.scale_dtype).float()
            codes = codes.clamp_(scheme.low, scheme.high)
            return (codes.round_() if scheme.kind == "int" else codes).to(torch_dtype(self.dtype))

        return by_rows(width, read_rows)


def quantised(tensors: Mapping[str, Tensor], choice: Choice, scheme: Scheme) -> dict[str, Tensor]:
    result = dict(tensors)
    for name in choice.weights:
        weight = tensors[name]
        dtype = "bfloat16" if weight.dtype == "bfloat16" else "float32"  # float16 would underflow.
        result[name] = _Codes(weight.shape, scheme.dtype, weight, scheme, dtype)
        result[name + SCALE] = _Scales((weight.shape[0], 1), dtype, weight, scheme.top)
    return result


def quantization_config(choice: Choice, scheme: Scheme) -> dict[str, Any]:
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
        "ignore": list(choice.ignore),
        "config_groups": {"group_0": group},
    }
