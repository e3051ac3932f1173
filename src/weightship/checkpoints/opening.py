"""Opens the inputs of a run: the picked checkpoint, its base and its adapters.

Each input is checked for signs of being half-written, and each file in its folder is accounted for.
A checkpoint with no tokenizer gets the one that training saved in a folder nearby. All of this is
quick, and imports no torch.
"""

import glob
from collections.abc import Iterable, Mapping
from dataclasses import replace

from weightship.checkpoints.base import open_adapter_config, resolve_named_base
from weightship.checkpoints.checkpoint import (
    NO_WEIGHTS,
    Checkpoint,
    build_checkpoint,
    open_checkpoint,
    open_with_base_names,
    without_wrapper_names,
)
from weightship.checkpoints.files.ignored import IGNORED_BY_RECIPE
from weightship.checkpoints.files.integrity import check_integrity
from weightship.checkpoints.files.inventory import (
    InventoryScope,
    check_included,
    extra_weights_error,
    take_inventory,
)
from weightship.checkpoints.files.known_names import (
    ADAPTER_CONFIG,
    CONFIG,
    TRAINING_CONFIG,
    find_licences,
    is_chat_template,
    is_vocabulary,
    open_auxiliary_files,
)
from weightship.checkpoints.formats import find_weights
from weightship.checkpoints.formats.hugging_face import ADAPTER_FILES, MODEL_FILES
from weightship.checkpoints.formats.weights import Hints
from weightship.checkpoints.inputs import Inputs, Lineage
from weightship.checkpoints.keys import has_lora
from weightship.checkpoints.tokenizer import read_tokens
from weightship.checkpoints.trainers.hf_trainer import TRAINER_STATE, TRAINING_ARGUMENTS
from weightship.checkpoints.training.order import is_same_training
from weightship.checkpoints.training.picking import Pick
from weightship.checkpoints.training.run import TrainingRun, read_training
from weightship.checkpoints.value_heads import resolve_value_head
from weightship.checkpoints.witness_choice import open_witness_beside, will_be_checked
from weightship.errors import InputError
from weightship.recipe.settings import Loading
from weightship.storage.files import File
from weightship.storage.folders import Folder, Location
from weightship.storage.locate import folder_above, locate
from weightship.storage.text import read_json_object, read_text

_TOKENIZER_SUBFOLDERS = ("processor", "tokenizer")
_SIGNS_OF_TRAINING = {"tokenizer_config.json", TRAINER_STATE, TRAINING_ARGUMENTS}


def open_model(picked: Pick, recipe: Loading, lineage: Lineage) -> Inputs:
    """Opens the picked checkpoint with its base, adapters and witness, as the run's `Inputs`.

    Where several checkpoints are averaged, the result describes the newest, and its `averaged`
    holds the inputs of the earlier ones. Raises InputError if an input is missing, is half-written,
    or has a weight file in its folder that cannot be read.
    """
    assert picked.checkpoint is not None
    references = (picked.checkpoint, *picked.averaged)
    newest = _open_one(picked.checkpoint, recipe, lineage)
    earlier = [_open_one(reference, recipe, lineage, newest) for reference in picked.averaged]
    return newest.replace(
        origin=replace(newest.origin, averaged=tuple(each.origin.step for each in earlier)),
        settings=newest.settings.model_copy(update={"checkpoint": references}),
        averaged=tuple(earlier),
        pick_reason=picked.reason,
        ranking=picked.ranking,
    )


