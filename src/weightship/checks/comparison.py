"""Proves that a release's model computes what its source does, and what its witness recorded.

transformers and PEFT load both models. These checks then run, in this order:

1. `load_parity`: the settings, and the tensors that no merge changes, are the checkpoint's.
2. `end_to_end`: whole forward passes agree. The bounds are loose, and catch faults of wiring.
3. `per_module`: each merged layer is PEFT's own, but for one rounding. This bound is the tight one.
4. `averaged`, for an average: every other tensor is the mean of the checkpoints'.
5. `witness`, if there is one: the release is the model that was in the trainer's memory.
6. `in_float16`, for a release that is served in that dtype: its outputs are finite in it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from weightship.checks import averaged, combined, end_to_end, in_float16, load_parity, per_module
from weightship.checks.end_to_end import EndToEndCheck
from weightship.checks.reference_load import ReferenceLoad, Unreadable, stock_reading
from weightship.checks.witness.proof import Proof, Witnessed
from weightship.errors import CheckFailed
from weightship.inference.building import Pair, instantiate
from weightship.inference.passes import ForwardPass, passes_of
from weightship.model.plan import Adapted, Plan
from weightship.release.manifest import Check, not_run, of_kind, passed


class ModelComparison:
    """The checks above as `PreparedWork`: making one loads the models, and `result` judges them.

    Args:
        release: The release as it was read back from its files.
        proof: The check against the witness, if there is a witness.
        text_ids: The probe texts, tokenized.
        opening_ids: The ids that a request starts with, for the pass in float16.
        tokens: How many ids the source knows.
        streamed: Whether the weights stay on disk until an operation needs them.
    """

    def __init__(
        self,
        plan: Plan,
        release: Adapted,
        *,
        proof: Proof | None,
        text_ids: list[int],
        opening_ids: list[int],
        tokens: int,
        streamed: bool,
    ) -> None:
        self._streamed = streamed
        self._reference = reference = _load_reference(plan, streamed)
        self._pair = pair = Pair(
            source=reference.models[0],
            release=instantiate(release, streamed=streamed),
            planned=plan.source,
            written=release,
            text_ids=text_ids,
            tokens=tokens,
            reference=reference.description,
        )
        for model in reference.models:
            per_module.prepare(replace(pair, source=model))
        self._per_module = ForwardPass(per_module.check, pair)
        self._witness = proof.prepare(pair, streamed) if proof else None
        # A witness that holds the source's logits saves the pass through the source.
        self._end_to_end = None if proof and proof.has_the_outputs else EndToEndCheck(pair)
        self._float16 = in_float16.prepare(plan, pair, opening_ids, streamed=streamed)

        # The end-to-end passes keep the columns that the per-module check probes. Without those
        # passes, that check reads every layer itself, and so counts as a pass.
        main_passes = passes_of(self._end_to_end) or [self._per_module]
        self.passes = [*main_passes, *passes_of(self._witness, self._float16)]

    def result(self) -> list[Check]:
        """Returns the checks that passed, or raises CheckFailed."""
        how = "streamed" if self._streamed else "loaded whole"
        checks = [passed("loads in transformers", f"no tensor is missing or misshapen ({how})")]
        checks += _run_all(
            self._check_load_parity,
            self._check_end_to_end,
            self._per_module.result,
            self._check_average,
        )
        witnessed = self._witness.result() if self._witness else Witnessed()
        if not self._end_to_end and not end_to_end.is_settled_by(witnessed.distance):
            checks += self._check_end_to_end_after_all()
        checks += witnessed.checks
        if self._float16:  # Last, so that float16 is not blamed for a fault that float32 shows too.
            checks += self._float16.result()
        return checks

    def _check_load_parity(self) -> list[Check]:
        reading = self._reference.reading
        if isinstance(reading, ReferenceLoad):
            return load_parity.check(reading, self._pair)
        why = f"the reference is weightship's own reading, because {reading}"
        return [*of_kind([not_run(load_parity.READING_CHECK, why)], "reference load")]

    def _check_end_to_end(self) -> list[Check]:
        return self._end_to_end.result() if self._end_to_end else []

    def _check_average(self) -> list[Check]:
        count = len(self._reference.models)
        return averaged.check(count, self._pair) if count > 1 else []

    def _check_end_to_end_after_all(self) -> list[Check]:
        """Runs the source too, because the release is not close enough to the witness's logits."""
        # A fresh model: the witness check has given the first one the attention of training.
        release = instantiate(self._pair.written, streamed=self._streamed)
        return EndToEndCheck(replace(self._pair, release=release)).result()


@dataclass(frozen=True)
class _Reference:
    """The loaded source, which the release must answer like.

    Attributes:
        models: One for each checkpoint. In an average, the first runs on the layers of them all.
        description: What the reference is and who read it, for the report.
        reading: How transformers and PEFT read the first checkpoint, or else why they could not.
    """

    models: list[Any]
    description: str
    reading: ReferenceLoad | str


def _load_reference(plan: Plan, streamed: bool) -> _Reference:
    """Loads the source from its input files, or from the plan if transformers cannot read those."""
    plans = (plan, *plan.averaged)
    subject = "the mean of the checkpoints, each" if plan.averaged else "the checkpoint"
    try:
        readings = [stock_reading(each, streamed=streamed) for each in plans]
    except Unreadable as why:
        models = [instantiate(each.source, streamed=streamed) for each in plans]
        reference = _Reference(models, f"{subject} as weightship reads it", str(why))
    else:
        models = [reading.module for reading in readings]
        reference = _Reference(models, f"{subject} as transformers and PEFT read it", readings[0])
    if plan.source.combine:
        weights = [adapter.weight for adapter in plan.source.adapters]
        for model in models:
            combined.combine_adapters(model, weights, plan.source.combine)
    if plan.averaged:
        averaged.average_into_first(models)
    return reference


def _run_all(*checks: Callable[[], list[Check]]) -> list[Check]:
    """Runs every check, even after one fails, since a later one may name the tensors at fault."""
    results, failures = [], []
    for check in checks:
        try:
            results += check()
        except CheckFailed as failure:
            failures.append(str(failure))
    if failures:
        raise CheckFailed("\n".join(failures))
    return results
