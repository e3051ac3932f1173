"""A 16-bit weight as a QLoRA training saw it: quantised by bitsandbytes, and decoded."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from weightship.tensors.dtypes import torch_dtype
from weightship.tensors.lazy import Observer, Reader, Tensor

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Requantised(Tensor):
    """Each element is the nearest entry of `table`, times the largest magnitude in its block.

    With double quantisation, those scales less their mean are treated in the same way.

    Attributes:
        loaded_as: The dtype in which training loaded the weight, and decoded it.
    """

    tag = "Requantised"
    source: Tensor
    loaded_as: str
    block: int
    table: tuple[float, ...]
    scale_block: int | None
    scale_table: tuple[float, ...]
    mean_scale: float

    def reader(self, observe: Observer | None = None) -> Reader:
        source, loaded_as = self.source.reader(observe), torch_dtype(self.loaded_as)
        span = self.block * (self.scale_block or 1)

        def read(start: int, stop: int) -> "torch.Tensor":
            first, last = start // span * span, min(-(-stop // span) * span, self.numel)
            weights = source(first, last).to(loaded_as).float()
            entries, scales = _quantised(weights, self.block, self.table)
            if self.scale_block:
                inner, outer = _quantised(
                    scales - self.mean_scale, self.scale_block, self.scale_table
                )
                scales = (inner * outer[:, None]).flatten()[: len(scales)] + self.mean_scale
            values = (entries * scales[:, None]).flatten()[start - first : stop - first]
            return values.to(loaded_as).to(torch_dtype(self.dtype))

        return read


def _quantised(
    values: "torch.Tensor", block: int, table: tuple[float, ...]
) -> tuple["torch.Tensor", "torch.Tensor"]:
    """A row of the table's entries for each block, and each block's scale."""
    import torch

    blocks = torch.nn.functional.pad(values, (0, -len(values) % block)).view(-1, block)
    scales = blocks.abs().amax(dim=1)
    entries = torch.tensor(sorted(table), dtype=torch.float32, device="cpu")
    scaled = blocks * (1 / scales.clamp(min=1e-38))[:, None]
    return entries[torch.bucketize(scaled, (entries[1:] + entries[:-1]) / 2)], scales
