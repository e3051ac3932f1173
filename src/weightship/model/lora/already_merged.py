"""Decides whether a model's weights have an adapter merged in already.

A model that lies in one folder with an adapter may be the adapter's base or the result of its
merge, and a merged model may be named as a base by mistake. Merging twice, or not at all, gives a
wrong model that loads without complaint. Where no file tells, the weights are sampled.
"""

import glob
import math
from dataclasses import dataclass, replace

from weightship.checkpoints.base import (
    find_difference,
    has_same_weight_files,
    open_named_base,
    resolve_named_base,
)
from weightship.checkpoints.checkpoint import Checkpoint
from weightship.checkpoints.files.integrity import check_integrity
from weightship.checkpoints.files.inventory import extra_weights_error
from weightship.checkpoints.files.known_names import ADAPTER_CONFIG
from weightship.checkpoints.inputs import Inputs
from weightship.checkpoints.trainers.trainer import all_trainers
from weightship.errors import InputError
from weightship.model.architecture import architecture_of
from weightship.model.lora import peft_layers
from weightship.model.lora.adapter import Adapter
from weightship.model.lora.edits import Layers
from weightship.model.lora.fitting import with_current_modules
from weightship.model.lora.reading import read_further_adapter
from weightship.model.lora.variants import plain
from weightship.model.model import Model
from weightship.model.runtime_tensors import runtime_tensors
from weightship.recipe.settings import FurtherAdapter, Loading
from weightship.storage.folders import Folder
from weightship.tensors.compare import names_to_sample, sample
from weightship.tensors.dtypes import PLAIN_FLOATS

# How far an estimate may lie below and above a whole number of merges. More is allowed above,
# because training leans towards the weights: an unmerged LoRA on SmolLM2 was estimated at 0.28.
_MARGIN_BELOW, _MARGIN_ABOVE = 0.25, 0.5
# An estimate counts only if one merge amounts to more than this many standard errors.
_STANDARD_ERRORS = 4
# Without the base, the weights themselves are the noise, and it takes more to average them out.
_SLICE_WITHOUT_BASE = 1 << 16
_SLICE_WITH_BASE = 1 << 12


def with_adapters_in_folder_resolved(inputs: Inputs, model: Model) -> Inputs:
    """Returns `inputs` with each adapter in a full model's folder either ignored or set to merge.

    One that the model has merged already is ignored. One that is not merged is treated as if the
    recipe listed it under `lora.adapters`.

    Args:
        model: The whole model, with its weights.

    Raises:
        InputError: The folder has extra weights that are no adapter, or it is unclear whether an
            adapter is merged. Or an unmerged one is not the only adapter, or `lora.merge` is false.
    """
    recipe, checkpoint = inputs.settings, inputs.checkpoint
    assert checkpoint is not None
    adapters = {
        path: found
        for path, found in checkpoint.extra_weights.items()
        if ADAPTER_CONFIG in found.files
    }
    if files := checkpoint.extra_weights.keys() - adapters.keys():
        raise extra_weights_error(
            checkpoint,
            dict.fromkeys(sorted(files), "differs from the model's own weights, or adds to them"),
            "To release them, name their file as checkpoint and this folder as base, with "
            "fill_missing_from_base: true. To carry them, list them under files.include.",
        )
    unmerged = {
        path: found for path, found in adapters.items() if _is_unmerged(inputs, path, model)
    }
    if len(unmerged) > 1 or (unmerged and (recipe.lora.merge is False or recipe.lora.adapters)):
        raise extra_weights_error(
            checkpoint,
            dict.fromkeys(unmerged, "is an adapter that the model does not have merged"),
            "Name it as checkpoint, or list those to merge under lora.adapters.",
        )
    left = dict.fromkeys(adapters.keys() - unmerged.keys(), "merged already")
    inputs = inputs.replace(
        checkpoint=replace(checkpoint, extra_weights={}, ignored={**checkpoint.ignored, **left})
    )
    if not unmerged:
        return inputs
    (found,) = unmerged.values()
    check_integrity(found, recipe.files)
    lora = recipe.lora.model_copy(update={"adapters": (FurtherAdapter(path=found.label),)})
    return inputs.replace(settings=recipe.model_copy(update={"lora": lora}), adapters=(found,))


def check_not_merged(recipe: Loading, inputs: Inputs, adapter: Adapter, base: Model) -> None:
    """Raises InputError if the base is found to have the checkpoint's adapter merged already.

    A merged model may be named as the base, or may have been saved around the adapter or over the
    true base. The weights are sampled only where there is reason for doubt: the recipe's base
    differs from the one that the adapter names, the base was written after the adapter, or the
    adapter lies inside the base's folder.
    """
    checkpoint = inputs.checkpoint
    assert checkpoint and inputs.base
    merged = f"The weights of {base.label} have the update of {adapter.label} in them already."
    named = _open_trained_base(checkpoint, inputs) if recipe.base else None
    if (
        named
        and not has_same_weight_files(named, inputs.base)
        and find_difference(named, inputs.base)
    ):
        if _estimate_merges(adapter, base, replace(base, tensors=named.weights.tensors)).is_about(
            1
        ):
            raise InputError(f"{merged}\nRemove base, or name that model as checkpoint.")
        return
    is_named_path = not recipe.base and not inputs.base.commit
    is_rewritten = is_named_path and inputs.base.origin.written_at > checkpoint.origin.written_at
    is_in_doubt = is_rewritten or adapter.label.startswith(f"{base.label}/")
    folder = inputs.base.location.folder
    if checkpoint.location.folder.label == folder.label and _is_marked_as_merged(folder):
        raise InputError(f"{merged}\nName that folder as checkpoint, and remove base.")
    if is_in_doubt and not recipe.allow_other_base and _estimate_merges(adapter, base).is_about(1):
        raise InputError(
            f"{merged}\nSet base: to the model that it was trained on, or name this one as "
            "checkpoint."
        )


