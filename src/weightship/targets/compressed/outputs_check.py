"""Runs an FP8 or int8 folder in transformers, and compares its outputs with two references.

Quantising moves outputs further than most faults do. So with plain activations, the folder must
match `own`, which is the saved model's files around the folder's dequantised weights. With
quantised activations, it need only stay near the saved model.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from weightship.checks.logits import Match, Quality, check_logits
from weightship.checks.task_answers import CannotAnswer, ask, check_answers
from weightship.errors import CheckFailed
from weightship.inference.building import instantiate
from weightship.inference.clients import Runnable
from weightship.inference.decoding import decoder_logits
from weightship.model.architecture import architecture_of
from weightship.model.libraries import torch_lock
from weightship.model.model import Model
from weightship.model.plan import Adapted
from weightship.model_tasks.task import AnyTask
from weightship.processes.isolated import run_isolated
from weightship.release.manifest import Check, not_run
from weightship.targets.compressed.runtime import Outputs, Probe, run_folder
from weightship.targets.target import Reference, worker_threads


def check_generator(
    folder: Path, reference: Reference, own: Adapted, match: Match, quality: Quality
) -> list[Check]:
    """Checks a text generator by its logits, and a vision-language model by a picture too.

    A picture takes a long pass, so it is only compared with `own`. Raises CheckFailed.
    """
    (ids, text_length), task = reference.probe_ids(), reference.task
    name, first, of_own, skipped = f"{folder.name} examples", Probe(ids), [], []
    if task and task.needs_weights:
        examples = task.examples(own.model)
        try:
            of_own = _answers_of(own, reference, task, examples)
            first = Probe(ids, task.name, examples)
        except CannotAnswer as error:
            skipped.append(not_run(name, f"the saved model does not answer its task: {error}"))
    plain, served = _run(folder, own.model, first, Probe(ids))
    with torch_lock():
        own_logits = decoder_logits(own, [ids], range(len(ids)))[0]
    checks = [
        check_logits(match, own_logits, plain.logits),
        check_logits(quality, reference.logits_at(ids[:text_length]), served.logits),
    ]
    if task and of_own:
        checks.append(check_answers(name, match.fault, task, examples, of_own, plain.answers))
    return [*checks, *skipped]


def check_scores(
    folder: Path,
    reference: Reference,
    own: Adapted,
    task: AnyTask,
    match: Match,
    quality: Quality,
    max_error: float,
) -> list[Check]:
    """Checks an embedder or a reranker by its answers to the examples, or raises CheckFailed.

    `max_error` takes the place of the limit on KL in `quality`, since no one reads such a model's
    logits.
    """
    examples, expected = reference.answers(task)
    probe = Probe(task=task.name, examples=examples)
    plain, served = _run(folder, own.model, probe, probe)
    of_own = _answers_of(own, reference, task, examples)
    same = check_answers(match.name, match.fault, task, examples, of_own, plain.answers)
    fault = f"{quality.subject} has lost too much"
    try:
        near = check_answers(
            quality.name, fault, task, examples, expected, served.answers, max_error
        )
    except CheckFailed as error:
        raise CheckFailed(f"{error}\n{quality.hint}") from None
    return [same, near]


def _run(folder: Path, model: Model, plain: Probe, served: Probe) -> list[Outputs]:
    """Has one worker load the export of `model` once, and run both probes on it."""
    with torch_lock():
        class_name, threads = architecture_of(model).name, worker_threads()
    probes = (plain, served)
    return run_isolated(run_folder, folder, class_name, model.trust_remote_code, probes, threads)


@torch_lock()
def _answers_of(
    own: Adapted, reference: Reference, task: AnyTask, examples: Sequence[Any]
) -> list[Any]:
    """Returns the answers of `own`, streamed, through the saved model's tokenizer or processor."""
    runnable = Runnable(own.model, reference.folder, lambda: instantiate(own, streamed=True))
    return ask(task, runnable, examples)
