"""Chooses the weights to quantise, and names the layers that a runtime must leave alone."""

import functools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING

from weightship.errors import InputError, listed
from weightship.model.architecture import Architecture, architecture_of, is_text_generator
from weightship.model.layout import Layout, Split, layout_of
from weightship.model.model import Model
from weightship.targets.compressed.experts import require_no_biases, split_by_expert
from weightship.tensors.lazy import Shape, Tensor

# Routers, and the layers of linear attention, lose most by quantising and save least space. Servers
# dequantise latent attention's kv_b_proj on loading, which vLLM cannot do for int8 on a CPU.
_NEVER_QUANTISED = re.compile(r"\.(gate|shared_expert_gate|kv_b_proj)$|router|\.linear_attn\.")


@dataclass(frozen=True)
class Selection:
    """A model's tensors as an export names them, and which of them are quantised.

    Attributes:
        tensors: The stored tensors, but with a matrix for each expert in place of a stack.
        weights: The names of those to quantise.
        ignore: The other linear layers and routers, as `quantization_config` lists them.
        unread: The stacks of experts that transformers cannot load from their 8-bit matrices.
    """

    tensors: Mapping[str, Tensor]
    weights: frozenset[str]
    ignore: tuple[str, ...]
    unread: tuple[Split, ...]


def require_decoder(model: Model, *, has_task: bool) -> None:
    """Raises InputError unless the model is a text decoder whose answers can be proven.

    One that generates no text, such as an embedder, can be proven only if it `has_task`.
    """
    architecture = architecture_of(model)
    family = type(architecture.config)
    # transformers can make a decoder of BERT too, which is why its family must be no encoder's.
    is_body = family in MODEL_FOR_CAUSAL_LM_MAPPING and family not in MODEL_FOR_MASKED_LM_MAPPING
    is_body = is_body and not architecture.config.is_encoder_decoder
    if not (is_text_generator(model) or (is_body and has_task)):
        raise InputError(
            f"compressed is for text decoders that generate, embed or rank, and this "
            f"{architecture.name} is none.\nRemove compressed."
        )


def select_weights(model: Model, scheme: str) -> Selection:
    """Selects the decoder's linear layers and experts for quantising, as llm-compressor does.

    The output head, routers, linear attention and all that is outside the decoder are left alone.

    Raises InputError if the model has nothing to quantise, or stores a layer in a form for which
    servers read no 8-bit codes.
    """
    shapes = frozenset((name, tensor.shape) for name, tensor in model.tensors.items())
    choice, tensors = _choose(architecture_of(model), shapes), dict(model.tensors)
    runtime = choice.layout.to_runtime(model.tensors) if choice.cut else {}
    for stack in choice.cut:
        del tensors[choice.layout.sources[stack.whole][0]]
        tensors |= {part.name: part.cut_from(runtime[stack.whole]) for part in stack.parts}
    # transformers reads no 8-bit experts but those in FP8.
    unread = choice.unread_in_fp8 if scheme == "fp8" else choice.stacks
    return Selection(tensors, choice.weights, choice.ignore, unread)


@dataclass(frozen=True)
class _Choice:
    """The part of a `Selection` that follows from the tensors' names and shapes.

    Attributes:
        stacks: The loaded model's stacks of experts, each with its single matrices.
        cut: Those that the model stores whole.
        unread_in_fp8: Those that transformers cannot join again.
    """

    layout: Layout
    weights: frozenset[str]
    ignore: tuple[str, ...]
    stacks: tuple[Split, ...]
    cut: tuple[Split, ...]
    unread_in_fp8: tuple[Split, ...]


