"""Gives a release the tensor names under which its family is published.

transformers loads several namings of one model, and saves whichever it loaded or was asked for.
Other runtimes were written for the published one, and skip or reject a tensor of another name.
"""

from collections.abc import Collection
from dataclasses import replace

from weightship.changes import Change, action, remark
from weightship.checkpoints.inputs import Inputs
from weightship.errors import InputError
from weightship.model.architecture import architecture_of, text_config
from weightship.model.layout import default_layout, layout_of
from weightship.model.model import Model
from weightship.progress import counted

_TOWER_CLASSES = ("CLIPVisionModel", "SiglipVisionModel", "Siglip2VisionModel")
_TOWER, _LEVEL = "vision_tower.", "vision_model."
_IN_MULTIMODAL = "model.language_model."
# These language models are published with tensors for the keys and values of every layer, even of
# those that reuse an earlier layer's.
_WITH_UNUSED_KEYS_AND_VALUES = ("gemma3n_text", "gemma4_text", "gemma4_unified_text")
_KEYS_AND_VALUES = ("k_proj.", "v_proj.", "k_norm.")


def with_published_names(model: Model, inputs: Inputs) -> tuple[Model, list[Change]]:
    """Names the tensors of a full checkpoint as its family's are published, and reports that.

    A tensor that the base stores under the same name keeps it, so that tools can compare the two.
    A merged adapter thus has its base's names.
    """
    assert inputs.checkpoint is not None
    in_base = inputs.base.weights.tensors.keys() if inputs.base else ()
    saved_changes, text_changes = list[Change](), list[Change]()
    if not inputs.checkpoint.is_adapter_alone:
        model, saved_changes = _in_default_layout(model, in_base)
        model, text_changes = _without_multimodal_prefix(model)
    model, tower_changes = _with_older_tower_names(model, in_base)
    model, unused_changes = _with_unused_keys_and_values(model)
    return model, [*saved_changes, *text_changes, *tower_changes, *unused_changes]


def _in_default_layout(model: Model, in_base: Collection[str]) -> tuple[Model, list[Change]]:
    """Renames, splits or fuses the tensors that are stored otherwise than they are published.

    Most are stored as the loaded model holds them: by a trainer that writes the state dict itself,
    or under `save_original_format=False`. A tensor that transformers merely renames on loading has
    an older name, which is the published one, and stays as it is.
    """
    architecture = architecture_of(model)
    try:
        published = default_layout(architecture)
    except InputError:  # transformers knows no other names than those that it loads.
        return model, []
    own = layout_of(architecture, model.tensors)
    as_loaded = {name for name, stored in own.renamed.items() if name == stored}
    in_parts = {split.whole for split in own.fused} & published.renamed.keys()
    names = {
        name
        for name in (as_loaded | in_parts) & published.streamable_names()
        if own.sources[name] != published.sources[name] and own.sources[name][0] not in in_base
    }
    # A stored tensor that is split on loading can only be made from all of its parts.
    for split in published.chunked:
        if not (parts := {part.name for part in split.parts}) <= names:
            names -= parts
    if not names:
        return model, []
    replaced = {stored for name in names for stored in own.sources[name]}
    tensors = {name: tensor for name, tensor in model.tensors.items() if name not in replaced}
    tensors |= (new := published.to_stored(own.to_runtime(model.tensors), names))
    rest = f"{counted(len(new), 'tensor')} as this family is published, such as `{min(new)}`."
    return replace(model, tensors=tensors), [action("Stored", "store", rest)]


def _without_multimodal_prefix(model: Model) -> tuple[Model, list[Change]]:
    """Renames `model.language_model.*` to `model.*` in a model that is a language model alone.

    `AutoModelForCausalLM` loads just the text part of Qwen3.5 or Gemma 3n, and saves it with a text
    model's config but with the names that it had in the whole.
    """
    if "text_config" in model.json() or not any(
        n.startswith(_IN_MULTIMODAL) for n in model.tensors
    ):
        return model, []
    tensors = {name.replace(_IN_MULTIMODAL, "model."): each for name, each in model.tensors.items()}
    renamed = replace(model, tensors=tensors)
    if not _load_alike(model, renamed):
        return model, []
    return renamed, [action("Named", "name", "the tensors as a text model's, which this is.")]


def _with_older_tower_names(model: Model, in_base: Collection[str]) -> tuple[Model, list[Change]]:
    """Adds `vision_model.` to the stored names of a CLIP or SigLIP tower, where they lack it.

    Loaders older than transformers 5 find the vision tower only under that name, and otherwise
    leave it untrained. transformers 5 reads both names, and saves the shorter one unless it loaded
    the longer.

    Returns:
        The model, and a change that reports the renaming, or warns that it could not be done.
    """
    modules = architecture_of(model).modules
    towers = [layer for name, layer in modules.items() if f"{name}.".endswith(_TOWER)]
    short = {name for name in model.tensors if _TOWER in name and _LEVEL not in name}
    if not (short and any(type(tower).__name__ in _TOWER_CLASSES for tower in towers)):
        return model, []
    tensors = {
        name.replace(_TOWER, _TOWER + _LEVEL) if name in short else name: tensor
        for name, tensor in model.tensors.items()
    }
    renamed = replace(model, tensors=tensors)
    if not short.isdisjoint(in_base) or not _load_alike(model, renamed):
        return model, [
            remark(
                "Only transformers 5 finds this model's vision tower, whose tensors are named "
                f"without `{_LEVEL}`; older readers give wrong answers about images."
            )
        ]
    return renamed, [action("Named", "name", "the vision tower's tensors for older readers.")]


def _with_unused_keys_and_values(model: Model) -> tuple[Model, list[Change]]:
    """Gives each attention layer that reuses an earlier layer's cache a copy of that one's tensors.

    No runtime computes with them, so transformers drops them. But others insist on finding them.
    """
    if text_config(model).model_type not in _WITH_UNUSED_KEYS_AND_VALUES:
        return model, []
    architecture = architecture_of(model)
    stored = layout_of(architecture, model.tensors).renamed
    last_of_type, tensors = dict[object, str](), dict(model.tensors)
    for name, layer in architecture.modules.items():
        if not hasattr(layer, "is_kv_shared_layer"):
            continue
        own = stored[f"{name}.q_proj.weight"].removesuffix("q_proj.weight")
        if not layer.is_kv_shared_layer:
            last_of_type[layer.layer_type] = own
        elif earlier := last_of_type.get(layer.layer_type):
            for key, tensor in model.tensors.items():
                if key.startswith(tuple(earlier + part for part in _KEYS_AND_VALUES)):
                    tensors.setdefault(own + key.removeprefix(earlier), tensor)
    if not (added := len(tensors) - len(model.tensors)):
        return model, []
    rest = f"{counted(added, 'unused tensor')} for the layers that share keys and values."
    return replace(model, tensors=tensors), [action("Added", "add", rest)]


def _load_alike(model: Model, renamed: Model) -> bool:
    """Tells whether transformers makes tensors of the same names and shapes from both models."""
    architecture = architecture_of(model)
    before, after = (layout_of(architecture, each.tensors).shapes for each in (model, renamed))
    return before == after
