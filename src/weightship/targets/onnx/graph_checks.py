"""Proves a traced folder: its answers to the task, its preprocessor, and its graph on new shapes.

What is right comes from the saved model, which runs in this process. The right answers are those
of its users' own call, and pass through none of the exporter's code.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import Any

import numpy as np

from weightship.checks.task_answers import CannotAnswer, check_answers
from weightship.errors import CheckFailed
from weightship.inference.clients import runnable_release
from weightship.inference.measures import relative_error
from weightship.model.libraries import explained, isolated, torch_lock
from weightship.model_tasks import speech_recognition
from weightship.model_tasks.examples import overlong_texts
from weightship.model_tasks.task import AnyTask
from weightship.release.manifest import Check, not_run, passed
from weightship.targets.onnx.graph_runs import Findings, Request
from weightship.targets.onnx.preprocessors import Batch, sample_batches
from weightship.targets.target import Reference

# As a share of an output's largest magnitude. Rounding alone takes wav2vec2-base to 7e-5.
MAX_ERROR = 1e-4
MAX_ERROR_FOR_SOUND = 1e-3

_MAX_INPUT_ERROR = 1e-6  # Below one in any token id, and above the rounding of a spectrogram.
_TASK_CHECK = "onnx task examples"
_UNLIKE = "In onnxruntime, onnx/ does not answer like the saved model"


@dataclass(frozen=True)
class Expectation:
    """A request for a traced folder, and what the saved model gives for it.

    Attributes:
        outputs: The model's outputs for each of the request's batches.
        prepared: The sample batches of the model's preprocessor.
        answers: Its users' answers to the request's examples.
        unasked: Why the request has no examples, if it has none.
    """

    request: Request
    outputs: list[Batch]
    prepared: list[Batch]
    answers: list[Any]
    unasked: str


@torch_lock()
def expect(reference: Reference) -> Expectation:
    """Runs the saved model on its task's examples, and on batches that the export never saw."""
    from weightship.targets.onnx.traceable import traceable

    task, saved = reference.task, reference.saved()
    examples: Sequence[Any] = ()
    answers: list[Any] = []
    unasked = "the model has no known task"
    if task:
        try:
            (examples, answers), unasked = _answers(reference, task), ""
        except CannotAnswer as error:
            unasked = f"the saved model does not answer the call of {task.name}: {error}"
    with (
        runnable_release(saved, reference.folder) as runnable,
        explained("The saved model does not run, so onnx/ cannot be checked"),
        isolated(),
    ):
        model = traceable(runnable, task)
        batches = model.batches()[1:]
        outputs = list(map(model.run, batches))
        preprocessor, main = model.preprocessor, model.main_input
        # The ending of a chat is cut in another way, which the task's examples prove.
        if task and model.limit and not getattr(model, "chat_format", None):
            for text in overlong_texts(saved.model):
                whole, cut = (
                    batches[-1] | dict(preprocessor(text, truncation=is_cut, return_tensors="np"))
                    for is_cut in (False, True)
                )
                batches.append(whole)
                outputs.append(model.run(cut))
        prepared = [] if preprocessor is None else sample_batches(preprocessor, main, model.limit)
    request = Request(
        batches,
        task.name if task and not unasked else None,
        examples,
        main if prepared else None,
        model.limit,
        saved.model.trust_remote_code,
    )
    return Expectation(request, outputs, prepared, answers, unasked)


def compare(task: AnyTask | None, expected: Expectation, found: Findings) -> tuple[Check, ...]:
    """Returns the checks that a folder's findings pass, or raises CheckFailed."""
    if task is None or expected.unasked:
        answers = not_run(_TASK_CHECK, expected.unasked)
    else:
        if task is speech_recognition.TASK:
            task = replace(task, distance=_transcript_distance)
        examples = expected.request.examples
        answers = check_answers(
            _TASK_CHECK, _UNLIKE, task, examples, expected.answers, found.answers
        )
    return (answers, *_check_preprocessor(expected, found), _check_graph(expected, found))


def _answers(reference: Reference, task: AnyTask) -> tuple[Sequence[Any], list[Any]]:
    """Returns the task's examples and right answers, without a long text if that one has none.

    The users' call fails on a long text if the tokenizer does not know the model's length. Raises
    CannotAnswer if it fails on the others too.
    """
    try:
        return reference.answers(task)
    except CannotAnswer:
        if not (long := overlong_texts(reference.model)):
            raise
    short = [each for each in task.examples(reference.model) if repr(long[0]) not in repr(each)]
    return reference.answers(replace(task, examples=lambda model: short))


def _transcript_distance(
    expected: speech_recognition.Transcript, found: speech_recognition.Transcript
) -> float:
    """Returns the task's distance, or infinity if the same choices give another text."""
    is_same_path = np.array_equal(expected.logits.argmax(axis=-1), found.logits.argmax(axis=-1))
    if is_same_path and expected.text != found.text:
        return inf
    return speech_recognition.TASK.distance(expected, found)


def _check_preprocessor(expected: Expectation, found: Findings) -> list[Check]:
    """Checks that the shipped tokenizer or processor, if any, gives the saved model's inputs."""
    if not expected.prepared:
        return []
    is_text, limit = expected.request.main_input == "input_ids", expected.request.limit
    what = "tokenizer" if is_text else "processor"
    for library, batches in found.prepared.items():
        # The tokenizers library has every array, whether or not the model takes it.
        has_surplus = library == "transformers" and batches[0].keys() - expected.prepared[0].keys()
        if has_surplus or not _largest_error(expected.prepared, batches) <= _MAX_INPUT_ERROR:
            raise CheckFailed(
                f"Loaded by {library}, the {what} in onnx/ does not give the saved model's inputs."
            )
    cut = f", and cuts a text at {limit} tokens" if limit else ""
    detail = f"gives the saved model's inputs in {' and '.join(found.prepared)}{cut}"
    return [passed(f"onnx {what}", detail)]


def _check_graph(expected: Expectation, found: Findings) -> Check:
    """Checks that no output of the graph is off by more than a bound, on any batch."""
    is_sound = {"input_values", "input_features"} & expected.request.batches[0].keys()
    bound = MAX_ERROR_FOR_SOUND if is_sound else MAX_ERROR
    error = _largest_error(expected.outputs, found.outputs)
    detail = (
        f"off by {error:.1e} of the largest output (bound {bound:g}), on "
        f"{len(expected.outputs)} padded shapes that the export never saw"
    )
    if not error <= bound:
        raise CheckFailed(f"{_UNLIKE}: {detail}.")
    return passed("onnx in onnxruntime", detail)


def _largest_error(expected: list[Batch], found: list[Batch]) -> float:
    """Returns the largest difference in an array, as a share of its largest value in any batch.

    One batch would be a poor scale, since a lone score may be near zero by chance. An array that
    is missing, or has another shape, gives infinity.
    """
    errors = []
    for name in expected[0]:
        shapes = [each[name].shape for each in found if name in each]
        if shapes != [each[name].shape for each in expected]:
            return inf
        wanted, got = (
            np.concatenate([each[name].ravel() for each in side]) for side in (expected, found)
        )
        errors.append(relative_error(wanted, got, order=inf))
    return float(np.max(errors))
