"""Runs a model on the held-out data, and takes the score that suits its kind."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import psutil
import torch
import transformers

from weightship.checkpoints.checkpoint import Checkpoint, open_checkpoint
from weightship.checkpoints.files.known_names import ADAPTER_CONFIG, GENERATION_CONFIG
from weightship.checkpoints.inputs import Inputs
from weightship.checkpoints.keys import strip_wrappers
from weightship.errors import Error, InputError, first_line
from weightship.evaluation.candidates import Entrant
from weightship.evaluation.eval_set import Exam
from weightship.evaluation.heldout import Unfit, check_usable
from weightship.evaluation.metrics import accuracy, loss, wer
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


def metric_for(model: Model) -> ModuleType:
    """The module that has `read`, for a record, and `score`."""
    architecture = architecture_of(model)
    module, name = architecture.skeleton, architecture.name
    hears = module.main_input_name in ("input_features", "input_values")
    if not has_tokenizer(model):
        raise Unfit(f"{model.label} has no tokenizer, which evaluate.dataset needs.")
    if hears and (name.endswith("ForCTC") or module.can_generate()):
        return wer
    if module.main_input_name == "input_ids" and module.can_generate():
        return loss
    is_one_of_several = getattr(module.config, "problem_type", None) in (
        None,
        "single_label_classification",
    )
    is_classifier = name.endswith("ForSequenceClassification") and not hears
    if is_classifier and is_one_of_several and module.config.num_labels > 1:
        return accuracy
    raise Unfit(
        f"evaluate.dataset scores models that write text, transcribe speech, or put a text into "
        f"one of several classes. This {name} does none of those.\nName an evaluate.command."
    )


def check_fit(model: Model, dataset: File) -> None:
    """Refuses data that does not suit a new release: of another kind, or with unknown labels."""
    metric = metric_for(model)
    check_usable(dataset, metric.read)
    if metric is accuracy:
        names = architecture_of(model).skeleton.config.id2label
        accuracy.labels_of(dataset, names, model.label, may_lack_classes=False)


def score_on_dataset(
    recipe: Recipe, inputs: Inputs, exam: Exam, entrant: Entrant, *, is_rival: bool
) -> Scorecard:
    dataset = exam.dataset
    assert dataset is not None
    adapted = _open(recipe, inputs, entrant)
    metric = metric_for(adapted.model)
    if not is_rival:
        check_fit(adapted.model, dataset)
    notes = check_usable(dataset, metric.read)
    card = _run(adapted, lambda module: metric.score(module, adapted.model, dataset, exam.settings))
    dataset.check_unchanged()
    return card.model_copy(update={"notes": (*notes, *card.notes), "method": METHOD})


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


def _open(recipe: Recipe, inputs: Inputs, entrant: Entrant) -> Adapted:
    found = entrant.open()
    if not found.is_adapter_alone:
        tensors = strip_wrappers(found.weights.tensors, found.label)
        model = Model(entrant.label, tensors, found.files, recipe.trust_remote_code)
        return Adapted(dequantised(model)[0])
    unmerged = Inputs(
        origin=found.origin,
        settings=Loading(trust_remote_code=recipe.trust_remote_code),
        lineage=inputs.lineage,
        checkpoint=found,
        base=_base_under(entrant, recipe, inputs),
        adapter_config=found.files.get(ADAPTER_CONFIG),
    )
    source = first_plan(unmerged, "keep").source
    return replace(source, model=replace(source.model, label=entrant.label))


def _base_under(adapter: Entrant, recipe: Recipe, inputs: Inputs) -> Checkpoint:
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
