"""Puts a checkpoint, its base and its adapters together as the model that was trained."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace

from weightship.changes import Change, action, remark
from weightship.checkpoints import keys
from weightship.checkpoints.files.copies import without_copies
from weightship.checkpoints.files.known_names import CARD, CONFIG, is_vocabulary
from weightship.checkpoints.formats.hugging_face import MODEL_FILES
from weightship.checkpoints.inputs import Inputs
from weightship.checkpoints.training_config import release_dtype
from weightship.errors import InputError, listed
from weightship.model import assembly
from weightship.model.architecture import (
    architecture_of,
    check_generation_config,
    without_fsdp_class,
)
from weightship.model.files import check_custom_code, overlay, with_one_chat_template
from weightship.model.labels import with_trained_labels
from weightship.model.layout import renamed_to, runtime_name
from weightship.model.lora.fitting import fitted_to_adapter, serving_dtypes
from weightship.model.lora.loose import with_loose_tensors
from weightship.model.lora.own_adapter import own_adapter
from weightship.model.lora.reading import adapter_tensors, further_adapter
from weightship.model.lora.restating import restated
from weightship.model.lora.subfolder import check_not_merged, with_adapter_inside
from weightship.model.model import Model
from weightship.model.plan import Adapted, Plan
from weightship.model.private_settings import without_private_settings
from weightship.model.reward import as_classifier, scoring_as_trained
from weightship.model.runtime import check_structure, with_runtime_tensors
from weightship.model.settings import with_config, with_generation, with_trainer_settings
from weightship.model.vocab_size import vocab_size
from weightship.model.vocabulary.trained import files_of_further_adapter, with_trained_roles
from weightship.model.witnessed import with_base_as_trained
from weightship.model.witnessed_settings import with_witnessed_settings
from weightship.progress import counted
from weightship.recipe.model import Loading
from weightship.tensors.lazy import Tensor
from weightship.tensors.views import cast


def first_plan(inputs: Inputs, serving_dtype: str) -> Plan:
    inputs = without_copies(inputs)
    recipe, checkpoint = inputs.settings, inputs.checkpoint
    assert checkpoint is not None
    changes: list[Change] = []
    shell = without_fsdp_class(_shell(recipe, inputs), changes)
    if checkpoint.reward_bias is not None:
        shell = as_classifier(shell, recipe)
    configured, rope = with_trainer_settings(with_config(shell, recipe.config), recipe, inputs)

    if checkpoint.is_adapter_alone:
        base = base_model(inputs, configured, changes)
        lora = adapter_tensors(checkpoint, base)
    else:
        base, lora = _whole_model(recipe, inputs, configured, changes)
    adapters = [own_adapter(recipe, inputs, lora)] if lora else []
    if checkpoint.is_adapter_alone:
        adapters = [restated(adapters[0], base, recipe.lora, changes)]
        fitted = fitted_to_adapter(base, adapters[0])
        check_not_merged(recipe, inputs, adapters[0], fitted)
        adapters = [with_loose_tensors(recipe, checkpoint, adapters[0], fitted)]
    for further, found in zip(recipe.lora.adapters, inputs.adapters, strict=True):
        adapter = further_adapter(recipe, found, further.weight, base)
        adapter = restated(adapter, base, recipe.lora, changes)
        adapters.append(with_loose_tensors(recipe, found, adapter, base))
    if not checkpoint.is_adapter_alone and checkpoint.loose:
        return first_plan(with_adapter_inside(inputs, base), serving_dtype)

    source = functools.reduce(fitted_to_adapter, adapters, base)
    check_structure(source)
    source = with_runtime_tensors(source, {})
    source = with_base_as_trained(source, inputs, changes)
    _check_tokenizer_came_along(inputs, base, source)
    source, roles = with_trained_roles(source, inputs.base)
    source = with_trained_labels(recipe, inputs, source, adapters)
    source = with_witnessed_settings(source, inputs, changes)
    if checkpoint.reward_bias is not None:
        source = scoring_as_trained(source, checkpoint.reward_bias, changes)
    # Again, for the recipe outranks what was inferred meanwhile.
    source = with_generation(with_config(source, recipe.config), recipe.generation)
    check_generation_config(source)
    changes += [*rope, *_differences(configured, source), *roles]
    for key, settings in (("config", recipe.config), ("generation", recipe.generation)):
        if settings:
            changes.append(
                action(
                    "Set", "set", f"the recipe's {key}: {', '.join(f'`{k}`' for k in settings)}."
                )
            )

    dtype = release_dtype(serving_dtype, checkpoint)
    # Gaps filled from the base mean a release in the base's dtypes.
    like = base_model(inputs, shell, []) if recipe.fill_missing_from_base else base
    usual = serving_dtypes(source, like)
    release = source if dtype else _each_in(source, usual)
    release = without_private_settings(assembly.in_dtype(release, dtype))
    converted = [n for n, t in release.tensors.items() if t.dtype != usual[n]]
    if converted and not (recipe.lora.merge is False and adapters):
        changes.append(
            action("Converted", "convert", f"{counted(len(converted), 'tensor')} to {dtype}.")
        )
    trained = Adapted(source, tuple(adapters), recipe.lora.combine)
    architecture = architecture_of(source).name
    # One witness speaks for them all, so that they share one base.
    earlier = (other.replace(witness=inputs.witness) for other in inputs.averaged)
    averaged = tuple(first_plan(other, serving_dtype) for other in earlier)
    plan = Plan(
        inputs=inputs.replace(averaged=tuple(other.inputs for other in averaged)),
        averaged=averaged,
        source=trained,
        release=trained,
        architecture=architecture,
        dtype=serving_dtype,
    )
    return plan.after(
        Adapted(release, trained.adapters), changes, ((name, "dtype") for name in converted)
    )


def base_model(inputs: Inputs, shell: Model, changes: list[Change]) -> Model:
    """The base's weights with the files of `shell`. Says in `changes` if they were quantised."""
    assert inputs.base is not None
    tensors = keys.strip_wrappers(inputs.base.weights.tensors, inputs.base.label)
    model = replace(shell, label=inputs.base.label, tensors=tensors)
    # A config saved beside a QLoRA describes the base as training saw it, not as it is stored.
    stored_as = (inputs.base.json(CONFIG) or {}).get("quantization_config")
    if model.json().get("quantization_config") != stored_as:
        model = model.patched(CONFIG, lambda config: config.update(quantization_config=stored_as))
        changes.append(remark(f"Training saw the base quantised otherwise than {model.label} is."))
    return _plain(model, changes)


