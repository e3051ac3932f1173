"""Runs an FP8 or int8 folder in transformers, and compares its outputs with two references.

Quantising moves outputs further than most faults do. So with plain activations, the folder must
match `own`, which is the saved model's files around the folder's dequantised weights. That takes
only the first layers, up to one of each kind: the rest is read in the same way, and its tensors and
the config are compared apart. With quantised activations, all layers run, and the folder need only
stay near the saved model.
"""

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from weightship.checks import float16
from weightship.checks.logits import Match, Quality, check_logits
from weightship.checks.task_answers import CannotAnswer, check_answers
from weightship.errors import CheckFailed
from weightship.inference.building import instantiate
from weightship.inference.clients import Runnable
from weightship.model.architecture import architecture_of
from weightship.model.layout import Split
from weightship.model.libraries import explained, isolated, torch_lock
from weightship.model.plan import Adapted
from weightship.model_tasks.task import AnyTask
from weightship.processes.isolated import run_isolated
from weightship.release.manifest import Check, not_run
from weightship.targets.compressed.runtime import Job, Outputs, Probe, Run, run_folder, run_probe
from weightship.targets.target import Reference, worker_threads

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Comparison:
    """An FP8 or int8 folder, its two references, and how near to each it must be.

    Attributes:
        own: The saved model's files around the folder's dequantised weights.
        unread: The stacks of experts that transformers cannot load from the folder.
        match: The criterion for the comparison with `own`.
        quality: The criterion for the comparison with the saved model, `reference`.
    """

    folder: Path
    reference: Reference
    own: Adapted
    unread: tuple[Split, ...]
    match: Match
    quality: Quality


def check_generator(comparison: Comparison) -> list[Check]:
    """Checks a text generator by its logits, and a vision-language model by a picture too.

    A picture takes a long pass, so it is only compared with `own`. Raises CheckFailed.
    """
    reference, match = comparison.reference, comparison.match
    (ids, text_length), task = reference.probe_ids(), reference.task
    name, plain, skipped = f"{comparison.folder.name} examples", Probe(ids), []
    own = _own_runner(comparison)
    if task and task.needs_weights:
        picture = Probe((), task.name, task.examples(comparison.own.model))
        try:
            own(picture, 1)
            plain = replace(picture, ids=ids)
        except CannotAnswer as error:
            skipped.append(not_run(name, f"the saved model does not answer its task: {error}"))
    text = ids[:text_length]
    run, finite = _run(comparison, plain, Probe(text), lambda: reference.logits_at(text))
    of_own = own(plain, run.depth)
    checks = [
        check_logits(match, of_own.logits, run.plain.logits),
        check_logits(comparison.quality, reference.logits_at(text), run.served.logits),
    ]
    if task and plain.examples:
        answers = (of_own.answers, run.plain.answers)
        checks.append(check_answers(name, match.fault, task, plain.examples, *answers))
    return [*checks, *skipped, *finite]


def check_scores(comparison: Comparison, task: AnyTask, max_error: float) -> list[Check]:
    """Checks an embedder or a reranker by its answers to the examples, or raises CheckFailed.

    `max_error` takes the place of the quality criterion's limit on KL, since no one reads such a
    model's logits.
    """
    match, quality = comparison.match, comparison.quality
    examples, expected = comparison.reference.answers(task)
    probe = Probe(task=task.name, examples=examples)
    run, finite = _run(comparison, probe, probe, lambda: None)
    of_own = _own_runner(comparison)(probe, run.depth).answers
    same = check_answers(match.name, match.fault, task, examples, of_own, run.plain.answers)
    fault = f"{quality.subject} has lost too much"
    try:
        near = check_answers(
            quality.name, fault, task, examples, expected, run.served.answers, max_error
        )
    except CheckFailed as error:
        raise CheckFailed(f"{error}\n{quality.hint}") from None
    return [same, near, *finite]


def _run(
    comparison: Comparison, plain: Probe, served: Probe, meanwhile: Callable[[], object]
) -> tuple[Run, list[Check]]:
    """Has one worker run the folder on both probes, and calls `meanwhile` in this process.

    A model that loads in float16 is also run in that dtype. The list holds that check.
    """
    folder, model = comparison.folder, comparison.own.model
    in_float16 = float16.loads_in_float16(comparison.reference.model)
    ids = comparison.reference.probe_ids()[0] if in_float16 else []
    with torch_lock():
        class_name, threads = architecture_of(model).name, worker_threads()
    probes = comparison.reference.probes
    trusted, unread = model.trust_remote_code, comparison.unread
    job = Job(folder, class_name, trusted, unread, plain, served, ids, threads, probes)
    _log.info("Running %s/ in transformers", folder.name)
    run = run_isolated(run_folder, job, meanwhile=meanwhile)
    if run.predictions:
        comparison.reference.record_predictions(f"{folder.name}/", run.predictions)
    if run.answers:
        comparison.reference.record_answers(f"{folder.name}/", run.answers)
    if not in_float16:
        return run, []
    return run, [float16.check_export(folder.name, "transformers", run.overflow, len(ids))]


def _own_runner(comparison: Comparison) -> Callable[[Probe, int], Outputs]:
    """Returns a function that puts a probe to so many first layers of `comparison.own`.

    That model is streamed, and has the saved model's tokenizer or processor.
    """
    own = comparison.own
    module = functools.cache(lambda: instantiate(own, streamed=True))
    runnable = Runnable(own.model, comparison.reference.folder, module)

    def run(probe: Probe, depth: int) -> Outputs:
        """Puts the probe to the first `depth` layers, holding the lock on torch."""
        with torch_lock(), explained(f"transformers cannot run {own.model.label}"), isolated():
            return run_probe(runnable, probe, depth)

    return run
