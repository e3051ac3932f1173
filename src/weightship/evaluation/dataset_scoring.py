"""Loads a model, and scores it on the held-out dataset by the metric of its task.

This module imports torch and transformers, so it is imported only when a model must be built.
"""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

from weightship.checkpoints.checkpoint import Checkpoint, open_checkpoint
from weightship.checkpoints.files.known_names import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG
from weightship.checkpoints.inputs import Inputs
from weightship.checkpoints.keys import strip_wrappers
from weightship.errors import Error, InputError, first_line
from weightship.evaluation.candidates import Candidate
from weightship.evaluation.eval_set import EvalSet
from weightship.evaluation.metric_choice import examples_for, metric_for
from weightship.inference.building import instantiate
from weightship.inference.clients import STREAMED_FROM_BYTES
from weightship.metrics.metric import Examples, Metric, UnfitError
from weightship.model.architecture import architecture_of
from weightship.model.assembly import dequantised
from weightship.model.libraries import isolated, quietly
from weightship.model.load import plan_as_trained
from weightship.model.model import Model
from weightship.model.plan import Adapted, Plan
from weightship.model_tasks.registry import recognise, task_for, task_named, task_of
from weightship.model_tasks.task import AnyTask
from weightship.recipe.privacy import public_location
from weightship.recipe.settings import Loading, Recipe
from weightship.references import path_or_hub_id
from weightship.release.evaluation import METHOD
from weightship.release.scores import Scorecard
from weightship.resources import available_memory

_USABLE_MEMORY = 0.7  # The rest is for activations.

_log = logging.getLogger(__name__)


def check_dataset_suits(plan: Plan, eval_set: EvalSet) -> None:
    """Raises UnfitError if the held-out dataset cannot score the planned release.

    The data may be for another kind of model, or have labels that are not among the model's
    classes. No weight is read.
    """
    _choose_metric(plan.release.model, task_of(plan), eval_set, is_baseline=False)


def score_on_dataset(
    recipe: Recipe, inputs: Inputs, eval_set: EvalSet, candidate: Candidate, *, is_baseline: bool
) -> Scorecard:
    """Loads `candidate`, and scores it on the held-out dataset by the metric of its task.

    Args:
        is_baseline: The model is the base or already in service, and so may lack one of the data's
            classes.

    Raises:
        InputError: The model cannot be loaded or run. It is an UnfitError if the data does not suit
            the model.
    """
    dataset = eval_set.dataset
    assert dataset is not None
    trusts_code = recipe.trust_remote_code and not candidate.is_from_card
    # A base is looked at without its weights first, since those may have to be downloaded.
    adapted = None if candidate.base else _open_model(recipe, inputs, candidate, trusts_code)
    if adapted:
        described, task = adapted.model, task_for(adapted.model, recipe.task)
    else:
        described, task = _describe_base(candidate, trusts_code)
    metric, examples, notes = _choose_metric(described, task, eval_set, is_baseline=is_baseline)
    adapted = adapted or _open_model(recipe, inputs, candidate, trusts_code)
    model = adapted.model
    card = _build_and_score(
        adapted, lambda module: metric.score(module, model, examples, eval_set.settings)
    )
    dataset.check_unchanged()
    return card.model_copy(update={"notes": (*notes, *card.notes), "method": METHOD})


def _describe_base(candidate: Candidate, trusts_code: bool) -> tuple[Model, AnyTask | None]:
    """Returns a base model without its tensors, and the release's task, on which it is scored.

    Raises UnfitError if the base cannot do that task.
    """
    assert candidate.base is not None
    model = Model(candidate.label, {}, candidate.base.files, trusts_code)
    task = task_named(candidate.task) if candidate.task else None
    if CONFIG not in model.files or (task and not task.suits(model)):
        raise UnfitError(f"{candidate.label} cannot do the release's task.")
    return model, task or recognise(model)


def _choose_metric(
    model: Model, task: AnyTask | None, eval_set: EvalSet, *, is_baseline: bool
) -> tuple[Metric[Any], Examples[Any], tuple[str, ...]]:
    """Returns the metric for `model`, its examples, and a note if some records are unusable.

    Raises UnfitError unless the metric suits both the model and the dataset. A classifier that is
    not the gate's baseline must also have a class for each of the dataset's labels.
    """
    assert eval_set.dataset is not None
    metric = metric_for(model, task)
    examples = examples_for(metric, eval_set.dataset, eval_set.settings.columns)
    notes = examples.check_usable()
    if not is_baseline:  # A baseline may be older than the data, and lack one of its classes.
        metric.check(architecture_of(model).skeleton, model, examples)
    return metric, examples, notes


