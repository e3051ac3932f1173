"""Older readers find a CLIP or SigLIP tower under `vision_model`, or leave it untrained.

transformers 5 reads both names, and saves the shorter one unless it loaded the longer.
"""

from dataclasses import replace

from weightship.changes import Change, action, remark
from weightship.model.architecture import architecture_of
from weightship.model.layout import layout_of
from weightship.model.model import Model

_TOWERS = ("CLIPVisionModel", "SiglipVisionModel", "Siglip2VisionModel")
_TOWER, _LEVEL = "vision_tower.", "vision_model."


def with_older_tower_names(model: Model, *, has_bases_names: bool) -> tuple[Model, list[Change]]:
    """A release keeps its base's names, so that tools can set the two side by side."""
    architecture = architecture_of(model)
    towers = [layer for name, layer in architecture.modules.items() if f"{name}.".endswith(_TOWER)]
    short = {name for name in model.tensors if _TOWER in name and _LEVEL not in name}
    if not (short and any(type(tower).__name__ in _TOWERS for tower in towers)):
        return model, []
    tensors = {
        name.replace(_TOWER, _TOWER + _LEVEL) if name in short else name: tensor
        for name, tensor in model.tensors.items()
    }
    before, after = (layout_of(architecture, each).shapes for each in (model.tensors, tensors))
    if has_bases_names or before != after:
        return model, [
            remark(
                "Only transformers 5 finds this model's vision tower, whose tensors are named "
                f"without `{_LEVEL}`; older readers give wrong answers about images."
            )
        ]
    return replace(model, tensors=tensors), [
        action("Named", "name", "the vision tower's tensors for older readers.")
    ]
