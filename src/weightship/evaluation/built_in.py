"""Runs a model on the held-out data, and takes the score that suits its kind."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers

from weightship.checkpoints.checkpoint import Checkpoint, open_checkpoint
from weightship.checkpoints.files.known_names import ADAPTER_CONFIG, GENERATION_CONFIG
from weightship.checkpoints.inputs import Inputs
from weightship.checkpoints.keys import strip_wrappers
from weightship.errors import Error, InputError, first_line
from weightship.evaluation.candidates import Candidate
from weightship.evaluation.eval_set import EvalSet
from weightship.evaluation.heldout import Unfit
from weightship.evaluation.metrics.metric import Metric
from weightship.evaluation.metrics.registry import examples_for, metric_for
from weightship.inference.building import instantiate
from weightship.model.architecture import architecture_of
from weightship.model.assembly import dequantised
from weightship.model.isolation import isolated
from weightship.model.libraries import quietly
from weightship.model.load import first_plan
from weightship.model.model import Model
from weightship.model.plan import Adapted
from weightship.model.vocabulary.tokenizer import has_tokenizer
from weightship.recipe.model import Loading, Recipe
from weightship.recipe.privacy import public_location
from weightship.references import path_or_hub_id
from weightship.release.evaluation import METHOD
from weightship.release.scores import Scorecard
from weightship.storage.files import File

# A smaller model is loaded whole: generating from the disk reads all of it for every token.
STREAMED_FROM_BYTES = 768 << 20
_USABLE_MEMORY = 0.7  # The rest is for activations.

_log = logging.getLogger(__name__)


def check_fit(model: Model, dataset: File) -> None:
    """Refuses data that does not suit a new release: of another kind, or with unknown labels."""
    _fitting_metric(model, dataset, is_rival=False)


def score_on_dataset(
    recipe: Recipe, inputs: Inputs, exam: EvalSet, candidate: Candidate, *, is_rival: bool
) -> Scorecard:
    """Loads a model, and scores it on the held-out data by the metric that suits it."""
    dataset = exam.dataset
    assert dataset is not None
    adapted = _open(recipe, inputs, candidate)
    model = adapted.model
    metric, notes = _fitting_metric(model, dataset, is_rival=is_rival)
    examples = examples_for(metric, dataset)
    card = _run(adapted, lambda module: metric.score(module, model, examples, exam.settings))
    dataset.check_unchanged()
    return card.model_copy(update={"notes": (*notes, *card.notes), "method": METHOD})


def _fitting_metric(
    model: Model, dataset: File, *, is_rival: bool
) -> tuple[Metric[Any], tuple[str, ...]]:
    """Returns the model's metric and notes on the data, or refuses data that does not suit it."""
    skeleton = architecture_of(model).skeleton
    if not has_tokenizer(model):
        raise Unfit(f"{model.label} has no tokenizer, which evaluate.dataset needs.")
    metric = metric_for(skeleton)
    examples = examples_for(metric, dataset)
    notes = examples.check_usable()
    if not is_rival:  # A rival may be older than the data, and lack one of its classes.
        metric.check(skeleton, model, examples)
    return metric, notes


def device_for(nbytes: int) -> str | None:
    """Where a model of this size is loaded whole. None: it is streamed through the CPU."""
    if torch.cuda.is_available() and _fits_in_memory(nbytes):
        return "cuda" if nbytes < _USABLE_MEMORY * torch.cuda.mem_get_info()[0] else None
    return "cpu" if nbytes < STREAMED_FROM_BYTES else None


def _fits_in_memory(nbytes: int) -> bool:
    return nbytes < _USABLE_MEMORY * psutil.virtual_memory().available


def _run(adapted: Adapted, score: Callable[[Any], Scorecard]) -> Scorecard:
    nbytes = 4 * sum(tensor.numel for tensor in adapted.model.tensors.values())
    devices = [device_for(nbytes)]
    if devices != ["cpu"] and _fits_in_memory(nbytes):
        devices.append("cpu")
    for device in devices:
        try:
            with quietly(), isolated(), torch.no_grad():
                return score(_ready(adapted, device))
        except Error:
            raise
        except Exception as error:  # A model's own code may do anything with its weights.
            reason = first_line(error)
            _log.info("Scoring failed (%s): %s", device or "streamed", reason)
    raise InputError(f"{adapted.model.label} cannot be run on the held-out data: {reason}")


def _ready(adapted: Adapted, device: str | None) -> Any:
    module = instantiate(adapted, streamed=device is None)
    if module._supports_sdpa:  # As servers do. Eager attention takes memory by the length squared.
        module.set_attn_implementation("sdpa")
    if module.can_generate() and GENERATION_CONFIG in adapted.model.files:
        settings = adapted.model.json(GENERATION_CONFIG)
        module.generation_config = transformers.GenerationConfig.from_dict(settings)
    return module.to(device) if device else module


def _open(recipe: Recipe, inputs: Inputs, candidate: Candidate) -> Adapted:
    found = candidate.open()
    if not found.is_adapter_alone:
        tensors = strip_wrappers(found.weights.tensors, found.label)
        model = Model(candidate.label, tensors, found.files, recipe.trust_remote_code)
        return Adapted(dequantised(model)[0])
    unmerged = Inputs(
        origin=found.origin,
        settings=Loading(trust_remote_code=recipe.trust_remote_code),
        lineage=inputs.lineage,
        checkpoint=found,
        base=_base_under(candidate, recipe, inputs),
        adapter_config=found.files.get(ADAPTER_CONFIG),
    )
    source = first_plan(unmerged, "keep").source
    return replace(source, model=replace(source.model, label=candidate.label))


def _base_under(adapter: Candidate, recipe: Recipe, inputs: Inputs) -> Checkpoint:
    """A release names a base on a disk only in part, so the run's own says where that is."""
    recorded, own = adapter.manifest.base if adapter.manifest else None, inputs.base
    if recorded is None:
        raise InputError(f"{adapter.label} is an adapter that records no base.")
    is_named = own and recorded.location in (own.label, public_location(own.label, recipe))
    if own and is_named and own.weights.tensors and own.commit == recorded.commit:
        return own
    if recorded.commit:
        return open_checkpoint(f"{recorded.location}@{recorded.commit}")
    return open_checkpoint(path_or_hub_id(recorded.location, Path(recipe.folder)))
