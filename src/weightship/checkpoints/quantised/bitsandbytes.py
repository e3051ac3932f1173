"""Reads bitsandbytes' 8-bit and 4-bit (nf4, fp4) weights, and imitates its 4-bit rounding.

An 8-bit module has an int8 `weight` of (outputs, inputs), and `SCB`, each row's largest magnitude.

A 4-bit `weight` is a flat run of indices into a table of 16 values, two indices to a byte, and each
block of them has one scale. Beside it are `weight.quant_map` (the table), `weight.absmax` (the
scales) and `weight.quant_state.bitsandbytes__nf4` or `__fp4`, which is JSON with the shape, the
dtype and the block size. With double quantisation the scales are stored in the same way, as 8-bit
indices, with a `nested_quant_map`, a `nested_absmax` and an offset.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from weightship.checkpoints.quantised.packed import scale_by_group
from weightship.errors import InputError
from weightship.storage.text import parse_json
from weightship.tensors.dtypes import DTYPES, PLAIN_FLOATS, torch_dtype
from weightship.tensors.lazy import Observer, Reader, Tensor, bytes_of

if TYPE_CHECKING:
    import torch


SUFFIX_OF_8_BITS = ".SCB"
MAX_STATE_BYTES = 1 << 16
MAX_BLOCK = 1 << 16

_QUANT_STATE = re.compile(r"(.+)\.quant_state\.bitsandbytes__(?:nf4|fp4)")


@dataclass(frozen=True)
class Decoded(Tensor):
    """The values `table[index] * scale + shift`, computed in float32 and rounded once.

    Attributes:
        packed: The indices. Only its bytes matter, and not its shape or dtype.
        bits: The width of an index: 4 for weights, and 8 for double-quantised scales.
        table: The value of each of the `2 ** bits` indices.
        scales: One scale for each block.
        block: How many consecutive elements share a scale.
    """

    tag = "Decoded"
    packed: Tensor
    bits: int
    table: Tensor
    scales: Tensor
    block: int
    shift: float

    def reader(self, on_read: Observer | None = None) -> Reader:
        """Returns a function that dequantises a range of elements, reading only what it needs."""
        import torch

        read_packed, read_scales = self.packed.reader(on_read), self.scales.reader(on_read)
        table = self.table.load(on_read).float().reshape(-1)
        # What each possible byte stands for; the high half comes first.
        by_byte = torch.cartesian_prod(table, table) if self.bits == 4 else table[:, None]
        # FSDP makes bitsandbytes store the same bytes as 16-bit or 32-bit floats.
        per_element = DTYPES[self.packed.dtype].size * 8 // self.bits

        def read(start: int, stop: int) -> torch.Tensor:
            """Dequantises elements `start` to `stop`: table entry times scale, plus shift."""
            first = start // per_element
            packed = read_packed(first, -(-stop // per_element)).contiguous().view(torch.uint8)
            values = by_byte.index_select(0, packed.int()).view(-1)
            values = values[start - first * per_element : stop - first * per_element]
            scales = read_scales(start // self.block, -(-stop // self.block)).float()
            values *= scales.repeat_interleave(self.block)[start % self.block :][: stop - start]
            return (values + self.shift if self.shift else values).to(torch_dtype(self.dtype))

        return read


@dataclass(frozen=True)
class Requantised(Tensor):
    """A 16-bit weight as a QLoRA training saw it: quantised by bitsandbytes, and decoded again.

    Each element becomes the nearest entry of `table`, times the largest magnitude in its block.
    With double quantisation, those scales less their mean are treated in the same way.

    Attributes:
        loaded_as: The dtype in which training loaded the weight, and decoded it.
        block: How many consecutive elements share a scale.
        scale_block: How many scales share a scale of their own; None without double quantisation.
        scale_table: The table for the scales, with double quantisation.
        mean_scale: What is taken from the scales before they are quantised, and added afterwards.
    """

    tag = "Requantised"
    source: Tensor
    loaded_as: str
    block: int
    table: tuple[float, ...]
    scale_block: int | None
    scale_table: tuple[float, ...]
    mean_scale: float

    def reader(self, on_read: Observer | None = None) -> Reader:
        """Returns a function that reads a range of elements after a round trip through 4 bits.

        It quantises and dequantises the whole blocks that the range touches, as bitsandbytes does.
        """
        source, loaded_as = self.source.reader(on_read), torch_dtype(self.loaded_as)
        span = self.block * (self.scale_block or 1)

        def read(start: int, stop: int) -> "torch.Tensor":
            """Returns elements `start` to `stop` after quantising and dequantising their blocks."""
            first, last = start // span * span, min(-(-stop // span) * span, self.numel)
            weights = source(first, last).to(loaded_as).float()
            entries, scales = _quantise_blocks(weights, self.block, self.table)
            if self.scale_block:
                inner, outer = _quantise_blocks(
                    scales - self.mean_scale, self.scale_block, self.scale_table
                )
                scales = (inner * outer[:, None]).flatten()[: len(scales)] + self.mean_scale
            values = (entries * scales[:, None]).flatten()[start - first : stop - first]
            return values.to(loaded_as).to(torch_dtype(self.dtype))

        return read


def is_quant_state(name: str) -> bool:
    """Tells whether a tensor's name ends in `.quant_state.bitsandbytes__nf4` or `__fp4`.

    Such a tensor holds a 4-bit weight's shape, dtype and block size, as JSON.
    """
    return _QUANT_STATE.fullmatch(name) is not None


def dequantise(tensors: Mapping[str, Tensor], label: str) -> dict[str, Tensor]:
    """Returns the tensors with each 4-bit weight as lazy floats, and without its scales and tables.

    A weight gets the shape and dtype that its quant state records. Raises InputError if a part of
    one is missing or does not fit.
    """
    plain = dict(tensors)
    for match in filter(None, map(_QUANT_STATE.fullmatch, tensors)):
        name = match[1]
        where = f"{label}: {name}"
        state = _read_state(plain.pop(match[0]), where)
        try:
            plain[name] = _read_4_bit(name, plain, state)
        except KeyError as error:
            raise _damage_error(where, f"{error.args[0]} is missing") from error
        except ValueError as error:
            raise _damage_error(where, str(error)) from error
    return plain


def read_8_bit(module: str, tensors: dict[str, Tensor], _: Mapping[str, Any], dtype: str) -> Tensor:
    """Returns a module's 8-bit weight as lazy floats: each int8 times its row's `SCB`, over 127.

    Removes `SCB` and `weight_format` from `tensors`. Raises ValueError unless the weight is plain
    rows of int8.
    """
    codes, layout = tensors[f"{module}.weight"], tensors.pop(f"{module}.weight_format", None)
    if codes.dtype != "int8" or (layout and layout.load().any()):
        raise ValueError("it is not stored as rows of int8")
    return scale_by_group(codes, tensors.pop(module + SUFFIX_OF_8_BITS), dtype, divisor=127.0)


def _read_state(tensor: Tensor, where: str) -> dict[str, Any]:
    """Parses a 4-bit weight's quant state, which is a JSON object stored as a tensor of bytes."""
    if tensor.dtype != "uint8" or tensor.nbytes > MAX_STATE_BYTES:
        raise _damage_error(where, "its quant state is not a short run of bytes")
    state = parse_json(bytes(bytes_of(tensor.load().reshape(-1))), f"The quant state of {where}")
    if not isinstance(state, dict):
        raise _damage_error(where, "its quant state is not a JSON object")
    return state


