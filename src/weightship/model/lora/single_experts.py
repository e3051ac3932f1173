"""Finds where one expert's projection lies in the tensor into which transformers fuses them all.

Trainers that run each expert as linear layers of its own save factors under names such as
`experts.3.up_proj`, or for unsloth's gpt-oss `experts.gate_up_projs.3`. The loaded model has no
such modules, and the base's files may have no such tensors. Start at `slot_of`.
"""

import re
from dataclasses import dataclass

from weightship.model.architecture import Architecture
from weightship.model.layout import renamed_to

_SPELLINGS = (
    re.compile(r"(?P<owner>.+)\.(?P<expert>\d{1,9})\.(?P<projection>\w+)"),
    re.compile(r"(?P<owner>.+)\.(?P<projection>\w+_proj)s\.(?P<expert>\d{1,9})"),
)
_OTHER_NAMES = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
_GATE_AND_UP, _HALVES = "gate_up_proj", ("gate_proj", "up_proj")


@dataclass(frozen=True)
class Slot:
    """The place of one expert's projection in a fused tensor, which has a matrix for each expert.

    Attributes:
        target: The fused tensor's name in the loaded model.
        expert: The index of the matrix.
        first: The first of the matrix's outputs that belongs to the projection.
        outputs: How many outputs the projection has, and `inputs` how many inputs.
        is_transposed: Whether the matrix is (inputs, outputs). The projection then fills it.
    """

    target: str
    expert: int
    first: int
    outputs: int
    inputs: int
    is_transposed: bool


def slot_of(architecture: Architecture, module: str) -> Slot | None:
    """Returns the place of the single expert's projection `module`, or None if it is none."""
    match = next(filter(None, (each.fullmatch(module) for each in _SPELLINGS)), None)
    if match is None or module in architecture.modules:
        return None
    renamed = renamed_to(architecture, f"{module}.weight")
    owner = renamed[0].rpartition(".")[0] if renamed else match["owner"]
    experts = architecture.modules.get(owner)
    # transformers' common interface for experts declares their layout. Shapes alone may not tell.
    is_transposed = getattr(experts, "is_transposed", None)
    projection = _OTHER_NAMES.get(match["projection"], match["projection"])
    is_half = projection in _HALVES and hasattr(experts, _GATE_AND_UP)
    target = f"{owner}.{_GATE_AND_UP if is_half else projection}"
    if is_transposed is None or len(architecture.shapes.get(target, ())) != 3:
        return None
    count, outputs, inputs = architecture.shapes[target]
    if is_transposed:
        outputs, inputs = inputs, outputs
    are_rows_in_halves = not is_transposed and getattr(experts, "is_concatenated", True)
    if int(match["expert"]) >= count or (is_half and not are_rows_in_halves):
        return None
    outputs //= 2 if is_half else 1
    first = outputs * _HALVES.index(projection) if is_half else 0
    return Slot(target, int(match["expert"]), first, outputs, inputs, is_transposed)