def _shell(recipe: Loading, inputs: Inputs) -> Model:
    """The model's files, with no tensors yet."""
    checkpoint = inputs.checkpoint
    assert checkpoint is not None
    files = overlay(overlay({}, inputs.base.files if inputs.base else {}), checkpoint.files)
    is_trained = any(map(is_vocabulary, checkpoint.files))
    for found in inputs.adapters:
        files = overlay(files, files_of_further_adapter(found, files, is_trained=is_trained))
    for found in (checkpoint, *inputs.adapters):
        if CARD in found.files:  # Only files.include puts it there.
            files[CARD] = found.files[CARD]
    shell = with_one_chat_template(Model(checkpoint.label, {}, files, recipe.trust_remote_code))
    check_custom_code(shell)
    return shell


def _plain(model: Model, changes: list[Change]) -> Model:
    model, scheme = assembly.dequantised(model)
    if scheme:
        changes.append(
            action(
                "Dequantised",
                "dequantise",
                f"{model.label} from {scheme}; the behaviour check uses those dequantised weights.",
            )
        )
    return model


def _whole_model(
    recipe: Loading, inputs: Inputs, shell: Model, changes: list[Change]
) -> tuple[Model, dict[str, Tensor]]:
    """The checkpoint's own model, and the LoRA tensors that were among its weights."""
    checkpoint = inputs.checkpoint
    assert checkpoint is not None
    tensors, lora = keys.split_peft_model(checkpoint.weights.tensors, checkpoint.label)
    model = _plain(replace(shell, tensors=tensors), changes)
    architecture = architecture_of(model)
    is_saved_model = CONFIG in checkpoint.files and any(
        file.name.startswith(MODEL_FILES) for file in checkpoint.weights.files
    )

    def recognise(name: str) -> float:
        if name in architecture.shapes or renamed_to(architecture, name):
            return 1
        # transformers forgives a surplus `model.`, but in a state dict that is the trainer's.
        return bool(runtime_name(architecture, name)) * (1 if is_saved_model else 0.75)

    prefix = keys.find_prefix(list(model.tensors), recognise, checkpoint.label)
    outside = [name for name in model.tensors if not name.startswith(prefix)]
    if layers := [name for name in outside if len(model.tensors[name].shape) > 1]:
        raise InputError(
            f"{checkpoint.label} has layers outside the {architecture.name} under `{prefix}`:"
            f"{listed(layers)}\nTo release that model alone, set state_key: "
            f"{prefix.removesuffix(keys.PEFT_PREFIX).rstrip('.')}. If they are its head, save the "
            "trained model's config.json, with its `architectures`, beside the checkpoint."
        )
    if outside:
        changes.append(
            action(
                "Left",
                "leave",
                f"out {counted(len(outside), 'tensor')} outside the model's prefix "
                f"`{prefix}`, such as `{outside[0]}`.",
            )
        )
    model = replace(model, tensors=keys.under(prefix, model.tensors))
    lora = keys.under("" if prefix == keys.PEFT_PREFIX else prefix, lora)

    if is_saved_model and not recipe.fill_missing_from_base:
        return model, lora
    base = inputs.base.weights.tensors if inputs.base else {}
    if inputs.base and base and recipe.fill_missing_from_base:
        base = base_model(inputs, shell, changes).tensors
    elif inputs.base and (inputs.base.json(CONFIG) or {}).get("quantization_config"):
        base = {}
    model, filled = assembly.under_base_names(
        model,
        base,
        is_state_dict=checkpoint.weights.format not in ("safetensors", "hct"),
        fill=recipe.fill_missing_from_base,
    )
    if filled:
        changes.append(
            action(
                "Took",
                "take",
                f"{counted(len(filled), 'tensor')} that the checkpoint lacks from the base.",
            )
        )
    return model, lora


