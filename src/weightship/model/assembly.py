"""Makes a whole model, under the base's names, from a checkpoint's tensors."""

from collections.abc import Mapping
from dataclasses import replace

from weightship.checkpoints.files.known_names import CONFIG
from weightship.checkpoints.quantised import dequantise
from weightship.errors import InputError, listed
from weightship.model.architecture import architecture_of
from weightship.model.layout import layout_of, runtime_name
from weightship.model.model import Json, Model, sections
from weightship.model.runtime import stored_anew, with_aliases
from weightship.model.vocab_size import fitted_to
from weightship.tensors.dtypes import PLAIN_FLOATS
from weightship.tensors.lazy import Tensor
from weightship.tensors.views import cast


def dequantised(model: Model) -> tuple[Model, str | None]:
    """The model in plain floats, and the scheme that it was in."""
    tensors, scheme = dequantise(model.tensors, model.json(), model.label)

    def forget_scheme(config: Json) -> None:
        for section in list(sections(config)):
            section.pop("quantization_config", None)
            section.pop("compression_config", None)

    plain = replace(model, tensors=tensors).patched(CONFIG, forget_scheme)
    return _without_added_biases(plain) if scheme == "GPTQ" else plain, scheme


def _without_added_biases(model: Model) -> Model:
    """AutoGPTQ gives every layer a bias, of zeros where it had none. Servers refuse those."""
    architecture = architecture_of(model)
    tensors = {
        name: tensor
        for name, tensor in model.tensors.items()
        if not name.endswith(".bias") or runtime_name(architecture, name) or tensor.load().any()
    }
    return replace(model, tensors=tensors)


def under_base_names(
    model: Model, base: Mapping[str, Tensor], *, is_state_dict: bool, fill: bool
) -> tuple[Model, list[str]]:
    """Restates a checkpoint's tensors as the base stores them.

    Args:
        base: The base's tensors; empty if they are not at hand.
        is_state_dict: The tensors come from a live model, so none needs converting.
        fill: Take what the checkpoint lacks from the base.

    Returns:
        The model, and the stored names that were taken from the base.
    """
    expected = architecture_of(model).shapes
    live = {name: t for name, t in model.tensors.items() if is_state_dict and name in expected}
    rest = {name: t for name, t in model.tensors.items() if name not in live}
    own = layout_of(architecture_of(model), rest)
    runtime = own.to_runtime(rest) | live
    consumed = {source for name in own.placed() for source in own.sources[name]}
    as_they_are = {name: tensor for name, tensor in rest.items() if name not in consumed}
    _refuse_strays(
        model,
        [n for n in as_they_are if n not in base and not runtime_name(architecture_of(model), n)],
    )

    model = fitted_to(model, {name: tensor.shape for name, tensor in runtime.items()})
    architecture = architecture_of(model)
    if any(tensor.shape != architecture.shapes[name] for name, tensor in runtime.items()):
        return model, []  # The structure check names what does not fit.
    target = layout_of(architecture, base)
    aliased = with_aliases(architecture, runtime)
    tensors = target.to_stored(aliased, aliased) | as_they_are
    if new := runtime.keys() - target.placed():
        tensors |= stored_anew(architecture, runtime, new)
    if not fill:
        return replace(model, tensors=tensors), []
    filled = {name: tensor for name, tensor in base.items() if name not in tensors}
    return replace(model, tensors=tensors | filled), list(filled)


def _refuse_strays(model: Model, names: list[str]) -> None:
    """The config came from elsewhere, so a weight that it has no use for means another model."""
    architecture = architecture_of(model)
    strays = [
        name
        for name in names
        if model.tensors[name].dtype in PLAIN_FLOATS
        and not (is_mask_name(name) or architecture.may_be_surplus(name))
    ]
    if strays:
        raise InputError(
            f"{model.label} has weights with no place in {architecture.name}:{listed(strays)}\n"
            "Check the base. If training added a head, save the trained config.json, "
            "with its `architectures`, beside the checkpoint."
        )


def main_dtype(tensors: Mapping[str, Tensor]) -> str:
    """The float type that holds the most elements."""
    return max(PLAIN_FLOATS, key=lambda d: sum(t.numel for t in tensors.values() if t.dtype == d))


def in_dtype(model: Model, dtype: str | None) -> Model:
    """Converts the weights if a dtype is given, and makes the config name theirs."""
    if dtype is not None:
        architecture = architecture_of(model)
        sources = layout_of(architecture, model.tensors).sources
        kept = {s for name in sources if architecture.stays_float32(name) for s in sources[name]}
        tensors = {
            name: cast(tensor, dtype)
            if tensor.dtype in PLAIN_FLOATS and name not in kept and not is_mask_name(name)
            else tensor
            for name, tensor in model.tensors.items()
        }
        model = replace(model, tensors=tensors)
    main = main_dtype(model.tensors)

    def name_dtype(config: Json) -> None:
        keys = ("dtype", "torch_dtype")
        if dtype is not None and not any(config.get(key) for key in keys):
            config["torch_dtype"] = main  # The spelling that old and new readers know.
        # Towers may have dtypes of their own, which stay true unless all were converted.
        for section in sections(config) if dtype is not None else [config]:
            section |= {key: main for key in keys if section.get(key)}

    return model.patched(CONFIG, name_dtype)


def is_mask_name(name: str) -> bool:
    """Whether a tensor is an attention mask, which older models stored beside their weights."""
    last = name.rpartition(".")[2]
    return last.endswith("mask") or last == "masked_bias"
