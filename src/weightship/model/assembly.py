"""Gives a model its weights, from the base or from a whole checkpoint, and sets their dtype.

`base_model` serves a checkpoint that is only an adapter, and `whole_model` any other. Both return
plain floats, so quantised weights are dequantised here. Each starts from a skeleton: a `Model` that
has its files and no tensors yet.
"""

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
from weightship.model.lora.unsloth import with_fused_experts
from weightship.model.model import Json, Model, config_sections
from weightship.model.runtime_tensors import under_default_names, with_tied_names
from weightship.model.vocab_size import with_trained_vocab_size
from weightship.progress import counted
from weightship.tensors.dtypes import PLAIN_FLOATS
from weightship.tensors.lazy import Tensor
from weightship.tensors.views import cast


def base_model(skeleton: Model, inputs: Inputs) -> tuple[Model, list[Change]]:
    """Returns the base model: its weights, dequantised if need be, with the files of `skeleton`.

    Args:
        skeleton: A model that has its config and other files, but no tensors yet.

    Returns:
        The model, and the changes to report: that it was dequantised, or that training saw the base
        with another quantisation.
    """
    assert inputs.base is not None
    tensors = keys.strip_wrappers(inputs.base.weights.tensors, inputs.base.label)
    model, config_changes = replace(skeleton, label=inputs.base.label, tensors=tensors), []
    # A config saved beside a QLoRA describes the base as training saw it, not as it is stored.
    stored_as = stored_quantisation(inputs)
    if model.json().get("quantization_config") != stored_as:
        model = model.patched(CONFIG, lambda config: config.update(quantization_config=stored_as))
        config_changes = [
            remark(f"Training saw the base quantised otherwise than {model.label} is.")
        ]
    model, weight_changes = _in_plain_floats(model)
    return model, [*config_changes, *weight_changes]


def whole_model(skeleton: Model, inputs: Inputs) -> tuple[Model, dict[str, Tensor], list[Change]]:
    """Reads a checkpoint that holds a whole model's weights, and not only an adapter.

    The weights are dequantised, and a prefix that a trainer added to their names, such as `net.`,
    is removed. A checkpoint that `save_pretrained` wrote keeps its tensors' names. Any other, and
    any under the recipe's `fill_missing_from_base`, is converted to the names and layout of the
    base's files, or failing that of `save_pretrained`.

    Args:
        skeleton: A model that has its config and other files, but no tensors yet.

    Returns:
        The model, the LoRA tensors that were among its weights (often none), and the changes to
        report.
    """
    checkpoint = inputs.checkpoint
    assert checkpoint is not None
    is_saved_model = CONFIG in checkpoint.files and any(
        file.name.startswith(MODEL_FILES) for file in checkpoint.weights.files
    )
    tensors, lora = keys.split_peft_model(checkpoint.weights.tensors, checkpoint.label)
    model, weight_changes = _in_plain_floats(replace(skeleton, tensors=tensors))
    prefix = _find_trainer_prefix(model, is_saved_model=is_saved_model)
    model, prefix_changes = _with_prefix_removed(model, prefix)
    lora = keys.under_prefix("" if prefix == keys.PEFT_PREFIX else prefix, lora)
    if is_saved_model and not inputs.settings.fill_missing_from_base:
        return model, lora, [*weight_changes, *prefix_changes]
    model, base_changes = _converted_to_base_layout(model, skeleton, inputs)
    return model, lora, [*weight_changes, *prefix_changes, *base_changes]


def stored_quantisation(inputs: Inputs) -> Json | None:
    """Returns the `quantization_config` in the base's own config.json, or None if there is none."""
    config = inputs.base.json(CONFIG) if inputs.base else None
    return (config or {}).get("quantization_config")


def dequantised(model: Model) -> tuple[Model, str | None]:
    """Returns the model with its weights dequantised, and the name of their scheme, such as "GPTQ".

    The name is None if the model was not quantised. The config loses its quantisation settings.
    """
    tensors, scheme = dequantise(model.tensors, model.json(), model.label)

    def forget_scheme(config: Json) -> None:
        """Removes the quantisation settings from a config and from those nested in it, in place."""
        for section in list(config_sections(config)):
            section.pop("quantization_config", None)
            section.pop("compression_config", None)

    plain = replace(model, tensors=tensors).patched(CONFIG, forget_scheme)
    return _without_added_biases(plain) if scheme == "GPTQ" else plain, scheme