def _open_one(
    reference: str, recipe: Loading, lineage: Lineage, newest: Inputs | None = None
) -> Inputs:
    """Opens the checkpoint at `reference` with its base, adapters and witness, as `Inputs`.

    Each model is checked for signs of being half-written, and the other files in its folder are
    classified as copied, ignored or further weights. The checkpoint loses name prefixes such as
    DDP's `module.`, and a value head is renamed or dropped. If it has no tokenizer, it gets any
    that training saved nearby.

    Args:
        newest: If `reference` is an earlier checkpoint of an average, the inputs of the newest one.
    """
    checkpoint = without_wrapper_names(
        open_with_base_names(reference, recipe.state_key, recipe.base)
    )
    check_integrity(checkpoint, recipe.files)
    checkpoint = resolve_value_head(checkpoint, recipe.value_head)
    if checkpoint.weights.is_partial:
        recipe = recipe.model_copy(update={"fill_missing_from_base": True})
    adapter_config = open_adapter_config(checkpoint)
    training, witness = (
        read_training(checkpoint.origin),
        open_witness_beside(checkpoint, recipe.files),
    )
    if witness and newest:
        # Only the newest checkpoint's witness is checked, and it vouches only for its own training.
        is_witnessed = newest.is_witnessed and is_same_training(training.origin, newest.origin)
    else:
        is_witnessed = witness is not None and will_be_checked(witness, checkpoint, recipe)
    base = _open_base(recipe, checkpoint, adapter_config, lineage, training, is_witnessed)
    adapters = [open_checkpoint(adapter.path) for adapter in recipe.lora.adapters]
    for adapter in adapters:
        check_integrity(adapter, recipe.files)
    opened = list(filter(None, (checkpoint, base, *adapters)))

    config = checkpoint.json(CONFIG) or (base.json(CONFIG) if base else None) or {}
    scope = InventoryScope(
        recipe.files, True, config.get("model_type"), [found.label for found in opened]
    )
    checkpoint, *adapters = (
        _with_nearby_tokenizer(take_inventory(found, scope), base or checkpoint, scope)
        for found in (checkpoint, *adapters)
    )
    inputs = Inputs(
        origin=training.origin,
        training=training,
        settings=recipe,
        lineage=lineage,
        checkpoint=checkpoint,
        base=base and take_inventory(base, replace(scope, is_trained=False)),
        adapters=tuple(adapters),
        adapter_config=adapter_config,
        witness=witness,
        is_witnessed=is_witnessed,
    )
    check_included(recipe.files, inputs.by_role().values())
    return inputs


def _open_base(
    recipe: Loading,
    checkpoint: Checkpoint,
    adapter_config: File | None,
    lineage: Lineage,
    training: TrainingRun,
    is_witnessed: bool,
) -> Checkpoint | None:
    """Opens the base model that the recipe or the checkpoint names, or returns None if not needed.

    The base's weights are needed for an adapter, under `fill_missing_from_base`, and for LoRA
    tensors under `lora.merge: false`. Otherwise a base is opened only if the recipe names one or
    the checkpoint has no config.json, and no weights are downloaded from the Hub. Raises InputError
    if a base is needed and none is named, or it cannot be opened.
    """
    needs_weights = (
        checkpoint.is_adapter_alone
        or recipe.fill_missing_from_base
        or (recipe.lora.merge is False and has_lora(checkpoint.weights.tensors))
    )
    if not recipe.base and CONFIG in checkpoint.files and not needs_weights:
        return None
    reference = recipe.base or resolve_named_base(checkpoint, adapter_config)
    if reference is None:
        lacks = "names no base model" if needs_weights else "has no config.json beside it"
        raise InputError(f"{checkpoint.label} {lacks}.\nSet base: to the model's folder or Hub id.")
    if needs_weights:
        reference = lineage.base_at_training(reference, checkpoint, training, is_witnessed)
    try:
        if needs_weights:
            base = open_checkpoint(reference)
            check_integrity(base, recipe.files)
        else:
            location = locate(reference)
            # Only the tensors' names would be used, and they are not worth a download.
            weights = None if location.folder.commit else find_weights(location, Hints())
            base = build_checkpoint(location, weights or NO_WEIGHTS)
    except InputError as error:
        if recipe.base:
            raise
        raise InputError(
            f"{error}\nIt is the base that {checkpoint.label} names; set base: if it has moved."
        ) from error
    if CONFIG not in base.files and CONFIG not in checkpoint.files:
        raise InputError(f"The base {base.label} has no config.json.")
    return base


