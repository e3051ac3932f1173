"""bitsandbytes: 8-bit weights, and 4-bit ones (nf4 and fp4) with or without double quantisation.

A 4-bit weight is a run of indices into a table, two to a byte, and each block of it has one
scale. With double quantisation the scales are stored in the same way, with 8-bit indices.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from weightship.checkpoints.quantised.packed import grouped
from weightship.errors import InputError
from weightship.storage.text import parse_json
from weightship.tensors.dtypes import DTYPES, PLAIN_FLOATS, torch_dtype
from weightship.tensors.lazy import Observer, Reader, Tensor, bytes_of

MARK_OF_8_BITS = ".SCB"
MAX_STATE_BYTES = 1 << 16
MAX_BLOCK = 1 << 16

_QUANT_STATE = re.compile(r"(.+)\.quant_state\.bitsandbytes__(?:nf4|fp4)")


@dataclass(frozen=True)
class Decoded(Tensor):
    """`table[index] * scale + shift`, computed in float32 and rounded once."""

    tag = "Decoded"
    packed: Tensor
    bits: int
    table: Tensor
    scales: Tensor
    block: int
    shift: float

    def reader(self, observe: Observer | None = None) -> Reader:
        import torch

        read_packed, read_scales = self.packed.reader(observe), self.scales.reader(observe)
        table = self.table.load(observe).float().reshape(-1)
        # What each possible byte stands for; the high half comes first.
        by_byte = torch.cartesian_prod(table, table) if self.bits == 4 else table[:, None]
        # FSDP makes bitsandbytes store the same bytes as 16-bit or 32-bit floats.
        per_element = DTYPES[self.packed.dtype].size * 8 // self.bits

        def read(start: int, stop: int) -> torch.Tensor:
            first = start // per_element
            packed = read_packed(first, -(-stop // per_element)).contiguous().view(torch.uint8)
            values = by_byte.index_select(0, packed.int()).view(-1)
            values = values[start - first * per_element : stop - first * per_element]
            scales = read_scales(start // self.block, -(-stop // self.block)).float()
            values *= scales.repeat_interleave(self.block)[start % self.block :][: stop - start]
            return (values + self.shift if self.shift else values).to(torch_dtype(self.dtype))

        return read


def is_quant_state(name: str) -> bool:
    return _QUANT_STATE.fullmatch(name) is not None


def dequantise(tensors: Mapping[str, Tensor], label: str) -> dict[str, Tensor]:
    plain = dict(tensors)
    for match in filter(None, map(_QUANT_STATE.fullmatch, tensors)):
        name = match[1]
        where = f"{label}: {name}"
        state = _read_state(plain.pop(match[0]), where)
        try:
            plain[name] = _weight(name, plain, state)
        except KeyError as error:
            raise _damaged(where, f"{error.args[0]} is missing") from error
        except ValueError as error:
            raise _damaged(where, str(error)) from error
    return plain


def eight_bit(module: str, tensors: dict[str, Tensor], _: Mapping[str, Any], dtype: str) -> Tensor:
    codes, layout = tensors[f"{module}.weight"], tensors.pop(f"{module}.weight_format", None)
    if codes.dtype != "int8" or (layout and layout.load().any()):
        raise ValueError("it is not stored as rows of int8")
    return grouped(codes, tensors.pop(module + MARK_OF_8_BITS), dtype, divisor=127.0)


def _read_state(tensor: Tensor, where: str) -> dict[str, Any]:
    if tensor.dtype != "uint8" or tensor.nbytes > MAX_STATE_BYTES:
        raise _damaged(where, "its quant state is not a short run of bytes")
    state = parse_json(bytes(bytes_of(tensor.load().reshape(-1))), f"The quant state of {where}")
    if not isinstance(state, dict):
        raise _damaged(where, "its quant state is not a JSON object")
    return state


def _weight(name: str, tensors: dict[str, Tensor], state: dict[str, Any]) -> Tensor:
    """Builds one weight, and takes its scales and tables out of `tensors`."""
    shape, dtype, packed = state["shape"], state["dtype"], tensors[name]
    if not (isinstance(shape, list) and all(map(_is_size, shape)) and dtype in PLAIN_FLOATS):
        raise ValueError("its quant state has no usable shape and dtype")
    scales = tensors.pop(f"{name}.absmax")
    if "nested_blocksize" in state:
        if type(shift := state["nested_offset"]) not in (int, float):
            raise ValueError("its nested_offset is not a number")
        table = tensors.pop(f"{name}.nested_quant_map")
        outer = tensors.pop(f"{name}.nested_absmax")
        scales = _checked(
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
    return _checked(Decoded(tuple(shape), dtype, packed, 4, table, scales, state["blocksize"], 0))


def _checked(tensor: Decoded) -> Decoded:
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
    return type(value) is int and 0 < value < 2**48


def _damaged(where: str, problem: str) -> InputError:
    return InputError(
        f"{where} is a bitsandbytes 4-bit weight, but {problem}.\n"
        "Save the whole model again, gathered from every rank, or use its 16-bit original."
    )