# Planning, writing and checking all ask, and a mixture has tens of thousands of tensors.
@functools.lru_cache(maxsize=1)
def _choose(architecture: Architecture, shapes: frozenset[tuple[str, Shape]]) -> _Choice:
    """Does the work of `select_weights` for the stored tensors of those names and `shapes`."""
    tensors = {name: torch.empty(shape, device="meta") for name, shape in shapes}
    layout, decoder = layout_of(architecture, tensors), architecture.skeleton.get_decoder()
    inside = set(decoder.modules()) - {architecture.skeleton.get_output_embeddings()}
    # Servers also build layers that transformers drops, such as those of multi-token prediction.
    loaded = {source for sources in layout.sources.values() for source in sources}
    left_alone = {name for name, shape in shapes if name not in loaded and len(shape) > 1}
    stored_in_parts = {split.whole: split for split in layout.fused}
    weights, stacks, cut, unfit = set(), [], [], []
    for name, shape in architecture.shapes.items():
        module = name.rpartition(".")[0]
        layer, sources = architecture.modules[module], layout.sources.get(name, ())
        is_linear = isinstance(layer, torch.nn.Linear) and len(shape) == 2
        is_experts = len(shape) == 3 and re.search(r"expert|moe", name) and "conv" not in name
        if layer in inside and is_experts:
            require_no_biases(architecture.name, layer)
            stack = stored_in_parts.get(name)
            if not stack and (stack := split_by_expert(layer, name, shape, sources)):
                cut.append(stack)
                del tensors[sources[0]]
                tensors |= {
                    each.name: torch.empty(each.shape, device="meta") for each in stack.parts
                }
            if stack:
                stacks.append(stack)
                weights |= {part.name for part in stack.parts}
            else:
                unfit.append(name)
        elif layer in inside and is_linear and not _NEVER_QUANTISED.search(module):
            if name in layout.renamed:
                weights |= set(sources)
            else:
                unfit.append(name)
        elif is_linear or (len(shape) == 2 and _NEVER_QUANTISED.search(module)):
            left_alone |= {name, *sources}
    unfit += [n for n in weights if len(tensors[n].shape) != 2 or not n.endswith(".weight")]
    _require_fit(architecture.name, weights, unfit)
    ignore = _ignore_list(left_alone, weights | _loaded_as(layout.sources, weights, stacks))
    joined = layout_of(architecture, tensors).shapes if cut else {}
    unread = tuple(stack for stack in cut if stack.whole not in joined)
    return _Choice(layout, frozenset(weights), ignore, tuple(stacks), tuple(cut), unread)


def _require_fit(class_name: str, weights: Collection[str], unfit: Collection[str]) -> None:
    """Raises InputError if there are no `weights` to quantise, or if any tensor is `unfit`."""
    if unfit:
        raise InputError(
            "Servers read 8-bit weights as one plain matrix for each layer or expert. "
            f"{class_name} interleaves or fuses these in a way of its own:{listed(unfit, 3)}\n"
            "Remove compressed."
        )
    if not weights:
        raise InputError(f"{class_name} has no linear layers to quantise.\nRemove compressed.")


def _loaded_as(
    sources: Mapping[str, tuple[str, ...]], weights: set[str], stacks: Iterable[Split]
) -> set[str]:
    """Returns the names that the quantised `weights` have in the loaded model."""
    named = {name for name, stored in sources.items() if weights.intersection(stored)}
    return named | {stack.whole for stack in stacks}


def _ignore_list(left_alone: Collection[str], quantised: Collection[str]) -> tuple[str, ...]:
    """Returns the modules of the tensors `left_alone`, and a pattern for each unquantised part.

    A server names the inside of a part, such as a vision tower, in its own way, and would take a
    layer that it does not find in the list for a quantised one.
    """
    taken = {run for name in quantised for run in _runs_of(name)}
    modules = sorted({name.rpartition(".")[0] for name in left_alone})
    parts = {_own_name_of_part(module, taken) for module in modules}
    patterns = (rf"re:(.*\.)?{re.escape(part)}\." for part in sorted(filter(None, parts)))
    return (*modules, *patterns)


def _own_name_of_part(module: str, taken: Collection[tuple[str, ...]]) -> str | None:
    """Returns the shortest name of the outermost part around `module` that no quantised layer has.

    For `model.vision_tower.encoder.fc1` that is `vision_tower`, wherever a server puts the tower.
    """
    steps = tuple(module.split("."))
    for end in range(1, len(steps)):
        for start in reversed(range(end)):
            if not steps[start].isdigit() and steps[start:end] not in taken:
                return ".".join(steps[start:end])
    return None


def _runs_of(name: str) -> Iterator[tuple[str, ...]]:
    """Yields every run of consecutive steps of a dotted name."""
    steps = tuple(name.split("."))
    return (steps[start:end] for end in range(1, len(steps) + 1) for start in range(end))