def _read_4_bit(name: str, tensors: dict[str, Tensor], state: dict[str, Any]) -> Tensor:
    """Returns the bitsandbytes 4-bit weight `name` as a lazy tensor of floats.

    Its scales and lookup tables are removed from `tensors`. `state` is its parsed quant state, with
    its shape, dtype and block size. Raises KeyError if one of its tensors or settings is missing,
    and ValueError if one does not fit.
    """
    shape, dtype, packed = state["shape"], state["dtype"], tensors[name]
    if not (isinstance(shape, list) and all(map(_is_size, shape)) and dtype in PLAIN_FLOATS):
        raise ValueError("its quant state has no usable shape and dtype")
    scales = tensors.pop(f"{name}.absmax")
    if "nested_blocksize" in state:
        if type(shift := state["nested_offset"]) not in (int, float):
            raise ValueError("its nested_offset is not a number")
        table = tensors.pop(f"{name}.nested_quant_map")
        outer = tensors.pop(f"{name}.nested_absmax")
        scales = _check_part_sizes(
            Decoded(
                (scales.numel,),
                "float32",
                scales,
                8,
                table,
                outer,
                state["nested_blocksize"],
                shift,
            )
        )
    table = tensors.pop(f"{name}.quant_map")
    return _check_part_sizes(
        Decoded(tuple(shape), dtype, packed, 4, table, scales, state["blocksize"], 0)
    )


def _check_part_sizes(tensor: Decoded) -> Decoded:
    """Checks that a quantised tensor has as many indices, scales and table entries as it needs.

    Returns `tensor`. Raises ValueError for a wrong count, an unusable block size, or scales or a
    table that are not floats.
    """
    if not _is_size(tensor.block) or tensor.block > MAX_BLOCK:
        raise ValueError(f"its block size is {tensor.block!r}")
    for what, found, needed in (
        ("bytes of data", tensor.packed.nbytes, -(-tensor.numel * tensor.bits // 8)),
        ("scales", tensor.scales.numel, -(-tensor.numel // tensor.block)),
        ("table entries", tensor.table.numel, 2**tensor.bits),
    ):
        if found != needed:
            raise ValueError(f"it has {found:,} {what}, and its shape needs {needed:,}")
    if tensor.scales.dtype not in PLAIN_FLOATS or tensor.table.dtype not in PLAIN_FLOATS:
        raise ValueError("its scales are not floats")
    return tensor


def _is_size(value: object) -> bool:
    """Tells whether a value is an int above 0 and below 2**48, and no bool."""
    return type(value) is int and 0 < value < 2**48


def _damage_error(where: str, problem: str) -> InputError:
    """Returns an InputError that says the 4-bit weight named by `where` has this `problem`."""
    return InputError(
        f"{where} is a bitsandbytes 4-bit weight, but {problem}.\n"
        "Save the whole model again, gathered from every rank, or use its 16-bit original."
    )


def _quantise_blocks(
    values: "torch.Tensor", block: int, table: tuple[float, ...]
) -> tuple["torch.Tensor", "torch.Tensor"]:
    """Rounds flat values to the nearest entries of `table`, after scaling each block to [-1, 1].

    A block is `block` consecutive values.

    Returns:
        The chosen entries as (blocks, block), with the last block padded, and each block's scale,
        which is its largest magnitude.
    """
    import torch

    blocks = torch.nn.functional.pad(values, (0, -len(values) % block)).view(-1, block)
    scales = blocks.abs().amax(dim=1)
    entries = torch.tensor(sorted(table), dtype=torch.float32, device="cpu")
    scaled = blocks * (1 / scales.clamp(min=1e-38))[:, None]
    return entries[torch.bucketize(scaled, (entries[1:] + entries[:-1]) / 2)], scales
