"""Puts a checkpoint, its base and its adapters together as the model that was trained.

`plan_as_trained` is the entry point. Read on at `_plan_checkpoint`, which calls the stages in the
order in which they stand in this file.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from weightship.changes import Change, action
from weightship.checkpoints.files.known_names import CARD, CONFIG, is_vocabulary
from weightship.checkpoints.files.usage import drop_duplicate_weights
from weightship.checkpoints.inputs import Inputs
from weightship.checkpoints.training_settings import release_dtype
from weightship.errors import InputError
from weightship.model.architecture import (
    architecture_of,
    check_generation_config,
    without_fsdp_prefix,
)
from weightship.model.assembly import base_model, in_dtype, serving_dtypes, whole_model
from weightship.model.classifier import as_classifier, with_reward_scoring, with_trained_labels
from weightship.model.custom_code import without_absent_code
from weightship.model.files import files_of_further_adapter, overlay
from weightship.model.lora.adapter import Adapter
from weightship.model.lora.already_merged import check_not_merged, with_adapters_in_folder_resolved
from weightship.model.lora.extra_weights import with_extra_weights
from weightship.model.lora.fitting import fitted_to_adapter, with_current_modules
from weightship.model.lora.methods import check_no_other_method
from weightship.model.lora.reading import own_adapter, read_adapter_tensors, read_further_adapter
from weightship.model.lora.resizing import with_unsaved_rows
from weightship.model.model import Model
from weightship.model.overrides import with_config, with_generation, with_trainer_settings
from weightship.model.plan import CONVERTED, Adapted, Plan
from weightship.model.private_settings import without_private_settings
from weightship.model.runtime_tensors import TIE_FLAG, check_structure, with_runtime_tensors
from weightship.model.vocab_size import vocab_size
from weightship.model.vocabulary.chat_template import with_one_chat_template
from weightship.model.vocabulary.special_tokens import with_trained_roles
from weightship.model.witnessed import with_trained_quantisation, with_witnessed_settings
from weightship.progress import counted
from weightship.recipe.settings import Loading
from weightship.storage.text import as_plain_utf8
from weightship.tensors.views import cast


def plan_as_trained(inputs: Inputs, serving_dtype: str) -> Plan:
    """Returns the first plan of a release: the model as trained, with its adapters unmerged.

    Each earlier checkpoint of an average gets a plan of its own, in `Plan.averaged`.

    Args:
        serving_dtype: The recipe's `serving.dtype`, which may be "keep".

    Raises:
        InputError: The inputs do not make up one complete model.
    """
    newest = _plan_checkpoint(inputs, serving_dtype)
    # All use the newest checkpoint's witness, so that their bases are quantised alike.
    averaged = tuple(
        _plan_checkpoint(earlier.replace(witness=inputs.witness), serving_dtype)
        for earlier in inputs.averaged
    )
    inputs = newest.inputs.replace(averaged=tuple(plan.inputs for plan in averaged))
    return newest.replace(inputs=inputs, averaged=averaged)


def _plan_checkpoint(inputs: Inputs, serving_dtype: str) -> Plan:
    """Returns the first plan for one checkpoint: the model as trained, with adapters unmerged.

    It chooses the config and tokenizer files, reads the weights lazily, applies the settings of
    training and of the recipe, and casts the release to `serving_dtype`.
    """
    inputs = _with_extra_weights_resolved(inputs)

    skeleton, file_changes = _skeleton(inputs)
    configured, argument_changes = _with_config_overrides(skeleton, inputs)

    loaded, weight_changes = _read_weights_and_adapters(configured, inputs)
    model, fitting_changes = _fitted_to_training(loaded, inputs)

    model, tokenizer_changes = with_trained_roles(model, inputs.base)
    model, training_changes = _with_inferred_settings(model, loaded.adapters, inputs)
    model, recipe_changes = _with_recipe_settings(model, inputs.settings)

    trained = replace(loaded, model=model)
    plan = Plan(
        inputs=inputs,
        source=trained,
        release=trained,
        architecture=architecture_of(model).name,
        dtype=serving_dtype,
        changes=(
            *file_changes,
            *weight_changes,
            *fitting_changes,
            *training_changes,
            *argument_changes,
            *_config_changes(configured, model),
            *tokenizer_changes,
            *recipe_changes,
        ),
    )
    # Gaps filled from the base mean a release in the base's dtypes.
    is_filled = inputs.settings.fill_missing_from_base
    return _cast_and_scrub_release(
        plan, base_model(skeleton, inputs)[0] if is_filled else loaded.model
    )


def _with_extra_weights_resolved(inputs: Inputs) -> Inputs:
    """Returns `inputs` with duplicate weight files ignored, and any stray adapter ignored or used.

    A stray adapter is one that lies in the folder of a full model. It is ignored if the model has
    it merged already, and treated as an entry of `lora.adapters` if not. The model is assembled
    here only so that its weights can show which. InputError is raised if that stays unclear.
    """
    inputs = drop_duplicate_weights(inputs)
    assert inputs.checkpoint is not None
    if inputs.checkpoint.is_adapter_alone or not inputs.checkpoint.extra_weights:
        return inputs
    skeleton, _ = _skeleton(inputs)
    configured, _ = _with_config_overrides(skeleton, inputs)
    loaded, _ = _read_weights_and_adapters(configured, inputs)
    return drop_duplicate_weights(with_adapters_in_folder_resolved(inputs, loaded.model))


def _skeleton(inputs: Inputs) -> tuple[Model, list[Change]]:
    """Returns a `Model` with the checkpoint's files but no tensors yet, and changes to report.

    The files are laid over the base's. The class in the config is corrected: it loses any `FSDP`
    prefix, and a reward model becomes a sequence classifier. InputError is raised if custom code is
    incomplete.
    """
    assert inputs.checkpoint is not None
    skeleton, code_changes = without_absent_code(_files_alone(inputs))
    skeleton, name_changes = without_fsdp_prefix(skeleton)
    if inputs.checkpoint.reward_bias is not None:
        skeleton = as_classifier(skeleton, inputs.settings)
    return skeleton, [*code_changes, *name_changes]


def _files_alone(inputs: Inputs) -> Model:
    """Returns a model with files only: the base's, overlaid by the checkpoint's and the adapters'.

    Raises:
        InputError: A file is unreadable, or tokenizers conflict.
    """
    checkpoint = inputs.checkpoint
    assert checkpoint is not None
    files = overlay(overlay({}, inputs.base.files if inputs.base else {}), checkpoint.files)
    is_trained = any(map(is_vocabulary, checkpoint.files))
    for found in inputs.adapters:
        files = overlay(files, files_of_further_adapter(found, files, is_trained=is_trained))
    for found in (checkpoint, *inputs.adapters):
        if CARD in found.files:  # Only files.include puts it there.
            files[CARD] = found.files[CARD]
    model = Model(checkpoint.label, {}, files, inputs.settings.trust_remote_code)
    return with_one_chat_template(model)


def _with_config_overrides(skeleton: Model, inputs: Inputs) -> tuple[Model, list[Change]]:
    """Applies the recipe's `config`, then the RoPE settings and `problem_type` that training saved.

    Both are written into the config.json of `skeleton`, a model with files but no tensors yet. This
    comes before the weights are read, because they must fit the resulting config. Returns the model
    and the changes to report.
    """
    recipe = inputs.settings
    return with_trainer_settings(with_config(skeleton, recipe.config), recipe, inputs)


def _read_weights_and_adapters(skeleton: Model, inputs: Inputs) -> tuple[Adapted, list[Change]]:
    """Reads the model's weights, dequantised, and its adapters, unmerged, as lazy tensors.

    The checkpoint's own adapter comes first, then those of `lora.adapters` in their order.

    Args:
        skeleton: A model that has its config and other files, but no tensors yet.

    Returns:
        The model with its adapters, and the changes to report.
    """
    recipe, checkpoint = inputs.settings, inputs.checkpoint
    assert checkpoint is not None
    read = _read_adapter_checkpoint if checkpoint.is_adapter_alone else _read_full_checkpoint
    own, changes = read(skeleton, inputs)
    adapters = list(own.adapters)
    for entry, found in zip(recipe.lora.adapters, inputs.adapters, strict=True):
        adapter = read_further_adapter(recipe, found, entry.weight, own.model)
        adapter, module_changes = with_current_modules(adapter, own.model)
        adapters.append(with_extra_weights(recipe, found, adapter, own.model))
        changes += module_changes
    return Adapted(own.model, tuple(adapters), recipe.lora.combine), changes


def _read_adapter_checkpoint(skeleton: Model, inputs: Inputs) -> tuple[Adapted, list[Change]]:
    """Reads a checkpoint that holds only an adapter, and pairs it with the base's weights.

    Args:
        skeleton: A model that has its config and other files, but no tensors yet.

    Returns:
        The base with the adapter unmerged, and the changes to report.

    Raises:
        InputError: The adapter cannot be read, or the base has it merged already.
    """
    recipe, checkpoint = inputs.settings, inputs.checkpoint
    assert checkpoint is not None
    base, base_changes = base_model(skeleton, inputs)
    adapter = own_adapter(recipe, inputs, read_adapter_tensors(checkpoint, base))
    adapter, module_changes = with_current_modules(adapter, base)
    fitted = fitted_to_adapter(base, adapter)
    check_not_merged(recipe, inputs, adapter, fitted)
    adapter = with_extra_weights(recipe, checkpoint, adapter, fitted)
    return Adapted(base, (adapter,)), [*base_changes, *module_changes]


def _read_full_checkpoint(skeleton: Model, inputs: Inputs) -> tuple[Adapted, list[Change]]:
    """Reads a checkpoint that holds a whole model's weights, and splits off any LoRA among them.

    Args:
        skeleton: A model that has its config and other files, but no tensors yet.

    Returns:
        The model with its weights, dequantised if need be, paired with the LoRA as an unmerged
        adapter if there is one; and the changes to report.
    """
    assert inputs.checkpoint is not None
    check_no_other_method(inputs.checkpoint.weights.tensors, inputs.checkpoint.label)
    model, lora, changes = whole_model(skeleton, inputs)
    return Adapted(model, (own_adapter(inputs.settings, inputs, lora),) if lora else ()), changes


def _fitted_to_training(loaded: Adapted, inputs: Inputs) -> tuple[Model, list[Change]]:
    """Makes `loaded.model` match the model that its adapters were trained on.

    It gets the class, the number of labels and the vocabulary size of training, and for a QLoRA the
    quantised values that the witness recorded. Tied weights that differ are untied. Returns the
    model and the changes to report.

    Raises:
        InputError: A tensor is missing or has the wrong shape, or an adapter grew the vocabulary
            and saved no tokenizer.
    """
    model = functools.reduce(fitted_to_adapter, loaded.adapters, loaded.model)
    assert inputs.checkpoint is not None
    may_fill = inputs.settings.fill_missing_from_base
    old = _stored_vocab_size(loaded.model, inputs)
    model, row_changes = with_unsaved_rows(model, loaded.adapters, old, may_fill=may_fill)
    check_structure(model, can_fill=not (inputs.checkpoint.is_adapter_alone or may_fill))
    model = with_runtime_tensors(model, {})  # Stores tied tensors once, or unties them.
    model, changes = with_trained_quantisation(model, inputs)
    _check_new_rows_have_tokenizer(loaded.model, model, inputs)
    return model, [*row_changes, *changes]


def _stored_vocab_size(stored: Model, inputs: Inputs) -> int:
    """Returns the vocabulary's size by the config beside the weights, and not by training's."""
    checkpoint, base = inputs.checkpoint, inputs.base
    assert checkpoint is not None
    if checkpoint.is_adapter_alone and base and CONFIG in checkpoint.files.keys() & base.files:
        stored = replace(stored, files={**stored.files, CONFIG: as_plain_utf8(base.files[CONFIG])})
    return vocab_size(stored) or 0


def _check_new_rows_have_tokenizer(stored: Model, fitted: Model, inputs: Inputs) -> None:
    """Raises InputError if an adapter grew the vocabulary, and the only tokenizer is the base's.

    Args:
        stored: The model as its files hold it.
        fitted: The same model with the vocabulary size that its adapters were trained with.
    """
    before, after = vocab_size(stored) or 0, vocab_size(fitted) or 0
    trained = list(filter(None, (inputs.checkpoint, *inputs.adapters)))
    has_tokenizer = any(is_vocabulary(name) for found in trained for name in found.files)
    if after > before and not has_tokenizer and any(map(is_vocabulary, fitted.files)):
        raise InputError(
            f"The adapter grew the vocabulary from {before} to {after} rows, but has no tokenizer "
            f"to say what they mean.\nSave the training tokenizer into {trained[-1].label}."
        )


def _with_inferred_settings(
    model: Model, adapters: Sequence[Adapter], inputs: Inputs
) -> tuple[Model, list[Change]]:
    """Fills in the settings that training used but did not write into a config file.

    The label names of a retrained head are reset, settings such as stop tokens are taken from the
    witness, and a reward model gets its padding id and score offset. Returns the model and the
    changes to report.
    """
    assert inputs.checkpoint is not None
    model = with_trained_labels(inputs.settings, inputs, model, adapters)
    model, changes = with_witnessed_settings(model, inputs)
    if inputs.checkpoint.reward_bias is not None:
        model, scoring_changes = with_reward_scoring(model, inputs.checkpoint.reward_bias)
        changes += scoring_changes
    return model, changes


def _with_recipe_settings(model: Model, recipe: Loading) -> tuple[Model, list[Change]]:
    """Writes the recipe's `config` and `generation` sections into the model's config files.

    This comes last, so that the recipe overrides whatever was inferred from training. Returns the
    model, and for each section that is not empty a change that lists its keys.
    """
    model = with_generation(with_config(model, recipe.config), recipe.generation)
    check_generation_config(model)
    return model, [
        action("Set", "set", f"the recipe's {section}: {', '.join(f'`{k}`' for k in settings)}.")
        for section, settings in (("config", recipe.config), ("generation", recipe.generation))
        if settings
    ]


def _config_changes(configured: Model, trained: Model) -> Iterator[Change]:
    """Yields changes that report how config.json was adjusted to fit the trained weights.

    The top-level keys `architectures`, `id2label`, `tie_word_embeddings` and `vocab_size` are
    compared. Labels are reported only if they were reset to `LABEL_0` and so on.

    Args:
        configured: The model before it had any weights.
        trained: The same model once its weights and all settings are in.
    """
    before, after = configured.json(), trained.json()
    if before.get("architectures") != after.get("architectures"):
        yield action(
            "Set", "set", f"the architecture to {after['architectures'][0]}, which was trained."
        )
    labels = after.get("id2label") or {}
    if labels != before.get("id2label") and labels.get("0") == "LABEL_0":
        yield action(
            "Numbered",
            "number",
            f"the {len(labels)} labels of the trained head, whose names no file records; "
            "config.id2label gives them.",
        )
    if before.get(TIE_FLAG) != after.get(TIE_FLAG):
        yield action(
            "Untied", "untie", "the embeddings, because the checkpoint's head differs from them."
        )
    if before.get("vocab_size") != after.get("vocab_size"):
        yield action("Set", "set", f"vocab_size to the trained {after['vocab_size']}.")


def _cast_and_scrub_release(plan: Plan, stored: Model) -> Plan:
    """Sets the plan's release to the trained model, cast to its serving dtype.

    Credentials and local paths are also removed from the release's config files.

    The dtype is the recipe's `serving.dtype`, or for "keep" the precision that the trainer's config
    records. If neither gives one, each 16- or 32-bit float tensor takes the dtype of the tensor of
    the same name in `stored`. One that `stored` lacks, such as a new head, takes the dtype that
    most of `stored`'s weights have.

    Args:
        stored: The model whose dtypes to follow: as it was read from the weight files, or the base
            if the recipe sets `fill_missing_from_base`.
    """
    assert plan.inputs.checkpoint is not None
    model, adapters = plan.source.model, plan.source.adapters
    dtype = release_dtype(plan.dtype, plan.inputs.checkpoint)
    usual = serving_dtypes(model, stored)
    if not dtype:
        model = replace(model, tensors={n: cast(t, usual[n]) for n, t in model.tensors.items()})
    model = without_private_settings(in_dtype(model, dtype))
    converted = [name for name, tensor in model.tensors.items() if tensor.dtype != usual[name]]
    changes = []
    # The release of an unmerged adapter holds none of the model's tensors.
    if converted and not (plan.inputs.settings.lora.merge is False and adapters):
        count = counted(len(converted), "tensor")
        changes.append(action("Converted", "convert", f"{count} to {dtype}."))
    return plan.after(Adapted(model, adapters), changes, ((name, CONVERTED) for name in converted))