def device_for(nbytes: int) -> str | None:
    """Returns the device on which to load `nbytes` of weights whole, or None to stream them.

    A streamed model runs on the CPU, and reads its weights from the disk as it needs them.
    """
    if torch.cuda.is_available() and _fits_in_memory(nbytes):
        return "cuda" if nbytes < _USABLE_MEMORY * torch.cuda.mem_get_info()[0] else None
    return "cpu" if nbytes < STREAMED_FROM_BYTES else None


def _fits_in_memory(nbytes: int) -> bool:
    """Tells whether `nbytes` of weights take under 70% of free RAM. Activations need the rest."""
    return nbytes < _USABLE_MEMORY * available_memory()


def _build_and_score(adapted: Adapted, score: Callable[[Any], Scorecard]) -> Scorecard:
    """Builds the model as a float32 transformers module, and returns what `score` gives for it.

    If that fails on the GPU or with weights streamed from the disk, it is tried again with the
    whole model on the CPU, provided that the model fits in memory. Raises InputError if no attempt
    succeeds. weightship's own errors are raised at once.
    """
    nbytes = 4 * sum(tensor.numel for tensor in adapted.model.tensors.values())
    devices = [device_for(nbytes)]
    if devices != ["cpu"] and _fits_in_memory(nbytes):
        devices.append("cpu")
    for device in devices:
        try:
            with quietly(), isolated(), torch.no_grad():
                return score(_build_module(adapted, device))
        except Error:
            raise
        except Exception as error:  # A model's own code may do anything with its weights.
            reason = first_line(error)
            _log.info("Scoring failed (%s): %s", device or "streamed", reason)
    raise InputError(f"{adapted.model.label} cannot be run on the held-out data: {reason}")


def _build_module(adapted: Adapted, device: str | None) -> Any:
    """Builds the transformers module, with the model's own generation config.

    It is placed on `device`. With None, it reads its weights from the disk as it needs them.
    """
    module = instantiate(adapted, streamed=device is None)
    # Servers use SDPA too. Eager attention takes memory by the square of the length.
    if module._supports_sdpa:
        module.set_attn_implementation("sdpa")
    if module.can_generate() and GENERATION_CONFIG in adapted.model.files:
        settings = adapted.model.json(GENERATION_CONFIG)
        module.generation_config = transformers.GenerationConfig.from_dict(settings)
    return module.to(device) if device else module


def _open_model(recipe: Recipe, inputs: Inputs, candidate: Candidate, trusts_code: bool) -> Adapted:
    """Opens the weights of `candidate`, a release or base model to score, as lazy tensors.

    A whole model is dequantised if it is quantised. An adapter is returned unmerged, together with
    its base model.
    """
    found = candidate.open()
    if not found.is_adapter_alone:
        tensors = strip_wrappers(found.weights.tensors, found.label)
        model = Model(candidate.label, tensors, found.files, trusts_code)
        return Adapted(dequantised(model)[0])
    unmerged = Inputs(
        origin=found.origin,
        settings=Loading(trust_remote_code=trusts_code),
        lineage=inputs.lineage,
        checkpoint=found,
        base=_open_adapter_base(candidate, recipe, inputs),
        adapter_config=found.files.get(ADAPTER_CONFIG),
    )
    source = plan_as_trained(unmerged, "keep").source
    return replace(source, model=replace(source.model, label=candidate.label))


def _open_adapter_base(adapter: Candidate, recipe: Recipe, inputs: Inputs) -> Checkpoint:
    """Opens the base model that an adapter's release records.

    A release records only part of a local base's path. So the run's own base is used if it has the
    recorded name and commit. Otherwise the base is opened from the Hub, or relative to the recipe's
    folder. Raises InputError if no base is recorded.
    """
    recorded, own = adapter.manifest.base if adapter.manifest else None, inputs.base
    if recorded is None:
        raise InputError(f"{adapter.label} is an adapter that records no base.")
    is_named = own and recorded.location in (own.label, public_location(own.label, recipe))
    if own and is_named and own.weights.tensors and own.commit == recorded.commit:
        return own
    if recorded.commit:
        return open_checkpoint(f"{recorded.location}@{recorded.commit}")
    return open_checkpoint(path_or_hub_id(recorded.location, Path(recipe.folder)))
