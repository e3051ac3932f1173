"""Relates a witness's tensors to a model's: their names, and how training had quantised them."""

import functools
from dataclasses import replace

import torch

from weightship.changes import Change, action
from weightship.checkpoints.inputs import Inputs
from weightship.checkpoints.quantised.requantised import Requantised
from weightship.checkpoints.witness import EightBits, FourBits, WeightSample, Witness, read_witness
from weightship.errors import InputError
from weightship.model.architecture import Architecture, architecture_of
from weightship.model.assembly import stored_quantisation
from weightship.model.layout import Layout, layout_of
from weightship.model.model import Model
from weightship.model.runtime import runtime_tensors, with_runtime_tensors
from weightship.tensors.lazy import Tensor
from weightship.tensors.views import transposed

_INT8_TABLE = tuple(code / 127 for code in range(-127, 128))


def witness_layout(architecture: Architecture, witness: Witness) -> Layout:
    """transformers 4 runs a model as 5 stores it: with older names, and each expert apart."""
    is_older = witness.libraries.get("transformers", "").startswith("4.")
    shapes = {weight.name: weight.shape for weight in witness.weights}
    same = {name: name for name in shapes if not is_older and name in architecture.shapes}
    rest = {n: torch.empty(shape, device="meta") for n, shape in shapes.items() if n not in same}
    layout = layout_of(architecture, rest)
    return replace(
        layout,
        renamed=layout.renamed | same,
        sources=layout.sources | {name: (name,) for name in same},
    )


def with_trained_quantisation(model: Model, inputs: Inputs) -> tuple[Model, list[Change]]:
    """Quantises a QLoRA's base as training did, unless the recipe chose the base as stored."""
    recipe = inputs.settings
    assert inputs.checkpoint is not None
    is_asked = recipe.lora.merge_into == "quantised"
    is_default = recipe.lora.merge_into == "auto" and not recipe.base
    if recipe.lora.merge is False or not (is_asked or is_default):
        return model, []
    if stored_quantisation(inputs) or not inputs.checkpoint.is_adapter_alone:
        return model, []  # Its files hold the very values that training saw.
    witness = read_witness(inputs.witness) if inputs.witness else None
    if witness and (kinds := [s.kind for s in map(witness.quantisation_of, witness.weights) if s]):
        rest = f"{len(kinds)} of the base's weights the {kinds[0]} values of training."
        return as_quantised(model, witness), [action("Gave", "give", rest)]
    if not is_asked:
        return model, []
    if inputs.witness is None:
        raise InputError(
            f"lora.merge_into: quantised needs a witness in {inputs.checkpoint.label}, for nothing "
            "else records how training quantised the base.\nRecord one, or set base to a copy "
            "that was saved in 4 bits."
        )
    raise InputError(
        f"lora.merge_into is quantised, but {inputs.witness.label} shows that training held "
        "no weight in 4 bits or in 8.\nRemove lora.merge_into."
    )


def as_quantised(model: Model, witness: Witness) -> Model:
    """Gives each weight that training held in 4 or 8 bits the values that training saw."""
    layout, runtime = witness_layout(architecture_of(model), witness), runtime_tensors(model)
    tensors = layout.to_stored(runtime, runtime)
    changed = set()
    for weight in witness.weights:
        scheme, tensor = witness.quantisation_of(weight), tensors.get(weight.name)
        if (
            scheme
            and tensor is not None
            and tensor.shape == weight.shape
            and len(weight.shape) == 2
        ):
            tensors[weight.name] = _requantised(tensor, weight, scheme)
            changed.add(weight.name)
    touched = {name for name, sources in layout.sources.items() if changed.intersection(sources)}
    needed = replace(
        layout,
        renamed={name: stored for name, stored in layout.renamed.items() if name in touched},
        fused=tuple(split for split in layout.fused if split.whole in touched),
        chunked=tuple(split for split in layout.chunked if split.whole in changed),
    )
    return with_runtime_tensors(model, needed.to_runtime(tensors))


def _requantised(tensor: Tensor, weight: WeightSample, scheme: FourBits | EightBits) -> Tensor:
    source = transposed(tensor) if scheme.is_transposed else tensor
    decoded = functools.partial(Requantised, source.shape, source.dtype, source, scheme.dtype)
    if isinstance(scheme, FourBits):
        result = decoded(
            scheme.block, scheme.table, scheme.scale_block, scheme.scale_table, weight.mean_scale
        )
    else:  # Each row is one block, with evenly spaced entries.
        result = decoded(source.shape[1], _INT8_TABLE, None, (), 0.0)
    return transposed(result) if scheme.is_transposed else result
