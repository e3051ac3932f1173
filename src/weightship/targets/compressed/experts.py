"""Cuts a stack of experts into the matrices that servers read in 8 bits, and joins them again.

A server finds 8-bit experts as `experts.N.gate_proj.weight`, `up_proj` and `down_proj`, which is
how llm-compressor writes them, even in a family whose 16-bit experts are stacked.
"""

import re
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

from weightship.errors import InputError
from weightship.model.layout import Part, Split
from weightship.tensors.lazy import Shape, Tensor

# The second form is Granite's.
_STORED_STACK = re.compile(r"(.+)\.(experts\.(gate_up|up|down)_proj|(in|out)put_linear\.weight)")


def require_no_biases(class_name: str, experts: Any) -> None:
    """Raises InputError if the module that holds a stack of experts has biases, as in gpt-oss.

    No layout of them in 8 bits is right wherever vLLM loads it: see docs/targets.md.
    """
    if getattr(experts, "has_bias", False):
        raise InputError(
            f"The experts of {class_name} have biases. vLLM's FP8 experts have none, and its "
            "int8 loader for these fails or answers wrongly under tensor parallelism.\n"
            "Remove compressed, and serve the 16-bit model."
        )


def split_by_expert(experts: Any, name: str, shape: Shape, sources: Sequence[str]) -> Split | None:
    """Describes the loaded model's stack `name` as one matrix for each expert and projection.

    Returns None for experts that are no plain gate, up and down projections.

    Args:
        experts: The module that holds the stack.
        sources: The names of the stored tensors that the stack is loaded from.
    """
    stored = _STORED_STACK.fullmatch(sources[0]) if len(sources) == 1 else None
    is_plain = getattr(experts, "is_concatenated", False)
    if not (stored and is_plain) or experts.is_transposed:
        return None
    leaf = name.rpartition(".")[2]
    projections = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
    count, rows, columns = shape[0], shape[1] // len(projections), shape[2]
    names = (f"{stored[1]}.experts.{n}.{p}.weight" for n, p in product(range(count), projections))
    parts = (
        Part(each, (rows, columns), place * rows * columns, (columns, 1))
        for place, each in enumerate(names)
    )
    return Split(name, shape, tuple(parts))


def with_stacks(tensors: Mapping[str, Tensor], stacks: Sequence[Split]) -> dict[str, Tensor]:
    """Returns `tensors` with the dequantised parts of each of the `stacks` joined, lazily."""
    parts = {part.name for stack in stacks for part in stack.parts}
    others = {name: tensor for name, tensor in tensors.items() if name not in parts}
    return others | {stack.whole: stack.assemble(tensors) for stack in stacks}