def _check_tokenizer_came_along(inputs: Inputs, base: Model, source: Model) -> None:
    before, after = vocab_size(base) or 0, vocab_size(source) or 0
    trained = list(filter(None, (inputs.checkpoint, *inputs.adapters)))
    has_tokenizer = any(is_vocabulary(name) for found in trained for name in found.files)
    if after > before and not has_tokenizer and any(map(is_vocabulary, source.files)):
        raise InputError(
            f"The adapter grew the vocabulary from {before} to {after} rows, but has no tokenizer "
            f"to say what they mean.\nSave the training tokenizer into {trained[-1].label}."
        )


def _each_in(model: Model, dtypes: Mapping[str, str]) -> Model:
    return replace(model, tensors={n: cast(t, dtypes[n]) for n, t in model.tensors.items()})


def _differences(shell: Model, source: Model) -> Iterator[Change]:
    before, after = shell.json(), source.json()
    if before.get("architectures") != after.get("architectures"):
        yield action(
            "Set", "set", f"the architecture to {after['architectures'][0]}, which was trained."
        )
    labels = after.get("id2label") or {}
    if labels != before.get("id2label") and labels.get("0") == "LABEL_0":
        yield (
            action(
                "Numbered",
                "number",
                f"the {len(after['id2label'])} labels of the trained head, whose names no "
                "file records; config.id2label gives them.",
            )
        )
    if before.get("tie_word_embeddings") != after.get("tie_word_embeddings"):
        yield action(
            "Untied", "untie", "the embeddings, because the checkpoint's head differs from them."
        )
    if before.get("vocab_size") != after.get("vocab_size"):
        yield action("Set", "set", f"vocab_size to the trained {after['vocab_size']}.")