def in_dtype(model: Model, dtype: str | None) -> Model:
    """Casts the model's float weights to `dtype`, and updates the dtype that its config states.

    Buffers, attention masks and weights that the model's class needs in float32 are not cast. If
    `dtype` is None, no weight is cast, and a dtype at the config's top level is set to the one that
    most of the weights have.
    """
    if dtype is not None:
        architecture = architecture_of(model)
        sources = layout_of(architecture, model.tensors).sources
        kept = {
            s
            for name in sources
            if architecture.is_exempt_from_casting(name)
            for s in sources[name]
        }
        tensors = {
            name: cast(tensor, dtype)
            if tensor.dtype in PLAIN_FLOATS and name not in kept and not is_mask_name(name)
            else tensor
            for name, tensor in model.tensors.items()
        }
        model = replace(model, tensors=tensors)
    main = main_dtype(model.tensors)

    def name_dtype(config: Json) -> None:
        """Sets the dtype that a config states to the one that most weights have, in place."""
        dtype_keys = ("dtype", "torch_dtype")
        if dtype is not None and not any(config.get(key) for key in dtype_keys):
            config["torch_dtype"] = main  # The spelling that old and new readers know.
        # Towers may have dtypes of their own, which stay true unless all were converted.
        for section in config_sections(config) if dtype is not None else [config]:
            section |= {key: main for key in dtype_keys if section.get(key)}

    return model.patched(CONFIG, name_dtype)


def main_dtype(tensors: Mapping[str, Tensor]) -> str:
    """Returns the 16-, 32- or 64-bit float dtype that holds the most elements of `tensors`."""
    return max(PLAIN_FLOATS, key=lambda d: sum(t.numel for t in tensors.values() if t.dtype == d))


def serving_dtypes(fitted: Model, base: Model) -> dict[str, str]:
    """Returns, by name, the dtype of each of `fitted`'s tensors in a release that sets no dtype.

    A tensor that came from `base` keeps its dtype, and so does any that is not a 16- or 32-bit
    float. Any other takes the dtype of the tensor of the same name in `base`, since adapters are
    often saved in float32. If `base` has no such tensor, it takes the dtype that most of `base`'s
    weights have.

    Args:
        fitted: The trained model, which may hold tensors from an adapter or a checkpoint.
        base: The model whose dtypes are to be followed.
    """
    usual = main_dtype(base.tensors)
    own = {id(tensor) for tensor in base.tensors.values()}
    return {
        name: tensor.dtype
        if id(tensor) in own or not tensor.dtype.endswith(("float16", "float32"))
        else getattr(base.tensors.get(name), "dtype", usual)
        for name, tensor in fitted.tensors.items()
    }


def is_mask_name(name: str) -> bool:
    """Tells whether a tensor's name ends in `mask`, or its last part is `masked_bias`.

    Older models stored their attention masks under such names.
    """
    last = name.rpartition(".")[2]
    return last.endswith("mask") or last == "masked_bias"


def _in_plain_floats(model: Model) -> tuple[Model, list[Change]]:
    """Returns the model dequantised, and a change that reports this if it was quantised."""
    model, scheme = dequantised(model)
    model = replace(model, tensors=with_fused_experts(model.tensors))
    if not scheme:
        return model, []
    rest = f"{model.label} from {scheme}; the behaviour check uses those dequantised weights."
    return model, [action("Dequantised", "dequantise", rest)]


def _without_added_biases(model: Model) -> Model:
    """Returns the model without those all-zero biases that its architecture has no place for.

    AutoGPTQ gives every layer a bias, of zeros where the layer had none, and servers refuse those.
    """
    architecture = architecture_of(model)
    tensors = {
        name: tensor
        for name, tensor in model.tensors.items()
        if not name.endswith(".bias") or runtime_name(architecture, name) or tensor.load().any()
    }
    return replace(model, tensors=tensors)


def _find_trainer_prefix(model: Model, *, is_saved_model: bool) -> str:
    """Returns the prefix, such as `net.`, that a trainer's wrapper put before the tensors' names.

    Returns "" if there is none.

    Args:
        is_saved_model: Whether `save_pretrained` wrote the checkpoint. Otherwise it is a raw state
            dict, in which an extra `model.` also counts as such a prefix.
    """
    architecture = architecture_of(model)

    def recognise(name: str) -> float:
        if name in architecture.shapes or renamed_to(architecture, name):
            return 1
        # transformers accepts an extra `model.`, but in a state dict that is a trainer's prefix.
        return bool(runtime_name(architecture, name)) * (1 if is_saved_model else 0.75)

    return keys.find_prefix(list(model.tensors), recognise, model.label)


def _with_prefix_removed(model: Model, prefix: str) -> tuple[Model, list[Change]]:
    """Keeps only the tensors whose names start with `prefix`, and removes it from their names.

    Scalars and vectors whose names lack the prefix are dropped. Returns the model, and a change
    that reports any that were.

    Raises:
        InputError: A matrix lies outside the prefix, so that a layer would be lost.
    """
    outside = [name for name in model.tensors if not name.startswith(prefix)]
    if layers := [name for name in outside if len(model.tensors[name].shape) > 1]:
        raise InputError(
            f"{model.label} has layers outside the {architecture_of(model).name} under `{prefix}`:"
            f"{listed(layers)}\nTo release that model alone, set state_key: "
            f"{prefix.removesuffix(keys.PEFT_PREFIX).rstrip('.')}. If they are its head, save the "
            "trained model's config.json, with its `architectures`, beside the checkpoint."
        )
    model = replace(model, tensors=keys.under_prefix(prefix, model.tensors))
    if not outside:
        return model, []
    left = f"{counted(len(outside), 'tensor')} outside the model's prefix `{prefix}`"
    return model, [action("Left", "leave", f"out {left}, such as `{outside[0]}`.")]


