"""The two steps that the schemes with packed codes share: unpacking, and scaling by groups.

A *code* is the small integer that is stored for one element, and a *word* is an integer that holds
several codes. A *group* is a set of columns that share a scale within each row.
"""

import math
from dataclasses import dataclass

from weightship.tensors.dtypes import DTYPES, torch_dtype
from weightship.tensors.lazy import Observer, Reader, Tensor, by_rows

# The value of each code of the 4-bit float type E2M1.
FP4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)


@dataclass(frozen=True)
class Unpacked(Tensor):
    """The values of the codes that are packed into `words`, with one element for each code.

    Attributes:
        words: Each row is a stream of codes, lowest bits first.
        bits: The width of a code.
        values: What each code stands for.
        order: Undoes an interleaving. In each run of `len(order)` columns, column i has the code at
            position `order[i]` of that run.
    """

    tag = "Unpacked"
    words: Tensor
    bits: int
    values: tuple[float, ...]
    order: tuple[int, ...]

    def reader(self, on_read: Observer | None = None) -> Reader:
        """Returns a function that reads a range of elements, unpacked from their bit fields."""
        import torch

        read, width, stored = self.words.reader(on_read), self.shape[-1], self.words.shape[-1]
        columns, run = torch.arange(width), len(self.order)
        starts = (columns // run * run + torch.tensor(self.order)[columns % run]) * self.bits
        values = torch.tensor(self.values, dtype=torch_dtype(self.dtype))

        def read_rows(first: int, last: int) -> torch.Tensor:
            """Unpacks the bit fields of rows `first` up to `last`, and looks up their values."""
            words = read(first * stored, last * stored).contiguous()
            row = words.view(torch.uint8).view(last - first, -1).int()
            row |= row.roll(-1, 1) << 8  # A code of 3 bits may reach into the next byte.
            return values[(row[:, starts // 8] >> (starts % 8)) & (2**self.bits - 1)]

        return by_rows(width, read_rows)


def unpack_codes(
    words: Tensor, width: int, values: tuple[float, ...], order: tuple[int, ...] = (0,)
) -> Tensor:
    """Unpacks the bit fields in each row of the integer tensor `words` into a lazy float tensor.

    Args:
        width: The number of fields in a row, and so the size of the result's last axis.
        values: The float that each bit pattern stands for. Its length decides the bits in a field.
        order: Undoes an interleaving. In each run of `len(order)` columns, column i gets the field
            at position `order[i]`.

    Raises:
        ValueError: A row of `words` is not just long enough for `width` fields.
    """
    bits, word = (len(values) - 1).bit_length(), 8 * DTYPES[words.dtype].size
    fits = "int" in words.dtype and words.shape[-1:] == (-(-width * bits // word),)
    if not (fits and words.numel and width % len(order) == 0):
        raise ValueError(f"{words.dtype} {list(words.shape)} is no row of {width} {bits}-bit codes")
    # bfloat16 holds every one of these exactly.
    return Unpacked((*words.shape[:-1], width), "bfloat16", words, bits, values, order)


def integer_values(bits: int, first: int = 0) -> tuple[float, ...]:
    """Returns the `2 ** bits` consecutive integers from `first` on, as a lookup table of floats.

    Raises ValueError unless `bits` is from 1 to 8.
    """
    if bits not in range(1, 9):
        raise ValueError(f"its codes would have {bits} bits")
    return tuple(float(code + first) for code in range(2**bits))


@dataclass(frozen=True)
class Grouped(Tensor):
    """The values `(code - zero) * scale / divisor`, computed in float32 and rounded once.

    Attributes:
        codes: The unpacked codes, in the shape of the result.
        scales: A scale for each group of each row, or one for all. A uint8 scale s means `2 ** (s -
            127)`.
        zeros: A zero point for each scale, or None if they are all 0.
        groups: The number of consecutive columns in a group, or a tensor with each column's group.
    """

    tag = "Grouped"
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    groups: Tensor | int
    divisor: float

    def reader(self, on_read: Observer | None = None) -> Reader:
        """Returns a function that dequantises a range of elements of this tensor.

        Each is `(code - zero) * scale / divisor`: its stored value, with the zero point and the
        scale of its group of columns, and one divisor for the whole tensor.
        """
        import torch

        width, height = self.shape[-1], math.prod(self.shape[:-1])
        if isinstance(self.groups, int):
            group = torch.arange(width) // self.groups
        else:
            group = self.groups.load(on_read).long()
        read_codes, read_scales = self.codes.reader(on_read), self.scales.reader(on_read)
        read_zeros = self.zeros.reader(on_read) if self.zeros else None
        across = max(self.scales.numel // height, 1)

        def by_column(read: Reader, first: int, last: int) -> torch.Tensor:
            """Reads the scales or zero points of rows `first` up to `last`, one for each column."""
            first, last = (first, last) if self.scales.numel > 1 else (0, 1)
            return read(first * across, last * across).float().view(-1, across)[:, group]

        def read_rows(first: int, last: int) -> torch.Tensor:
            """Dequantises rows `first` up to `last`, as `(code - zero) * scale / divisor`."""
            values = read_codes(first * width, last * width).float().view(-1, width)
            scales = by_column(read_scales, first, last)
            if self.scales.dtype == "uint8":
                scales = torch.exp2(scales - 127)
            if read_zeros:
                values = values - by_column(read_zeros, first, last)
            return (values * (scales / self.divisor)).to(torch_dtype(self.dtype))

        return by_rows(width, read_rows)


def scale_by_group(
    codes: Tensor,
    scales: Tensor,
    dtype: str,
    *,
    zeros: Tensor | None = None,
    groups: Tensor | int | None = None,
    divisor: float = 1.0,
) -> Tensor:
    """Dequantises `codes` as the lazy tensor `(codes - zeros) * scales / divisor`, in `dtype`.

    Args:
        codes: The unpacked quantised values, as (..., rows, columns).
        scales: (..., rows, groups), or (..., rows), or a single scale. A uint8 scale s means `2 **
            (s - 127)`.
        zeros: As many zero points as there are scales.
        groups: The number of columns that share a scale, or a tensor with each column's group. By
            default the columns are divided equally among a row's scales.

    Raises:
        ValueError: The shapes disagree, or the divisor is not positive.
    """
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
