"""Reads and replaces a model's tensors by their run-time names, and keeps tied weights in step.

A `Model` holds its tensors under their stored names, while adapters and configs speak of run-time
names. Start at `runtime_tensors` and `with_runtime_tensors`, which convert there and back.
"""

from collections.abc import Mapping
from dataclasses import replace

from weightship.checkpoints.files.known_names import CONFIG
from weightship.errors import InputError, listed
from weightship.model.architecture import Architecture, architecture_of
from weightship.model.layout import Layout, default_layout, layout_of
from weightship.model.model import Json, Model, config_sections
from weightship.tensors.compare import same_values
from weightship.tensors.lazy import Tensor

TIE_FLAG = "tie_word_embeddings"


def runtime_tensors(model: Model) -> dict[str, Tensor]:
    """Returns the model's lazy tensors as the loaded model's state dict would name and shape them.

    A tied name that is not stored gets the very same object as the name that is. A tensor that
    transformers reorders on loading, in a way that cannot be done lazily, is left out.
    """
    architecture = architecture_of(model)
    runtime = layout_of(architecture, model.tensors).to_runtime(model.tensors)
    return with_tied_names(architecture, runtime)


def with_runtime_tensors(model: Model, changed: Mapping[str, Tensor]) -> Model:
    """Returns the model with the tensors in `changed` replaced or added.

    `changed` has the names and shapes of the loaded model's state dict, and is converted to the
    form that the files store.

    Tied tensors that are equal are stored once, unless the config sets `tie_word_embeddings` to
    false. If tied tensors differ, the config is untied and each is stored. That is done even if
    `changed` is empty.

    Raises:
        InputError: Untying would change other settings too, or a new tensor cannot be converted
            lazily.
    """
    runtime = runtime_tensors(model) | dict(changed)
    architecture = architecture_of(model)
    copies = {
        name
        for group in architecture.ties
        for name in group[1:]
        if name in runtime and same_values(runtime[name], runtime[group[0]])
    }
    diverged = [name for group in architecture.ties for name in group[1:] if name in runtime]
    if diverged := [name for name in diverged if name not in copies]:
        model = _with_untied_config(model, diverged)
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
        tensors = _with_base_model_prefix(architecture, layout, tensors, new)
        tensors |= under_default_names(architecture, runtime, new)
    return replace(model, tensors=tensors)


def check_structure(model: Model, *, can_fill: bool = False) -> None:
    """Raises InputError unless the model has every tensor that its config needs, in its shape.

    Of tied tensors, only one needs to be stored, and those that the model's class lists as optional
    may be missing. Tensors that the model does not load are not looked at. `can_fill` says whether
    the recipe could still have missing tensors taken from a base, which the error then advises.
    """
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
        hint = (
            "If they were left out on purpose, set base and fill_missing_from_base: true."
            if can_fill
            else f"Check that the base is complete, and that it fits {model.files[CONFIG].label}."
        )
        raise InputError(
            f"{model.label} lacks {len(missing)} of the tensors that {architecture.name} needs:"
            f"{listed(missing)}\n{hint}"
        )


def with_tied_names(architecture: Architecture, runtime: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns a copy of the state dict `runtime`, completed with the names tied to those it has.

    For example, a missing `lm_head.weight` gets the input embedding's tensor.
    """
    filled = dict(runtime)
    for group in architecture.ties:
        if present := [name for name in group if name in runtime]:
            filled |= {name: runtime[present[0]] for name in group if name not in runtime}
    return filled


def under_default_names(
    architecture: Architecture, runtime: Mapping[str, Tensor], names: set[str]
) -> dict[str, Tensor]:
    """Returns the tensors `names` of the state dict `runtime` as `save_pretrained` stores them.

    A tensor for which transformers has no stored name keeps its own.

    Raises:
        InputError: transformers reorders one of them on saving, in a way that cannot be done
            lazily.
    """
    layout = default_layout(architecture)
    # Those without such a name keep their own, which transformers accepts too.
    own = {name: runtime[name] for name in sorted(names - layout.shapes.keys())}
    if reordered := (names & layout.shapes.keys()) - layout.streamable_names():
        raise InputError(
            f"transformers reorders these tensors of {architecture.name} when saving, in a way "
            f"that cannot be streamed:{listed(sorted(reordered))}\n"
            "Save the model with save_pretrained, and release that folder."
        )
    return layout.to_stored(runtime, names) | own


def _with_untied_config(model: Model, diverged: list[str]) -> Model:
    """Returns the model with `tie_word_embeddings` switched off throughout its config.

    Args:
        diverged: The tensors that no longer equal those they are tied to, for the message.

    Raises:
        InputError: The config derives other settings from that flag, which would change too.
    """

    def untie(config: Json) -> None:
        """Sets `tie_word_embeddings` to false in a parsed config and its nested ones, in place."""
        config[TIE_FLAG] = False
        for section in config_sections(config):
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
            f"{', '.join(diverged)} no longer equals the tensor that it is tied to, and untying "
            f"{model.label} would also change its {', '.join(side_effects)}.\n"
            "Release the adapter itself with lora.merge: false, or train with ensure_weight_tying."
        )
    return untied


def _with_base_model_prefix(
    architecture: Architecture, layout: Layout, tensors: dict[str, Tensor], new: set[str]
) -> dict[str, Tensor]:
    """Adds the `base_model_prefix`, such as `model.`, to stored names if a head is being added.

    A model that was saved with no head has names like `layers.0...`, without that prefix. Older
    transformers ignore a head that is stored beside such names. A tower that is published without
    the prefix, as `visual...` is, keeps the name by which other runtimes find it.

    Args:
        tensors: The tensors by stored name. Names that have the prefix already are kept.
        new: The state-dict names of the tensors about to be added. One without the prefix is a
            head.
    """
    prefix = f"{architecture.skeleton.base_model_prefix}."
    if all(name.startswith(prefix) for name in new):
        return tensors
    published = default_layout(architecture).renamed
    bare = {
        stored
        for name, stored in layout.renamed.items()
        if name == prefix + stored and stored != published.get(name)
    }
    return {prefix + name if name in bare else name: tensor for name, tensor in tensors.items()}
