"""What the schemes with packed codes share: unpacking them, and scaling them by groups."""

import math
from dataclasses import dataclass

from weightship.tensors.dtypes import DTYPES, torch_dtype
from weightship.tensors.lazy import Observer, Reader, Tensor, by_rows

# E2M1, by its four bits.
FP4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)


@dataclass(frozen=True)
class Unpacked(Tensor):
    """Each row of `words` is a stream of codes, lowest bits first.

    Attributes:
        values: What each code stands for.
        order: For each column of a run of this many, where it lies in that run.
    """

    tag = "Unpacked"
    words: Tensor
    bits: int
    values: tuple[float, ...]
    order: tuple[int, ...]

    def reader(self, observe: Observer | None = None) -> Reader:
        import torch

        read, width, stored = self.words.reader(observe), self.shape[-1], self.words.shape[-1]
        columns, run = torch.arange(width), len(self.order)
        starts = (columns // run * run + torch.tensor(self.order)[columns % run]) * self.bits
        values = torch.tensor(self.values, dtype=torch_dtype(self.dtype))

        def read_rows(first: int, last: int) -> torch.Tensor:
            words = read(first * stored, last * stored).contiguous()
            row = words.view(torch.uint8).view(last - first, -1).int()
            row |= row.roll(-1, 1) << 8  # A code of 3 bits may reach into the next byte.
            return values[(row[:, starts // 8] >> (starts % 8)) & (2**self.bits - 1)]

        return by_rows(width, read_rows)


def unpacked(
    words: Tensor, width: int, values: tuple[float, ...], order: tuple[int, ...] = (0,)
) -> Tensor:
    """Raises ValueError unless each row holds `width` codes. There is a code for each value."""
    bits, word = (len(values) - 1).bit_length(), 8 * DTYPES[words.dtype].size
    is_whole = "int" in words.dtype and words.shape[-1:] == (-(-width * bits // word),)
    if not (is_whole and words.numel and width % len(order) == 0):
        raise ValueError(f"{words.dtype} {list(words.shape)} is no row of {width} {bits}-bit codes")
    # bfloat16 holds every one of these exactly.
    return Unpacked((*words.shape[:-1], width), "bfloat16", words, bits, values, order)


def integers(bits: int, first: int = 0) -> tuple[float, ...]:
    if bits not in range(1, 9):
        raise ValueError(f"its codes would have {bits} bits")
    return tuple(float(code + first) for code in range(2**bits))


@dataclass(frozen=True)
class Grouped(Tensor):
    """`(code - zero) * scale / divisor` for each row's groups, in float32 and rounded once.

    Attributes:
        scales: A row for each of the matrix's, or one for all. Bytes are powers of two.
        groups: The size of a group, or each column's group.
    """

    tag = "Grouped"
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    groups: Tensor | int
    divisor: float

    def reader(self, observe: Observer | None = None) -> Reader:
        import torch

        width, height = self.shape[-1], math.prod(self.shape[:-1])
        if isinstance(self.groups, int):
            group = torch.arange(width) // self.groups
        else:
            group = self.groups.load(observe).long()
        read_codes, read_scales = self.codes.reader(observe), self.scales.reader(observe)
        read_zeros = self.zeros.reader(observe) if self.zeros else None
        across = max(self.scales.numel // height, 1)

        def by_column(read: Reader, first: int, last: int) -> torch.Tensor:
            first, last = (first, last) if self.scales.numel > 1 else (0, 1)
            return read(first * across, last * across).float().view(-1, across)[:, group]

        def read_rows(first: int, last: int) -> torch.Tensor:
            values = read_codes(first * width, last * width).float().view(-1, width)
            scales = by_column(read_scales, first, last)
            if self.scales.dtype == "uint8":
                scales = torch.exp2(scales - 127)
            if read_zeros:
                values = values - by_column(read_zeros, first, last)
            return (values * (scales / self.divisor)).to(torch_dtype(self.dtype))

        return by_rows(width, read_rows)


def grouped(
    codes: Tensor,
    scales: Tensor,
    dtype: str,
    *,
    zeros: Tensor | None = None,
    groups: Tensor | int | None = None,
    divisor: float = 1.0,
) -> Tensor:
    """Raises ValueError where the shapes disagree. By default the groups are equally long."""
    width, rows = codes.shape[-1], codes.shape[:-1]
    across = max(scales.numel // max(math.prod(rows), 1), 1)
    fits = scales.numel == 1 or scales.shape in ((*rows, across), rows)
    if isinstance(groups, Tensor):
        found = groups.load() if groups.shape == (width,) else None
        fits = fits and found is not None and bool(0 <= found.min() <= found.max() < across)
    else:
        fits = fits and (-(-width // groups) == across if groups else width % across == 0)
    if not (fits and codes.numel and divisor > 0) or (zeros and zeros.numel != scales.numel):
        raise ValueError(f"its scales {list(scales.shape)} do not fit {list(codes.shape)}")
    return Grouped(codes.shape, dtype, codes, scales, zeros, groups or width // across, divisor)
