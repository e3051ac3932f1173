"""The ONNX target: exports a float32 graph, and proves it on the model's task in onnxruntime."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from weightship.changes import Change, remark
from weightship.checks.logits import Match, check_logits, not_run_if_too_large
from weightship.checks.task_answers import check_answers
from weightship.errors import InputError, require_extra
from weightship.inference.clients import sentence_model_type
from weightship.model.libraries import torch_lock
from weightship.model.model import Model
from weightship.model.plan import Plan
from weightship.model_tasks import (
    feature_extraction,
    image_classification,
    image_text_to_text,
    speech_recognition,
    text_classification,
    text_generation,
    text_ranking,
    token_classification,
)
from weightship.model_tasks.registry import task_of
from weightship.model_tasks.task import AnyTask
from weightship.model_tasks.text_generation import is_chat_task
from weightship.processes.isolated import run_isolated
from weightship.release.manifest import Check
from weightship.storage.files import File
from weightship.storage.text import read_json
from weightship.targets.model_folder import finish_folder, require_merged
from weightship.targets.onnx import builder
from weightship.targets.onnx.runtime import GRAPH
from weightship.targets.target import Reference, SavedModel, Target, Written, tokenizer_of

_SENTENCE_TASKS = (feature_extraction.TASK, text_ranking.TASK)
# The settings of sentence-transformers under which a query is cut or padded unlike a document.
_ASYMMETRIC = ("query_length", "document_length", "query_expansion")
_UNLIKE = "In onnxruntime-genai, onnx/ does not answer like the saved model"
_DECODER = Match(
    "onnx in onnxruntime-genai", _UNLIKE, "Its builder may lack a setting of config.json."
)

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OnnxTarget(Target):
    """Exports `onnx/`: built by onnxruntime-genai for a text decoder, and traced for others."""

    settings: bool
    name: ClassVar[str] = "onnx"
    title: ClassVar[str] = "export-ONNX"
    libraries: ClassVar[tuple[str, ...]] = ("onnxscript", "onnxruntime", "onnxruntime-genai")
    tasks: ClassVar[tuple[str, ...]] = (
        text_generation.TASK.name,
        image_text_to_text.TASK.name,
        feature_extraction.TASK.name,
        text_ranking.TASK.name,
        text_classification.TASK.name,
        token_classification.TASK.name,
        image_classification.TASK.name,
        speech_recognition.TASK.name,
    )

    def inputs(self) -> list[File]:
        """Raises InputError unless the `onnx` extra is installed, and returns an empty list.

        The export depends on no files other than the model's.
        """
        for module in ("onnxscript", "onnxruntime", "onnxruntime_genai", "sentence_transformers"):
            require_extra("onnx", module, "onnx: true")
        return []

    def describe(self, plan: Plan | None) -> tuple[Change, ...]:
        """Returns a sentence on what `onnx/` will hold, before anything is written.

        Raises InputError if the planned model is unsupported, does not fit in memory or has an
        unmerged adapter, or if `plan` is None because the recipe has no checkpoint.
        """
        model = (plan := require_merged(plan, "onnx")).release.model
        task = task_of(plan)
        if why := _modules_obstacle(model, task) or _architecture_obstacle(model, task):
            raise InputError(f"{why}\nRemove onnx.")
        for too_large in not_run_if_too_large(model, "onnx"):
            raise InputError(f"Exporting to ONNX holds the whole model: {too_large.detail}.")
        if is_chat_task(task):
            _check_towers(plan)
            files = tuple((name, file.read()) for name, file in model.files.items())
            _rehearse_decoder(files, model.trust_remote_code)
        return (_description(task, model),)

    def write(self, model: SavedModel | None, folder: Path) -> Written:
        """Exports the saved `model` to a float32 ONNX graph in `folder`, in a worker process.

        Adds a model card and files such as the tokenizer's, and returns the hashes of all files.
        `model` must not be None.
        """
        from weightship.writer.saving import check_free_space

        assert model is not None
        check_free_space(folder.parent, sum(4 * each.numel for each in model.tensors.values()))
        if is_chat_task(model.task):
            usage, misread = _build_decoder(model, folder)
        else:
            usage, misread = _trace(model, folder), []
        description = _description(model.task, model.planned, misread)
        return finish_folder(model, folder, description, library="onnx", usage=usage)

    def check(self, folder: Path, reference: Reference | None) -> tuple[Check, ...]:
        """Runs the code on the card in `folder`, and the graph, against the saved model.

        They run in a worker process. A difference beyond the tolerance raises CheckFailed.
        """
        from weightship.targets.onnx import graph_checks, graph_runs

        assert reference is not None
        if is_chat_task(reference.task):
            return (*_check_decoder(folder, reference), *_check_towers(reference.plan))
        request = (expected := graph_checks.expect(reference)).request
        # Without torch, the worker starts seconds sooner. Processors and custom code may need it.
        is_light = request.main_input in (None, "input_ids") and not request.trusted
        _log.info("Running onnx/ in onnxruntime")
        found = run_isolated(graph_runs.run_folder, folder, request, without=["torch"] * is_light)
        return graph_checks.compare(reference.task, expected, found)


def _modules_obstacle(model: Model, task: AnyTask | None) -> str | None:
    """Returns why no graph can do what the model's modules of sentence-transformers do, if so."""
    kind = sentence_model_type(model)
    if kind and task is None:
        return f"onnx takes embedders and rerankers of text, and this {kind} is neither."
    if not kind or task not in _SENTENCE_TASKS:
        return None
    modules = read_json(model.files["modules.json"])
    if {"Router", "Asym"} & {str(each.get("type")).rpartition(".")[2] for each in modules}:
        return "This model's Router picks modules for each input, and a graph has only one path."
    settings = model.json("sentence_bert_config.json")
    if keys := [key for key in _ASYMMETRIC if settings.get(key)]:
        return f"With {keys[0]}, queries are tokenized unlike documents. onnx/ has one tokenizer."
    return None


