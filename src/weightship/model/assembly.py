"""Gives a model its weights, from the base or from a whole checkpoint, as plain floats."""

from collections.abc import Mapping
from dataclasses import replace

from weightship.changes import Change, action, remark
from weightship.checkpoints import keys
from weightship.checkpoints.files.known_names import CONFIG
from weightship.checkpoints.formats.hugging_face import MODEL_FILES
from weightship.checkpoints.inputs import Inputs
from weightship.checkpoints.quantised import dequantise
from weightship.errors import InputError, listed
from weightship.model.architecture import architecture_of
from weightship.model.layout import layout_of, renamed_to, runtime_name
from weightship.model.model import Json, Model, sections
from weightship.model.runtime import stored_anew, with_aliases
from weightship.model.vocab_size import fitted_to
from weightship.progress import counted
from weightship.tensors.dtypes import PLAIN_FLOATS
from weightship.tensors.lazy import Tensor
from weightship.tensors.views import cast


def base_model(skeleton: Model, inputs: Inputs) -> tuple[Model, list[Change]]:
    """Returns the base's weights in plain floats, with the files of `skeleton`."""
    assert inputs.base is not None
    tensors = keys.strip_wrappers(inputs.base.weights.tensors, inputs.base.label)
    model, of_config = replace(skeleton, label=inputs.base.label, tensors=tensors), []
    # A config saved beside a QLoRA describes the base as training saw it, not as it is stored.
    stored_as = stored_quantisation(inputs)
    if model.json().get("quantization_config") != stored_as:
        model = model.patched(CONFIG, lambda config: config.update(quantization_config=stored_as))
        of_config = [remark(f"Training saw the base quantised otherwise than {model.label} is.")]
    model, of_weights = _in_plain_floats(model)
    return model, [*of_config, *of_weights]


def stored_quantisation(inputs: Inputs) -> Json | None:
    """Returns the `quantization_config` of the base as its files hold it, if it has one."""
    config = inputs.base.json(CONFIG) if inputs.base else None
    return (config or {}).get("quantization_config")


def whole_model(skeleton: Model, inputs: Inputs) -> tuple[Model, dict[str, Tensor], list[Change]]:
    """Returns the checkpoint's own model, and the LoRA tensors that were among its weights."""
    checkpoint = inputs.checkpoint
    assert checkpoint is not None
    is_saved_model = CONFIG in checkpoint.files and any(
        file.name.startswith(MODEL_FILES) for file in checkpoint.weights.files
    )
    tensors, lora = keys.split_peft_model(checkpoint.weights.tensors, checkpoint.label)
    model, of_weights = _in_plain_floats(replace(skeleton, tensors=tensors))
    prefix = _trainers_prefix(model, is_saved_model=is_saved_model)
    model, of_prefix = _under_prefix(model, prefix)
    lora = keys.under("" if prefix == keys.PEFT_PREFIX else prefix, lora)
    if is_saved_model and not inputs.settings.fill_missing_from_base:
        return model, lora, [*of_weights, *of_prefix]
    model, of_base = _stored_like_base(model, skeleton, inputs)
    return model, lora, [*of_weights, *of_prefix, *of_base]


def _trainers_prefix(model: Model, *, is_saved_model: bool) -> str:
    """Finds the prefix, such as `net.`, that a trainer's wrapper put before the tensors' names."""
    architecture = architecture_of(model)

    def recognise(name: str) -> float:
        if name in architecture.shapes or renamed_to(architecture, name):
            return 1
        # transformers forgives a surplus `model.`, but in a state dict that is the trainer's.
        return bool(runtime_name(architecture, name)) * (1 if is_saved_model else 0.75)

    return keys.find_prefix(list(model.tensors), recognise, model.label)


def _under_prefix(model: Model, prefix: str) -> tuple[Model, list[Change]]:
    """Keeps the tensors under a prefix, and takes it off. Raises if a layer would be left out."""
    outside = [name for name in model.tensors if not name.startswith(prefix)]
    if layers := [name for name in outside if len(model.tensors[name].shape) > 1]:
        raise InputError(
            f"{model.label} has layers outside the {architecture_of(model).name} under `{prefix}`:"
            f"{listed(layers)}\nTo release that model alone, set state_key: "
            f"{prefix.removesuffix(keys.PEFT_PREFIX).rstrip('.')}. If they are its head, save the "
            "trained model's config.json, with its `architectures`, beside the checkpoint."
        )
    model = replace(model, tensors=keys.under(prefix, model.tensors))
    if not outside:
        return model, []
    left = f"{counted(len(outside), 'tensor')} outside the model's prefix `{prefix}`"
    return model, [action("Left", "leave", f"out {left}, such as `{outside[0]}`.")]


def _stored_like_base(model: Model, skeleton: Model, inputs: Inputs) -> tuple[Model, list[Change]]:
    """Names a checkpoint's tensors as the base does, and fills gaps if the recipe asks for it."""
    assert inputs.checkpoint is not None
    fill, changes = inputs.settings.fill_missing_from_base, list[Change]()
    base = inputs.base.weights.tensors if inputs.base else {}
    if base and fill:
        plain_base, changes = base_model(skeleton, inputs)
        base = plain_base.tensors
    elif stored_quantisation(inputs):
        base = {}  # Packed tensors are no pattern for plain ones.
    is_state_dict = inputs.checkpoint.weights.format not in ("safetensors", "hct")
    model, filled = _under_base_names(model, base, is_state_dict=is_state_dict, fill=fill)
    if filled:
        count = counted(len(filled), "tensor")
        changes.append(action("Took", "take", f"{count} that the checkpoint lacks from the base."))
    return model, changes


def _in_plain_floats(model: Model) -> tuple[Model, list[Change]]:
    """Dequantises a model as `dequantised` does, and says so if it was quantised."""
    model, scheme = dequantised(model)
    if not scheme:
        return model, []
    rest = f"{model.label} from {scheme}; the behaviour check uses those dequantised weights."
    return model, [action("Dequantised", "dequantise", rest)]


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


def _under_base_names(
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
