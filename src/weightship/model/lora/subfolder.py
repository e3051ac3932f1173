"""An adapter in the folder of a whole model, or below it, which may be its base or its result."""

import glob
from dataclasses import replace

from weightship.checkpoints.base import first_difference, is_one_folder, open_named
from weightship.checkpoints.checkpoint import Checkpoint
from weightship.checkpoints.files.integrity import check_whole
from weightship.checkpoints.files.inventory import unplaced_error
from weightship.checkpoints.files.known_names import ADAPTER_CONFIG
from weightship.checkpoints.inputs import Inputs
from weightship.checkpoints.named_base import named_base
from weightship.checkpoints.trainers.trainer import all_trainers
from weightship.errors import InputError
from weightship.model.lora.adapter import Adapter
from weightship.model.lora.presence import presence_of
from weightship.model.lora.reading import further_adapter
from weightship.model.lora.restating import with_current_modules
from weightship.model.model import Model
from weightship.recipe.model import FurtherAdapter, Loading
from weightship.storage.folders import Folder


def with_adapter_inside(inputs: Inputs, model: Model) -> Inputs:
    """An adapter in the whole model's folder becomes a further adapter, unless it is merged."""
    recipe, checkpoint = inputs.settings, inputs.checkpoint
    assert checkpoint is not None
    adapters = {
        path: found for path, found in checkpoint.loose.items() if ADAPTER_CONFIG in found.files
    }
    if files := checkpoint.loose.keys() - adapters.keys():
        raise unplaced_error(
            checkpoint,
            dict.fromkeys(sorted(files), "differs from the model's own weights, or adds to them"),
            "To release them, name their file as checkpoint and this folder as base, with "
            "fill_missing_from_base: true. To carry them, list them under files.include.",
        )
    unmerged = {
        path: found for path, found in adapters.items() if _is_yet_to_merge(inputs, path, model)
    }
    if len(unmerged) > 1 or (unmerged and (recipe.lora.merge is False or recipe.lora.adapters)):
        raise unplaced_error(
            checkpoint,
            dict.fromkeys(unmerged, "is an adapter that the model does not have merged"),
            "Name it as checkpoint, or list those to merge under lora.adapters.",
        )
    left = dict.fromkeys(adapters.keys() - unmerged.keys(), "merged already")
    inputs = inputs.replace(
        checkpoint=replace(checkpoint, loose={}, left={**checkpoint.left, **left})
    )
    if not unmerged:
        return inputs
    (found,) = unmerged.values()
    check_whole(found, recipe.files)
    lora = recipe.lora.model_copy(update={"adapters": (FurtherAdapter(path=found.label),)})
    return inputs.replace(settings=recipe.model_copy(update={"lora": lora}), adapters=(found,))


def check_not_merged(recipe: Loading, inputs: Inputs, adapter: Adapter, base: Model) -> None:
    """A merged model may be named as the base, or have been saved around or over the true one."""
    checkpoint = inputs.checkpoint
    assert checkpoint and inputs.base
    merged = f"The weights of {base.label} have the update of {adapter.label} in them already."
    named = _trained_on(checkpoint, inputs) if recipe.base else None
    if named and not is_one_folder(named, inputs.base) and first_difference(named, inputs.base):
        if presence_of(adapter, base, replace(base, tensors=named.weights.tensors)).is_about(1):
            raise InputError(f"{merged}\nRemove base, or name that model as checkpoint.")
        return
    is_named_path = not recipe.base and not inputs.base.commit
    is_rewritten = is_named_path and inputs.base.origin.written_at > checkpoint.origin.written_at
    is_in_doubt = is_rewritten or adapter.label.startswith(f"{base.label}/")
    folder = inputs.base.location.folder
    if checkpoint.location.folder.label == folder.label and _is_marked_as_merged(folder):
        raise InputError(f"{merged}\nName that folder as checkpoint, and remove base.")
    if is_in_doubt and not recipe.allow_other_base and presence_of(adapter, base).is_about(1):
        raise InputError(
            f"{merged}\nSet base: to the model that it was trained on, or name this one as "
            "checkpoint."
        )


def _is_marked_as_merged(folder: Folder) -> bool:
    """Tells whether the folder is of a trainer that always merges the adapter into the model."""
    return any(each.merged_marker in folder.files for each in all_trainers())


def _trained_on(adapter: Checkpoint, inputs: Inputs) -> Checkpoint | None:
    try:
        reference = named_base(adapter, adapter.files.get(ADAPTER_CONFIG))
    except InputError:
        return None
    return open_named(reference, adapter, inputs) if reference else None


def _is_yet_to_merge(inputs: Inputs, path: str, model: Model) -> bool:
    """For an adapter beside a whole model. Raises where the tensors do not tell."""
    recipe, checkpoint = inputs.settings, inputs.checkpoint
    assert checkpoint is not None
    found = checkpoint.loose[path]
    adapter, _ = with_current_modules(further_adapter(recipe, found, 1, model), model, recipe.lora)
    base = open_named(recipe.base, found, inputs) if recipe.base else None
    base = base or _trained_on(found, inputs)
    is_its_base = base is not None and is_one_folder(base, checkpoint)
    if base and not is_its_base:
        if not first_difference(base, checkpoint):
            return True
        if presence_of(adapter, model, replace(model, tensors=base.weights.tensors)).is_about(1):
            return False
    if _is_marked_as_merged(checkpoint.location.folder):
        return False
    if base and not is_its_base:
        raise InputError(
            f"{checkpoint.label} holds a model and the adapter {path}, but the model is neither "
            f"{base.label} nor that with the adapter merged.\nTo release the model alone, set "
            f'files.ignore: ["{glob.escape(path.rstrip("/"))}"]. To release the adapter on its '
            "base, move it into a folder of its own, and name that."
        )
    if is_its_base or any(path == each.unmerged_adapter for each in all_trainers()):
        presence = presence_of(adapter, model)
        if presence.is_about(0) or (recipe.base and not presence.is_about(1)):
            return True
    raise InputError(
        f"{checkpoint.label} holds a model and the adapter {path}, and nothing at hand says "
        "whether that is merged.\nSet base: to the model that the adapter was trained on."
    )
