"""Exports a model that answers in one pass: an embedder, a reranker, a classifier or a CTC model.

Call `export` in a worker process, through `run_isolated`. The module imports torch.
"""

from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from weightship.checkpoints.files.known_names import CONFIG, open_auxiliary_files
from weightship.errors import Error, InputError, first_line
from weightship.inference.clients import Runnable
from weightship.model.model import SCORE_OFFSET, Model
from weightship.model_tasks import (
    image_classification,
    speech_recognition,
    text_classification,
    text_ranking,
    token_classification,
)
from weightship.model_tasks.registry import task_named
from weightship.model_tasks.task import AnyTask
from weightship.storage.folders import LocalFolder
from weightship.targets.model_folder import copy_auxiliary_files, edit_json
from weightship.targets.onnx import usage
from weightship.targets.onnx.cutting import Cut, add_cut, cut_of
from weightship.targets.onnx.preprocessors import Batch, ship_tokenizer
from weightship.targets.onnx.runtime import GRAPH
from weightship.targets.onnx.traceable import (
    PROMPT_LENGTH,
    Embedder,
    SentenceModel,
    Traceable,
    traceable,
)

_LARGEST_SINGLE_FILE = 2**31 - (64 << 20)  # Protobuf holds 2 GiB, less room for the graph.


def export(
    source: Path, folder: Path, class_name: str, task_name: str | None, trusted: bool
) -> str:
    """Traces the saved model in `source` into the new `folder`, and returns the card's code.

    The batch size stays variable, and so does every size that varies in what the model's tokenizer
    or processor gives. `trusted` says whether the model's own code may run. Raises InputError if
    the model cannot be traced.
    """
    task = task_named(task_name) if task_name else None
    files = open_auxiliary_files(LocalFolder(source))
    runnable = Runnable(Model(class_name, {}, files, trusted, class_name), source)
    try:
        model = traceable(runnable, task).requires_grad_(False)
        cut = _cut(model, task)
        program = _trace(model, is_cut=cut is not None)
    except Error:
        raise
    except Exception as error:  # Tracing runs a model's own code.
        reason = first_line(error.__cause__ or error)
        raise InputError(
            f"A {class_name} cannot be exported to ONNX: {reason}\nRemove onnx."
        ) from None
    graph = program.model.graph
    if cut:
        add_cut(graph, cut)
    for value in graph.inputs:
        if value.name == PROMPT_LENGTH:  # An input that has an initializer may be left out.
            value.const_value = ir.tensor(np.zeros(1, np.int64), name=PROMPT_LENGTH)
            graph.register_initializer(value)
    ClearMetadataAndDocStringPass()(program.model)  # They hold local paths.
    folder.mkdir()
    size = sum(each.nbytes for each in model.parameters())
    program.save(folder / GRAPH, external_data=size > _LARGEST_SINGLE_FILE)
    copy_auxiliary_files(source, folder)
    if model.main_input == "input_ids" and model.preprocessor is not None:
        is_modified = isinstance(model, SentenceModel) and model.whole[0].do_lower_case
        ship_tokenizer(model.preprocessor, folder, is_modified=is_modified)
    if model.offset:  # The graph adds it, so nobody must add it again.
        edit_json(folder / CONFIG, lambda config: config.pop(SCORE_OFFSET))
    return _usage(model, task, trusted) or usage.for_unknown_task([v.name for v in graph.inputs])


def _trace(model: Traceable, *, is_cut: bool) -> Any:
    """Traces the model on its first batch, and returns torch's ONNX program."""
    batches = model.batches()
    # onnxruntime takes two sizes of one name to be equal, and a cut row may be shorter.
    length = "kept_length" if is_cut else "length"
    program = torch.onnx.export(
        model,
        kwargs={"inputs": {name: torch.from_numpy(array) for name, array in batches[0].items()}},
        input_names=list(batches[0]),
        output_names=list(model.run(batches[0])),
        dynamic_shapes={"inputs": {name: _axes(batches, name, length) for name in batches[0]}},
        verbose=False,
    )
    assert program is not None
    return program


def _axes(batches: list[Batch], name: str, length: str) -> dict[int, str]:
    """Returns a label for each axis of the input `name` whose size differs among the batches."""
    sizes = list(zip(*(batch[name].shape for batch in batches), strict=True))
    labels = {0: "batch"}
    if name.startswith("pixel_"):
        labels |= {len(sizes) - 2: "height", len(sizes) - 1: "width"}
    is_always_variable = name in ("input_ids", "attention_mask", "token_type_ids")
    return {
        axis: labels.get(axis, length)
        for axis, found in enumerate(sizes)
        if len(set(found)) > 1 or is_always_variable
    }


def _cut(model: Traceable, task: AnyTask | None) -> Cut | None:
    """Returns how the task's call cuts a long text, or None if the graph is to cut nothing."""
    if task is None or model.limit is None:
        return None
    if isinstance(model, SentenceModel) and model.chat_format:
        from_left = model.preprocessor.truncation_side == "left"
        ending = model.template_ending()
        return Cut(model.limit, closing=ending, from_left=from_left, restores_closing=True)
    takes_pairs = task in (text_ranking.TASK, text_classification.TASK)
    return cut_of(model.preprocessor, model.limit, takes_pairs=takes_pairs)


def _usage(model: Traceable, task: AnyTask | None, trusted: bool) -> str | None:
    """Returns the card's code for the task, or None if there is no task or no preprocessor fits."""
    if model.preprocessor is None:
        return None
    if isinstance(model, SentenceModel):
        write = usage.for_embedder if isinstance(model, Embedder) else usage.for_reranker
        return write(_prompting(model), trusted)
    if task is text_classification.TASK:
        is_reward = model.module.config.num_labels == 1
        activation = "none" if is_reward else _activation(model.module.config)
        scores_chats = is_reward and bool(model.preprocessor.chat_template)
        return usage.for_text_classifier(activation, scores_chats, trusted)
    if task is image_classification.TASK:
        return usage.for_image_classifier(_activation(model.module.config), trusted)
    if task is token_classification.TASK:
        return usage.for_token_classifier(model.preprocessor.is_fast, trusted)
    return usage.for_speech_recogniser(trusted) if task is speech_recognition.TASK else None


def _prompting(model: SentenceModel) -> usage.Prompting:
    """Returns the prompts and the chat format with which the model's library prepares a text."""
    whole = model.whole
    prompts = {name: text or "" for name, text in whole.prompts.items()}
    variables = dict(whole[0].processing_kwargs.get("chat_template", {}))
    variables.pop("restore_suffix", None)
    return usage.Prompting(
        prompts,
        whole.default_prompt_name,
        model.chat_format,
        variables,
        skips_prompt=isinstance(model, Embedder) and bool(model.promptless_poolings),
    )


def _activation(config: Any) -> str:
    """Returns the function that `pipeline` applies to a classifier's logits."""
    if config.problem_type == "regression":
        return "none"
    is_multi_label = config.problem_type == "multi_label_classification"
    return "sigmoid" if is_multi_label or config.num_labels == 1 else "softmax"