def _architecture_obstacle(model: Model, task: AnyTask | None) -> str | None:
    """Returns why the model's class cannot be exported for its task, if it cannot."""
    from weightship.model.architecture import architecture_of, is_text_generator
    from weightship.targets.onnx.preprocessors import LOADERS

    name, skeleton = architecture_of(model).name, architecture_of(model).skeleton
    if is_chat_task(task) or (task is None and is_text_generator(model)):
        if not builder.is_supported(name):
            return f"onnxruntime-genai's builder has no {name}."
        return None if task else "onnxruntime-genai needs a tokenizer, and the model has none."
    # sentence-transformers takes only the encoder of such a model.
    if skeleton.config.is_encoder_decoder and task is not feature_extraction.TASK:
        return f"onnx takes no encoder-decoder, and a {name} is one."
    if task is speech_recognition.TASK and not name.endswith("ForCTC"):
        return f"onnx takes a speech recogniser only if it has a CTC head, and a {name} has none."
    if skeleton.main_input_name not in LOADERS:
        return f"onnx takes text, pictures or sound, and a {name} reads {skeleton.main_input_name}."
    return None


def _trace(model: SavedModel, folder: Path) -> str:
    """Traces a model that answers in one pass, in a worker process, and returns the card's code."""
    with torch_lock():
        from weightship.model.architecture import architecture_of
        from weightship.targets.onnx import tracing

        name = architecture_of(model.planned).name
    task, trusted = model.task.name if model.task else None, model.planned.trust_remote_code
    _log.info("Tracing the model for ONNX")
    return run_isolated(tracing.export, model.folder, folder, name, task, trusted)


@functools.lru_cache(maxsize=1)
def _rehearse_decoder(files: tuple[tuple[str, bytes], ...], trusted: bool) -> None:
    """Calls `builder.rehearse` in a worker. A run plans an export twice, hence the cache."""
    _log.info("Trying the model's shapes in onnxruntime-genai's builder")
    run_isolated(builder.rehearse, files, trusted)


def _build_decoder(model: SavedModel, folder: Path) -> tuple[str, list[str]]:
    """Builds a text decoder in a worker process, and returns what `decoders.build` does."""
    from weightship.inference.chat import stop_ids
    from weightship.targets.onnx import decoders

    planned = model.planned
    with torch_lock():
        from weightship.model.architecture import attention_window, text_config

        lists_layers = getattr(text_config(planned), "layer_types", None)
        window = None if lists_layers else attention_window(planned)
    stops, trusted = stop_ids(planned, tokenizer_of(planned)), planned.trust_remote_code
    arguments = (model.folder, folder, stops, window, trusted)

    def run_reference() -> None:
        """Runs the saved model while the builder, which logs nothing, starts on one core."""
        model.run_reference()
        _log.info("Building the graph with onnxruntime-genai")

    return run_isolated(decoders.build, *arguments, meanwhile=run_reference)


def _check_decoder(folder: Path, reference: Reference) -> tuple[Check, ...]:
    """Checks a decoder's logits, prompts, stops and sliding windows in onnxruntime-genai."""
    from weightship.targets.onnx import decoder_checks

    task, model = text_generation.TASK, reference.model
    ids = reference.probe_ids()[0][:-1]  # The runtime wants room for one more token.
    examples, expected = reference.answers(task)
    arguments = (folder, ids, examples, expected[0].stops)
    without = [] if model.trust_remote_code else ["torch"]
    _log.info("Running onnx/ in onnxruntime-genai")
    logits, prompts = run_isolated(decoder_checks.run_folder, *arguments, without=without)
    fault = f"{_UNLIKE}, in its prompt or its stop tokens"
    return (
        check_logits(_DECODER, reference.logits_at(ids), logits),
        check_answers("onnx task examples", fault, task, examples, expected, prompts),
        *decoder_checks.check_windows(folder, model),
    )


@torch_lock()
def _check_towers(plan: Plan) -> list[Check]:
    """Raises InputError if a tower was trained. Returns a "not run" check if that is unknown."""
    from weightship.targets.towers import check_untrained

    why, step = "it holds only the text model", "Remove onnx."
    return check_untrained(plan, OnnxTarget.name, why, step)


def _description(task: AnyTask | None, model: Model, misread: Sequence[str] = ()) -> Change:
    """Returns what `onnx/` holds, for its model card and the release's changes.

    `misread` names the requests for which onnxruntime-genai's own tokenizer gives a wrong prompt.
    """
    runtime = "onnxruntime-genai" if is_chat_task(task) else "onnxruntime"
    part = "text model alone" if is_chat_task(task) and "text_config" in model.json() else "model"
    pooled = ", with its pooling" if task is feature_extraction.TASK else ""
    said = f"`onnx/{GRAPH}` has the {part} in float32{pooled}, for {runtime}."
    if misread:
        said += (
            f" That runtime's own tokenizer gives a wrong prompt for: {'; '.join(misread)}. "
            "The code in `onnx/README.md` therefore takes transformers' tokenizer."
        )
    return remark(said)
