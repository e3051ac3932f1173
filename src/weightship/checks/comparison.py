"""Compares a release's running model with its source's, and with a witness."""

import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import psutil
import torch

from weightship.checks import averaged, combined, end_to_end, in_float16, load_parity, per_module
from weightship.checks.load_parity import READING_CHECK
from weightship.checks.reference_load import Unreadable, stock_reading
from weightship.checks.tokenization import Tokenized
from weightship.checks.witness.proof import Proof, Witnessed
from weightship.errors import CheckFailed, Error, InputError, first_line
from weightship.inference.building import Pair, instantiate
from weightship.inference.passes import ForwardPass, Pending, Result
from weightship.model.isolation import isolated
from weightship.model.libraries import quietly
from weightship.model.plan import Adapted, Plan
from weightship.progress import in_units
from weightship.release.manifest import Check, not_run, of_kind, passed

# Returns what it found, and raises CheckFailed on a difference.
_Check = Callable[[], list[Check]]
_log = logging.getLogger(__name__)


def start_comparison(
    plan: Plan, release: Adapted, text: Tokenized, proof: Proof | None
) -> Pending[list[Check]]:
    """Raises CheckFailed, now or when it is asked for its result."""
    opening = in_float16.opening_ids(text.release)
    start = functools.partial(_start_models, plan, release, text.ids, opening, text.tokens, proof)
    _log.info("Comparing the release with its source")
    streamed = _attempt(lambda: start(streamed=True))

    def result() -> list[Check]:
        found = streamed if isinstance(streamed, str) else _attempt(streamed.result)
        if isinstance(found, str):
            return _loaded_whole(plan, lambda: start(streamed=False).result(), found)
        return found

    return Pending(() if isinstance(streamed, str) else streamed.passes, result)


def _attempt(work: Callable[[], Result]) -> Result | str:
    """Or why it failed. A model's own code may do anything with its weights."""
    try:
        with quietly(), isolated(), torch.no_grad():
            return work()
    except Error:
        raise
    except Exception as error:
        return first_line(error)


def _loaded_whole(plan: Plan, check: _Check, reason: str) -> list[Check]:
    models = 2 + 2 * len(plan.averaged)
    needed = 4 * models * sum(tensor.numel for tensor in plan.source.model.tensors.values())
    if needed < 0.8 * psutil.virtual_memory().available:
        _log.info("Loading both models whole, because streaming failed: %s", reason)
        if not isinstance(found := _attempt(check), str):
            return found
        reason = found
    else:
        reason += f"; loaded whole, the models would need {in_units(needed)} of memory"
    raise InputError(
        f"The behaviour check cannot run {plan.architecture}: {reason}\n"
        "To release it unproven, set verify.behaviour: false."
    )


def _start_models(
    plan: Plan,
    release: Adapted,
    text_ids: list[int],
    opening: list[int],
    tokens: int,
    proof: Proof | None,
    *,
    streamed: bool,
) -> Pending[list[Check]]:
    (expected, *others), reference, check_reading = _reference(plan, streamed)
    if how_combined := plan.source.combine:
        weights = [adapter.weight for adapter in plan.source.adapters]
        for source in (expected, *others):
            combined.combine_adapters(source, weights, how_combined)
    if others:
        averaged.average_into_first([expected, *others])
    found = instantiate(release, streamed=streamed)
    pair = Pair(expected, found, plan.source, release, text_ids, tokens, reference)
    how = "streamed" if streamed else "loaded whole"
    loads = passed("loads in transformers", f"no tensor is missing or misshapen ({how})")
    for source in (expected, *others):
        per_module.prepare(replace(pair, source=source))

    modules = functools.cache(functools.partial(per_module.check, pair))
    witnessed = proof.start(pair, streamed) if proof else Pending((), Witnessed)
    spares_the_source = proof and proof.has_the_outputs
    if spares_the_source:
        passes: Sequence[ForwardPass] = [modules]  # With no forward pass, it reads for itself.
        checks: list[_Check] = [modules]
    else:
        outputs = end_to_end.start(pair)
        # The forward passes come first: they keep the columns that the per-module check reads.
        passes, checks = outputs.passes, [outputs.result, modules]
    checks.insert(0, functools.partial(check_reading, pair))
    if others:
        checks.append(functools.partial(averaged.check, 1 + len(others), pair))
    finite = in_float16.start(plan, pair, opening, streamed=streamed)

    def result() -> list[Check]:
        done, verdict = _run_checks(checks), witnessed.result()
        if spares_the_source and not end_to_end.is_settled_by(verdict.distance):
            # A new one: the witness check has given the first the attention of training.
            again = replace(pair, release=instantiate(release, streamed=streamed))
            done += end_to_end.start(again).result()
        # Last, so that float16 is not blamed for a fault that float32 shows too.
        return [loads, *done, *verdict.checks, *finite.result()]

    return Pending([*passes, *witnessed.passes, *finite.passes], result)


def _reference(plan: Plan, streamed: bool) -> tuple[list[Any], str, Callable[[Pair], list[Check]]]:
    """Each checkpoint's model, whose reading they are, and the check of our own reading."""
    plans = (plan, *plan.averaged)
    subject = "the mean of the checkpoints, each" if plan.averaged else "the checkpoint"
    try:
        readings = [stock_reading(each, streamed=streamed) for each in plans]
    except Unreadable as why:
        skipped = not_run(
            READING_CHECK, f"the reference is weightship's own reading, because {why}"
        )
        own = [instantiate(each.source, streamed=streamed) for each in plans]
        return (
            own,
            f"{subject} as weightship reads it",
            lambda _: [*of_kind([skipped], "reference load")],
        )
    reference = f"{subject} as transformers and PEFT read it"
    modules = [reading.module for reading in readings]
    return modules, reference, functools.partial(load_parity.check, readings[0])


def _run_checks(checks: Sequence[_Check]) -> list[Check]:
    """All of them, even after one fails: a later one may name the tensors at fault."""
    results, failures = [], []
    for check in checks:
        try:
            results += check()
        except CheckFailed as failure:
            failures.append(str(failure))
    if failures:
        raise CheckFailed("\n".join(failures))
    return results
