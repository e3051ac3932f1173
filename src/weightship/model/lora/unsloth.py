"""Reads the names of unsloth's own layers for gpt-oss.

To quantise the experts, unsloth replaces each fused tensor by a list of linear layers, and wraps
the router's matrix in one. Its 4-bit bases, and the adapters trained on them, have those names:

    experts.gate_up_projs.3.weight    experts.gate_up_proj[3], transposed
    experts.gate_up_projs.3.bias      experts.gate_up_proj_bias[3]
    router.linear.weight              router.weight
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

from weightship.model.architecture import Architecture
from weightship.model.layout import Layout, Part, Split
from weightship.tensors.lazy import Shape, Tensor
from weightship.tensors.views import Joined, cast, transposed

_EXPERT = re.compile(r"(.+\.experts\.(?:gate_up|down)_proj)s\.(\d{1,9})\.(weight|bias)")
_ROUTER = re.compile(r"(?<=\.mlp\.router)\.linear(?=\.|$)")


def with_plain_router(name: str) -> str:
    """Returns the name of a module or tensor, without the `.linear` that unsloth gives a router."""
    return _ROUTER.sub("", name)


def _expert_stacks(names: Iterable[str]) -> dict[str, list[str]]:
    """Maps each fused tensor to unsloth's tensors among `names` that make it up, in their order.

    A fused tensor is left out if the numbers of its experts have a gap.
    """
    stacks: dict[str, dict[int, str]] = defaultdict(dict)
    for match in filter(None, map(_EXPERT.fullmatch, names)):
        stacks[match[1] + "_bias" * (match[3] == "bias")][int(match[2])] = match[0]
    return {
        fused: [parts[index] for index in range(len(parts))]
        for fused, parts in stacks.items()
        if max(parts) < len(parts)
    }


def with_fused_experts(tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """Returns a model's float tensors as transformers has them, if they have unsloth's names."""
    stacks = _expert_stacks(tensors)
    if not stacks:
        return tensors
    result = {with_plain_router(name): tensor for name, tensor in tensors.items()}
    for fused, names in stacks.items():
        first = tensors[names[0]]
        if all(tensors[name].shape == first.shape for name in names):
            parts = [cast(result.pop(name), first.dtype) for name in names]
            parts = [transposed(part) if len(part.shape) == 2 else part for part in parts]
            result[fused] = Joined((len(parts), *parts[0].shape), first.dtype, tuple(parts))
    return result


def with_unsloth_layers(
    layout: Layout, architecture: Architecture, shapes: Mapping[str, Shape]
) -> Layout:
    """Returns `layout` with the places of those of the tensors `shapes` that are unsloth's own."""
    splits = []
    for fused, names in _expert_stacks(shapes).items():
        whole = architecture.shapes.get(fused, ())
        own, size = whole[:0:-1], math.prod(whole[1:])
        if whole[:1] == (len(names),) and all(shapes[name] == own for name in names):
            strides = (1, own[0])[: len(own)]
            parts = (Part(name, own, n * size, strides) for n, name in enumerate(names))
            splits.append(Split(fused, whole, tuple(parts)))
    routers = {with_plain_router(name): name for name in shapes if _ROUTER.search(name)}
    return replace(layout, renamed=layout.renamed | routers, fused=(*layout.fused, *splits))