def _converted_to_base_layout(
    model: Model, skeleton: Model, inputs: Inputs
) -> tuple[Model, list[Change]]:
    """Gives the checkpoint's tensors in `model` the names and the layout of the base's files.

    A tensor with no counterpart there is stored as `save_pretrained` would store it. If the recipe
    sets `fill_missing_from_base`, tensors that the checkpoint lacks are taken from the base.
    Returns the model and the changes to report.

    Args:
        skeleton: A model with the checkpoint's files and no tensors. The base is read with its
            config.
    """
    assert inputs.checkpoint is not None
    fill, changes = inputs.settings.fill_missing_from_base, list[Change]()
    base = inputs.base.weights.tensors if inputs.base else {}
    if base and fill:
        plain_base, changes = base_model(skeleton, inputs)
        base = plain_base.tensors
    elif stored_quantisation(inputs):
        base = {}  # A quantised base's names and shapes do not apply to plain tensors.
    is_state_dict = inputs.checkpoint.weights.format not in ("safetensors", "hct")
    model, filled = _convert_tensors_like(model, base, is_state_dict=is_state_dict, fill=fill)
    if filled:
        count = counted(len(filled), "tensor")
        changes.append(action("Took", "take", f"{count} that the checkpoint lacks from the base."))
    return model, changes


def _convert_tensors_like(
    model: Model, base: Mapping[str, Tensor], *, is_state_dict: bool, fill: bool
) -> tuple[Model, list[str]]:
    """Converts the model's tensors to the names and the layout in which `base` stores them.

    A tensor that the base lacks is stored as `save_pretrained` would store it. The config's
    vocabulary size is updated if training resized the embeddings. If a shape still does not fit the
    config, the tensors are left as they are, for a later check to report.

    Args:
        base: The base's stored tensors; empty if they are not available.
        is_state_dict: Whether the tensors come from `state_dict()`. If so, a tensor that is named
            like a parameter of the transformers class is taken to have that parameter's layout.
        fill: Whether to take from the base the tensors that the checkpoint lacks.

    Returns:
        The model, and the stored names that were taken from the base.
    """
    expected = architecture_of(model).shapes
    live = {name: t for name, t in model.tensors.items() if is_state_dict and name in expected}
    rest = {name: t for name, t in model.tensors.items() if name not in live}
    own = layout_of(architecture_of(model), rest)
    runtime = own.to_runtime(rest) | live
    consumed = {source for name in own.streamable_names() for source in own.sources[name]}
    as_they_are = {name: tensor for name, tensor in rest.items() if name not in consumed}
    _check_no_unexpected_weights(
        model,
        [n for n in as_they_are if n not in base and not runtime_name(architecture_of(model), n)],
    )

    model = with_trained_vocab_size(model, {name: tensor.shape for name, tensor in runtime.items()})
    architecture = architecture_of(model)
    if any(tensor.shape != architecture.shapes[name] for name, tensor in runtime.items()):
        return model, []  # The structure check names what does not fit.
    target = layout_of(architecture, base)
    aliased = with_tied_names(architecture, runtime)
    tensors = target.to_stored(aliased, aliased) | as_they_are
    if new := runtime.keys() - target.streamable_names():
        tensors |= under_default_names(architecture, runtime, new)
    if not fill:
        return replace(model, tensors=tensors), []
    filled = {name: tensor for name, tensor in base.items() if name not in tensors}
    return replace(model, tensors=tensors | filled), list(filled)


def _check_no_unexpected_weights(model: Model, names: list[str]) -> None:
    """Raises InputError if `names`, the tensors that the model does not load, include a weight.

    The config may have come from another place than the weights, so such a weight shows that the
    two belong to different models. Attention masks, tensors that are not floats and those that
    transformers ignores are allowed.
    """
    architecture = architecture_of(model)
    unexpected = [
        name
        for name in names
        if model.tensors[name].dtype in PLAIN_FLOATS
        and not (is_mask_name(name) or architecture.may_be_surplus(name))
    ]
    if unexpected:
        raise InputError(
            f"{model.label} has weights with no place in {architecture.name}:{listed(unexpected)}\n"
            "Check the base. If training added a head, save the trained config.json, "
            "with its `architectures`, beside the checkpoint."
        )