def _with_nearby_tokenizer(
    checkpoint: Checkpoint, base: Checkpoint, scope: InventoryScope
) -> Checkpoint:
    """Gives a checkpoint that has no tokenizer the one that training saved in a folder nearby.

    It looks in a `processor/` or `tokenizer/` subfolder. For an adapter it also looks in the folder
    above, unless a whole model lies there: PEFT saves a named adapter into a subfolder, and the
    Trainer saves the rest beside that. The chat template, configs and further weight files of the
    folder come too. If there is no such folder, the checkpoint is returned unchanged.

    Args:
        base: The model whose tokenizer the release would otherwise have.

    Raises:
        InputError: If the folder above holds a whole model whose tokenizer is not the base's, so
            that it is unclear which one training used.
    """
    own = checkpoint.location.folder
    if any(map(is_vocabulary, checkpoint.files)):
        return checkpoint
    for name in _TOKENIZER_SUBFOLDERS:
        if name in own.folders and checkpoint.ignored.get(f"{name}/") != IGNORED_BY_RECIPE:
            ignored = {path: why for path, why in checkpoint.ignored.items() if path != f"{name}/"}
            return _with_files_from(
                replace(checkpoint, ignored=ignored), own.subfolder(name), f"{name}/", scope
            )
    above = folder_above(own) if checkpoint.is_adapter_alone else None
    if above is None or not _SIGNS_OF_TRAINING & set(above.files):
        return checkpoint
    if not any(name.startswith(MODEL_FILES) for name in above.files):
        return _with_files_from(checkpoint, above, "../", scope)
    # That model may be the adapter's base, its merged result, or another run's.
    theirs = open_auxiliary_files(above)
    if any(map(is_vocabulary, theirs)) and _tokenizer_identity(theirs) != _tokenizer_identity(
        base.files
    ):
        raise InputError(
            f"{checkpoint.label} has no tokenizer, and the model in the folder above it has "
            f"another than {base.label}.\nCopy the one that it was trained with into its folder."
        )
    return checkpoint


def _with_files_from(
    checkpoint: Checkpoint, folder: Folder, prefix: str, scope: InventoryScope
) -> Checkpoint:
    """Returns the checkpoint with the tokenizer, configs and further weights of `folder` added.

    The checkpoint's own files and chat template take precedence. Raises InputError if `folder`
    holds weights besides an adapter's and the checkpoint has a step number, since those may be from
    another step.

    Args:
        prefix: The path from the checkpoint's folder to `folder`, for reporting ignored files.
    """
    skipped = {ADAPTER_CONFIG, TRAINING_CONFIG, *checkpoint.files, *find_licences(folder)}
    if any(map(is_chat_template, checkpoint.files)):
        skipped |= set(filter(is_chat_template, folder.files))
    files = {
        name: file for name, file in open_auxiliary_files(folder).items() if name not in skipped
    }
    others = {*folder.folders, *ADAPTER_FILES} - _top_level_names(files)
    ignore = (*scope.files.ignore, *map(glob.escape, others))
    nearby = take_inventory(
        replace(checkpoint, location=Location(folder), files=files),
        replace(scope, files=scope.files.model_copy(update={"ignore": ignore})),
    )
    if nearby.extra_weights and checkpoint.origin.step is not None:
        raise extra_weights_error(
            nearby,
            dict.fromkeys(
                nearby.extra_weights, f"may be of another step than {checkpoint.origin.name}"
            ),
            "If they are of this one, move them into its folder.",
        )
    ignored = {
        prefix + path: why for path, why in nearby.ignored.items() if path.rstrip("/") not in others
    }
    return replace(
        checkpoint,
        files={**nearby.files, **checkpoint.files},
        ignored={**checkpoint.ignored, **ignored},
        extra_weights={**checkpoint.extra_weights, **nearby.extra_weights},
    )


def _top_level_names(paths: Iterable[str]) -> set[str]:
    """Returns the first component of each relative path."""
    return {path.partition("/")[0] for path in paths}


def _tokenizer_identity(files: Mapping[str, File]) -> tuple[object, ...]:
    """Returns a tokenizer's ids, EOS token, pad token and chat template, to compare it by."""
    tokens, name = read_tokens(files), "tokenizer_config.json"
    template = read_json_object(files[name]).get("chat_template") if name in files else None
    if "chat_template.jinja" in files:
        template = read_text(files["chat_template.jinja"])
    return tokens.ids, tokens.roles.get("eos_token"), tokens.roles.get("pad_token"), template
