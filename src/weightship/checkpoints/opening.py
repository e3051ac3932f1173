"""Opens the checkpoint, its base and its adapters. Quick, and imports no torch."""

from dataclasses import replace

from weightship.checkpoints.checkpoint import NO_WEIGHTS, Checkpoint, checkpoint_at, open_checkpoint
from weightship.checkpoints.files.integrity import check_whole
from weightship.checkpoints.files.inventory import Scope, check_included, take_inventory
from weightship.checkpoints.files.known_names import CONFIG
from weightship.checkpoints.formats import find_weights
from weightship.checkpoints.formats.weights import Hints
from weightship.checkpoints.inputs import Inputs, Lineage
from weightship.checkpoints.keys import has_lora
from weightship.checkpoints.named_base import named_base, open_adapter_config
from weightship.checkpoints.selection import open_beside_base, unwrapped
from weightship.checkpoints.tokenizer_elsewhere import with_tokenizer_from_elsewhere
from weightship.checkpoints.trainers.value_heads import with_value_head_placed
from weightship.checkpoints.training.order import is_same_training
from weightship.checkpoints.training.picking import Pick
from weightship.checkpoints.training.run import TrainingRun, read_training
from weightship.checkpoints.witness_choice import will_be_checked, witness_beside
from weightship.errors import InputError
from weightship.recipe.model import Loading
from weightship.storage.files import File
from weightship.storage.locate import locate


def open_model(picked: Pick, recipe: Loading, lineage: Lineage) -> Inputs:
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
    """Opens one checkpoint's inputs. An earlier one of an average is given those of the newest."""
    checkpoint = unwrapped(open_beside_base(reference, recipe.state_key, recipe.base))
    check_whole(checkpoint, recipe.files)
    checkpoint = with_value_head_placed(checkpoint, recipe.value_head)
    if checkpoint.weights.is_partial:
        recipe = recipe.model_copy(update={"fill_missing_from_base": True})
    adapter_config = open_adapter_config(checkpoint)
    training, witness = read_training(checkpoint.origin), witness_beside(checkpoint, recipe.files)
    if witness and newest:  # Only the newest's witness is checked. It speaks for its own training.
        is_witnessed = newest.is_witnessed and is_same_training(training.origin, newest.origin)
    else:
        is_witnessed = witness is not None and will_be_checked(witness, checkpoint, recipe)
    base = _open_base(recipe, checkpoint, adapter_config, lineage, training, is_witnessed)
    adapters = [open_checkpoint(adapter.path) for adapter in recipe.lora.adapters]
    for adapter in adapters:
        check_whole(adapter, recipe.files)
    opened = list(filter(None, (checkpoint, base, *adapters)))

    config = checkpoint.json(CONFIG) or (base.json(CONFIG) if base else None) or {}
    scope = Scope(recipe.files, True, config.get("model_type"), [found.label for found in opened])
    checkpoint, *adapters = (
        with_tokenizer_from_elsewhere(take_inventory(found, scope), base or checkpoint, scope)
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
    needs_weights = (
        checkpoint.is_adapter_alone
        or recipe.fill_missing_from_base
        or (recipe.lora.merge is False and has_lora(checkpoint.weights.tensors))
    )
    if not recipe.base and CONFIG in checkpoint.files and not needs_weights:
        return None
    reference = recipe.base or named_base(checkpoint, adapter_config)
    if reference is None:
        lacks = "names no base model" if needs_weights else "has no config.json beside it"
        raise InputError(f"{checkpoint.label} {lacks}.\nSet base: to the model's folder or Hub id.")
    if needs_weights:
        reference = lineage.base_at_training(reference, checkpoint, training, is_witnessed)
    try:
        if needs_weights:
            base = open_checkpoint(reference)
            check_whole(base, recipe.files)
        else:
            location = locate(reference)
            # Only the names would be used, and they are not worth a download.
            weights = None if location.folder.commit else find_weights(location, Hints())
            base = checkpoint_at(location, weights or NO_WEIGHTS)
    except InputError as error:
        if recipe.base:
            raise
        raise InputError(
            f"{error}\nIt is the base that {checkpoint.label} names; set base: if it has moved."
        ) from error
    if CONFIG not in base.files and CONFIG not in checkpoint.files:
        raise InputError(f"The base {base.label} has no config.json.")
    return base