def _is_unmerged(inputs: Inputs, path: str, model: Model) -> bool:
    """Tells whether the adapter at `path`, in the folder of `model`, has yet to be merged into it.

    If the adapter's base can be opened and is another model, the weights are compared: equal ones
    mean unmerged, and a difference of just the adapter's update means merged. Failing that, a
    marker file such as torchtune's means merged. Last, if `model` is said to be the adapter's base,
    its weights are sampled for the update.

    Raises:
        InputError: The model is neither the adapter's base nor its merge, or the evidence does not
            settle whether the adapter is merged.
    """
    recipe, checkpoint = inputs.settings, inputs.checkpoint
    assert checkpoint is not None
    found = checkpoint.extra_weights[path]
    adapter = read_further_adapter(recipe, found, 1, model)
    adapter, _ = with_current_modules(adapter, model)
    base = open_named_base(recipe.base, found, inputs) if recipe.base else None
    base = base or _open_trained_base(found, inputs)
    is_its_base = base is not None and has_same_weight_files(base, checkpoint)
    if base and not is_its_base:
        if not find_difference(base, checkpoint):
            return True
        if _estimate_merges(adapter, model, replace(model, tensors=base.weights.tensors)).is_about(
            1
        ):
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
        estimate = _estimate_merges(adapter, model)
        if estimate.is_about(0) or (recipe.base and not estimate.is_about(1)):
            return True
    raise InputError(
        f"{checkpoint.label} holds a model and the adapter {path}, and nothing at hand says "
        "whether that is merged.\nSet base: to the model that the adapter was trained on."
    )


def _is_marked_as_merged(folder: Folder) -> bool:
    """Tells whether `folder` has a file which shows that its model has the adapter merged.

    A trainer that always saves its model merged, such as torchtune, leaves such a file.
    """
    return any(each.merged_marker in folder.files for each in all_trainers())


def _open_trained_base(adapter: Checkpoint, inputs: Inputs) -> Checkpoint | None:
    """Opens the base that an adapter's files name, or returns None if none can be opened."""
    try:
        reference = resolve_named_base(adapter, adapter.files.get(ADAPTER_CONFIG))
    except InputError:
        return None
    return open_named_base(reference, adapter, inputs) if reference else None


@dataclass(frozen=True)
class _MergeEstimate:
    """A least-squares estimate of how many times an adapter's update is in a model's weights.

    Attributes:
        times: About 0 for the adapter's base, and about 1 for the merged model.
        error: The standard error of `times`.
    """

    times: float
    error: float

    def is_about(self, times: int) -> bool:
        """Tells whether this estimate of how often an adapter was merged is close to `times`.

        It may be up to 0.5 above, and 0.25 or two standard errors below. The answer is False
        whenever the standard error is 0.25 or more.
        """
        is_precise = _STANDARD_ERRORS * self.error < 1
        return (
            is_precise and -max(_MARGIN_BELOW, 2 * self.error) < self.times - times < _MARGIN_ABOVE
        )


def _estimate_merges(adapter: Adapter, model: Model, base: Model | None = None) -> _MergeEstimate:
    """Estimates how many times `adapter` has been merged into `model`: about 0 or about 1.

    Samples of the weights are fitted to the adapter's update by least squares. With `base`, the
    update is looked for in the model's difference from that base, which is far more precise than
    looking in the weights alone. If there is no update to sample, the standard error is infinite.
    """
    weights = runtime_tensors(model)
    before = runtime_tensors(base) if base else weights
    if adapter.is_lora:
        found_edits = plain.edits(adapter, Layers(architecture_of(model), model.tensors))
    elif base:
        found_edits = peft_layers.edits(adapter, model, before)
    else:  # Another method's update may depend on the weights, and so resemble them unmerged too.
        return _MergeEstimate(0, math.inf)
    edits = {
        edit.target: edit
        for edit in found_edits
        if edit.target in weights.keys() & before.keys()
        and before[edit.target].shape == weights[edit.target].shape
        and before[edit.target].dtype in PLAIN_FLOATS
    }
    size = _SLICE_WITH_BASE if base else _SLICE_WITHOUT_BASE
    product = energy = variance = 0.0
    for name in names_to_sample({name: (weights[name], before[name]) for name in edits}):
        values = sample(weights[name], size)
        start = weights[name] if adapter.is_lora else before[name]
        update = sample(edits[name].apply(start), size) - sample(start, size)
        found = values - sample(before[name], size) if base else values
        product += float(found @ update)
        energy += float(update @ update)
        variance += float(found.square().mean() * (update @ update))
    return (
        _MergeEstimate(product / energy, math.sqrt(variance) / energy)
        if energy
        else _MergeEstimate(0, math.inf)
    )
