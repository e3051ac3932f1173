"""Reads FP8 weights, with one scale for the tensor, for each channel or for each block.

A weight is a float8 matrix, or a stack of experts' matrices. Its scales lie beside it as
`weight_scale_inv`, `weight_scale` or `scale`. Which elements share a scale is worked out from the
shape of the scales and from the block sizes that the config names.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from weightship.checkpoints.quantised import compressed
from weightship.errors import InputError, listed
from weightship.tensors.dtypes import PLAIN_FLOATS, torch_dtype
from weightship.tensors.lazy import Observer, Reader, Shape, Tensor, by_rows

METHODS = ("fp8", "fbgemm_fp8", "compressed-tensors")

_WEIGHT_DTYPES = ("float8_e4m3fn", "float8_e5m2")
_SCALE_DTYPES = (*PLAIN_FLOATS, "float8_e8m0fnu")
_DEFAULT_BLOCK = (128, 128)
# These serve to quantise activations and the key-value cache, and mean nothing without FP8.
_RUN_TIME_SCALE = re.compile(
    r"(input|output)_((global_)?scale(_ub)?|zero_point)|(.*_)?activation_scale"
)
_CACHE_SCALE = re.compile(r"(q|k|v|kv|prob)_(scale|zero_point)")

# How many rows and columns share a scale.
_Block = tuple[int, int]


@dataclass(frozen=True)
class Scaled(Tensor):
    """An FP8 matrix, or a stack of them, times its scales, computed in float32 and rounded once.

    Attributes:
        source: The FP8 values, as (rows, columns) or (matrices, rows, columns).
        grid: The shape of the scales, as (matrices or 1, blocks down, blocks across).
        block: How many rows and columns share a scale. Blocks at the edges may be smaller.
    """

    tag = "Scaled"
    source: Tensor
    scales: Tensor
    grid: Shape
    block: _Block

    def reader(self, on_read: Observer | None = None) -> Reader:
        """Returns a function that reads a range of elements, each FP8 value times its scale."""
        import torch

        read, read_scales = self.source.reader(on_read), self.scales.reader(on_read)
        height, width = self.shape[-2:]
        matrices, down, across = self.grid

        def read_rows(first: int, last: int) -> torch.Tensor:
            """Returns the rows from `first` up to `last`, each FP8 value times its scale."""
            rows = torch.arange(first, last)
            in_grid = rows // height % matrices * down + rows % height // self.block[0]
            top, bottom = int(in_grid.min()), int(in_grid.max()) + 1
            scales = read_scales(top * across, bottom * across).float().view(-1, across)
            if across > 1:
                scales = scales.repeat_interleave(self.block[1], dim=1)[:, :width]
            values = read(first * width, last * width).float().view(-1, width)
            return values.mul_(scales[in_grid - top]).to(torch_dtype(self.dtype))

        return by_rows(width, read_rows)


def dequantise(
    tensors: Mapping[str, Tensor], settings: Mapping[str, Any], dtype: str, label: str
) -> dict[str, Tensor]:
    """Returns the tensors with each FP8 weight as lazy floats of `dtype`, and with no scales.

    The scales for activations and for the key-value cache are dropped too. `settings` is the
    `quantization_config`. Raises InputError if a weight's scales are missing or do not fit, or a
    scale has no FP8 weight.
    """
    blocks = _block_sizes(settings, label)
    plain = dict(tensors)
    faults = []
    for name, weight in tensors.items():
        if weight.dtype not in _WEIGHT_DTYPES:
            continue
        spellings = (f"{name}_scale_inv", f"{name}_scale", f"{name.removesuffix('weight')}scale")
        # Despite its name, `scale_inv` multiplies too.
        found = [plain.pop(spelling) for spelling in spellings if spelling in plain]
        plain.pop(f"{name}_zero_point", None)  # Zero, since asymmetric schemes are refused.
        if len(found) != 1:
            faults.append(f"{name} has {'several scales' if found else 'no scale'} beside it")
        elif scaled := _apply_scales(weight, found[0], blocks, dtype):
            plain[name] = scaled
        else:
            faults.append(
                f"{name} {list(weight.shape)} has {found[0].dtype} scales {list(found[0].shape)}, "
                "which fit no one layout that quantization_config allows"
            )
    faults += [
        f"{name} belongs to a weight that is not stored as FP8"
        for name in plain
        if name.endswith((".weight_scale", "_scale_inv", ".weight_g_idx"))
    ]
    if faults:
        raise InputError(
            f"{label} is an FP8 model that cannot be dequantised. Use the 16-bit model that it "
            f"was made from.{listed(faults)}"
        )
    return {name: plain[name] for name in plain if not _is_run_time_scale(name, tensors)}


def _is_run_time_scale(name: str, tensors: Mapping[str, Tensor]) -> bool:
    """Tells whether a tensor is a scale or zero point for activations or the key-value cache.

    It judges by `name`. For the cache, the tensor in `tensors` must also have just one element.
    """
    leaf = name.rpartition(".")[2]
    # Some models have a parameter of the same name with a value for each channel.
    is_cache_scale = _CACHE_SCALE.fullmatch(leaf) and tensors[name].numel == 1
    return bool(is_cache_scale or _RUN_TIME_SCALE.fullmatch(leaf))


def _apply_scales(weight: Tensor, scales: Tensor, blocks: set[_Block], dtype: str) -> Tensor | None:
    """Returns an FP8 weight times its scales, as a lazy tensor of `dtype`.

    The shape of `scales` must fit exactly one layout, or None is returned. The layouts are one
    scale for each block of a size in `blocks`, for each matrix, for each row or for each column.
    """
    if len(weight.shape) not in (2, 3) or not weight.numel or scales.dtype not in _SCALE_DTYPES:
        return None
    *stack, height, width = weight.shape
    # A short shape counts along the first axis: one scale for each row, or for each expert.
    padded = scales.shape + (1,) * (len(weight.shape) - len(scales.shape))
    grid = (1, 1, 1) if scales.numel == 1 else padded if stack else (1, *padded)
    if len(grid) != 3 or grid[0] not in (1, *stack):
        return None
    fitting = {
        # A block that is larger than the matrix is the same as one that just holds it.
        (rows if grid[1] > 1 else height, columns if grid[2] > 1 else width)
        for rows, columns in {*blocks, (height, width), (1, width), (height, 1)}
        if grid[1:] == (-(-height // rows), -(-width // columns))
    }
    if len(fitting) != 1:
        return None
    return Scaled(weight.shape, dtype, weight, scales, grid, fitting.pop())


def _block_sizes(settings: Mapping[str, Any], label: str) -> set[_Block]:
    """Returns the (rows, columns) of the blocks that share a scale, from a `quantization_config`.

    In compressed-tensors, that is each `block_structure`, or (1, n) for a `group_size` of n. Other
    methods have `weight_block_size`, by default 128 by 128. A malformed size raises InputError.
    """
    if str(settings["quant_method"]).lower() == "compressed-tensors":
        sizes = [
            (1, w.get("group_size")) if w.get("strategy") == "group" else w.get("block_structure")
            for w in compressed.weight_schemes(settings)
        ]
    else:
        sizes = [settings.get("weight_block_size", _DEFAULT_BLOCK)]
    blocks = set()
    for size in filter(None, sizes):
        match size:
            case [int(rows), int(columns)] if 0 < rows < 2**32 and 0 < columns < 2**32:
                blocks.add((rows, columns))
            case _:
                raise InputError(f"{label}: quantization_config has the block size {size!r}.")
    return blocks
