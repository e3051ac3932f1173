"""Reads and edits a model's tensors under their run-time names, and keeps its ties true."""

from collections.abc import Mapping
from dataclasses import replace

from weightship.checkpoints.files.known_names import CONFIG
from weightship.errors import InputError, listed
from weightship.model.architecture import Architecture, architecture_of
from weightship.model.layout import Layout, default_layout, layout_of
from weightship.model.model import Json, Model, sections
from weightship.tensors.compare import same_values
from weightship.tensors.lazy import Tensor

TIE_FLAG = "tie_word_embeddings"


def runtime_tensors(model: Model) -> dict[str, Tensor]:
    """The tensors by run-time name. Names that are tied give the very same object."""
    architecture = architecture_of(model)
    runtime = layout_of(architecture, model.tensors).to_runtime(model.tensors)
    return with_aliases(architecture, runtime)


def with_aliases(architecture: Architecture, runtime: Mapping[str, Tensor]) -> dict[str, Tensor]:
    filled = dict(runtime)
    for group in architecture.ties:
        if present := [name for name in group if name in runtime]:
            filled |= {name: runtime[present[0]] for name in group if name not in runtime}
    return filled


def with_runtime_tensors(model: Model, changed: Mapping[str, Tensor]) -> Model:
    """Stores these tensors under the names that the model uses on disk.

    Tied tensors are stored once. Where they have come to differ, the config is untied.
    """
    runtime = runtime_tensors(model) | dict(changed)
    architecture = architecture_of(model)
    copies = {
        name
        for group in architecture.ties
        for name in group[1:]
        if name in runtime and same_values(runtime[name], runtime[group[0]])
    }
    apart = [name for group in architecture.ties for name in group[1:] if name in runtime]
    if apart := [name for name in apart if name not in copies]:
        model = _untied(model, apart)
        architecture = architecture_of(model)

    layout = layout_of(architecture, model.tensors)
    # T5 reports ties whatever its config says, and older readers go by the config.
    keep_copies = model.json().get(TIE_FLAG) is False
    aliases = {name for group in architecture.ties for name in group[1:]} & copies
    if keep_copies:
        aliases -= layout.renamed.keys()
    wanted = (changed.keys() | (runtime.keys() - layout.shapes.keys())) - aliases
    dropped = {layout.renamed[name] for name in aliases if name in layout.renamed}
    tensors = {name: tensor for name, tensor in model.tensors.items() if name not in dropped}
    tensors |= layout.to_stored(runtime, wanted)
    if new := wanted - layout.shapes.keys():
        tensors = _prefixed(architecture, layout, tensors, new) | stored_anew(
            architecture, runtime, new
        )
    return replace(model, tensors=tensors)


def stored_anew(
    architecture: Architecture, runtime: Mapping[str, Tensor], names: set[str]
) -> dict[str, Tensor]:
    """Run-time tensors under the names that `save_pretrained` would give them."""
    layout = default_layout(architecture)
    # Those without such a name keep their own, which transformers accepts too.
    own = {name: runtime[name] for name in sorted(names - layout.shapes.keys())}
    if reordered := (names & layout.shapes.keys()) - layout.placed():
        raise InputError(
            f"transformers reorders these tensors of {architecture.name} when saving, in a way "
            f"that cannot be streamed:{listed(sorted(reordered))}\n"
            "Save the model with save_pretrained, and release that folder."
        )
    return layout.to_stored(runtime, names) | own


def check_structure(model: Model) -> None:
    """Raises unless the model has every tensor that its config calls for, in the right shape."""
    architecture = architecture_of(model)
    found = layout_of(architecture, model.tensors).shapes
    shared = {name for group in architecture.ties if found.keys() & set(group) for name in group}
    wrong = [
        f"{name}: {list(found[name])}, expected {list(shape)}"
        for name, shape in architecture.shapes.items()
        if found.get(name, shape) != shape
    ]
    if wrong:
        raise InputError(
            f"{model.label} does not fit {model.files[CONFIG].label}:{listed(wrong)}\n"
            "Check the base. A flat or partial tensor means that shards were not gathered."
        )
    missing = [
        name
        for name in architecture.shapes
        if name not in found and name not in shared and not architecture.may_be_missing(name)
    ]
    if missing:
        raise InputError(
            f"{model.label} lacks {len(missing)} of the tensors that {architecture.name} needs:"
            f"{listed(missing)}\nIf they were left out on purpose, set base and "
            "fill_missing_from_base: true."
        )


def _untied(model: Model, apart: list[str]) -> Model:
    def untie(config: Json) -> None:
        config[TIE_FLAG] = False
        for section in sections(config):
            if TIE_FLAG in section or section is config.get("text_config"):
                section[TIE_FLAG] = False

    untied = model.patched(CONFIG, untie)
    before, after = (architecture_of(each).config.to_dict() for each in (model, untied))
    side_effects = [
        key
        for key, value in before.items()
        if key not in (TIE_FLAG, "_name_or_path")
        and isinstance(value, bool | int | str)
        and after.get(key) != value
    ]
    if side_effects:
        raise InputError(
            f"{', '.join(apart)} no longer equals the tensor that it is tied to, and untying "
            f"{model.label} would also change its {', '.join(side_effects)}.\n"
            "Release the adapter itself with lora.merge: false, or train with ensure_weight_tying."
        )
    return untied


def _prefixed(
    architecture: Architecture, layout: Layout, tensors: dict[str, Tensor], new: set[str]
) -> dict[str, Tensor]:
    """Older transformers ignore a head that is stored beside a body without its prefix."""
    prefix = f"{architecture.skeleton.base_model_prefix}."
    if all(name.startswith(prefix) for name in new):
        return tensors
    bare = {stored for name, stored in layout.renamed.items() if name == prefix + stored}
    return {prefix + name if name in bare else name: tensor for name, tensor in tensors.items()}
