"""The behaviour check: a release must tokenize and answer like its source, and like its witness.

`BehaviourCheck` compares the tokenizers, has `ModelComparison` compare the models, and records the
answers that `verify --server` will expect. The models' checks run in this order:

1. `load_parity`: the settings, and the tensors that no merge changes, are the checkpoint's.
2. `end_to_end`: whole forward passes agree. The bounds are loose, and catch faults of wiring.
3. `per_module`: each merged layer is PEFT's own, but for one rounding. This bound is the tight one.
4. `load_parity.check_average`, for an average: every other tensor is the mean of the checkpoints'.
5. `new_tokens`, if the recipe adds any: the release has a row for each.
6. `witness`, if there is one: the release is the model that was in the trainer's memory.
7. `task_answers`: the call that the model's users make gives the same answers, from raw input.
8. `float16_pass`, for a release that is served in that dtype: its outputs are finite in it.

`while_writing` runs the same check on shards that are still being written.
"""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from weightship.checkpoints.witness_choice import choose_witness
from weightship.checks import (
    end_to_end,
    float16_pass,
    load_parity,
    new_tokens,
    per_module,
    tokenization,
)
from weightship.checks.end_to_end import EndToEndCheck
from weightship.checks.independent_reader import read_release
from weightship.checks.loaded_models import SourceAndRelease
from weightship.checks.reference_load import CannotLoadReference, ReferenceLoad, load_reference
from weightship.checks.reference_merge import average_into_first, combine_adapters
from weightship.checks.server.recording import ProbeRecording
from weightship.checks.task_answers import check_task
from weightship.checks.witness.check import WitnessCheck, WitnessResult
from weightship.errors import CheckFailed, Error, InputError, first_line
from weightship.inference.building import instantiate
from weightship.inference.passes import ForwardPass, can_run_side_by_side, pass_threads, passes_of
from weightship.model.libraries import isolated, quietly
from weightship.model.plan import Adapted, Plan
from weightship.progress import format_size
from weightship.recipe.settings import Verify
from weightship.release.manifest import Check, not_run, passed, with_kind
from weightship.release.staged import BehaviourResult
from weightship.resources import available_memory

_log = logging.getLogger(__name__)


def check_behaviour(plan: Plan, folder: Path, verify: Verify) -> BehaviourResult:
    """Checks that the release in `folder` tokenizes and answers like the plan's source model.

    If the checkpoint has a witness, the release is compared with that too.

    Raises:
        CheckFailed: The release differs.
        InputError: The models cannot be run here, or the witness cannot be used.
    """
    release = read_release(plan, folder)
    check = BehaviourCheck(plan, release, folder, verify)
    if can_run_side_by_side(plan):
        with pass_threads(check.passes) as start_passes:
            start_passes()
    return check.result()


class BehaviourCheck:
    """The whole behaviour check of one release, as `PreparedWork`.

    Making one compares the tokenizers and loads the models, and `result` compares the models. Both
    may raise CheckFailed.

    The models are streamed: their weights stay on disk. If a model's code cannot run that way,
    `result` loads the models whole and compares them again.
    """

    def __init__(self, plan: Plan, release: Adapted, folder: Path, verify: Verify) -> None:
        self._plan = plan
        self._witness = witness = choose_witness(plan.inputs, verify)
        tokenized = tokenization.check(plan, release.model, folder, verify.prompts)
        self._tokenization = tokenized.check  # The source's tokenizer is large, and is not kept.
        self._load_models = functools.partial(
            ModelComparison,
            plan,
            release,
            check_task=functools.partial(
                check_task,
                plan,
                release,
                folder,
                tokenizer=tokenized.release,
                is_retokenized=tokenized.is_changed,
            ),
            check_new_tokens=functools.partial(new_tokens.check, plan, tokenizer=tokenized.release),
            witness_check=WitnessCheck(witness, plan, folder, tokenized.source, verify)
            if witness
            else None,
            text_ids=tokenized.ids,
            opening_ids=float16_pass.opening_ids(tokenized.release),
            source_vocab_size=tokenized.source_vocab_size,
        )
        _log.info("Comparing the release with its source")
        self._streamed: ModelComparison | None = None
        self._streaming_failure = ""
        try:
            with _running_model_code():
                self._streamed = self._load_models(streamed=True)
        except _ModelCodeFailed as failure:
            self._streaming_failure = str(failure)
        self._answers = ProbeRecording(plan, release, tokenized.release)
        self.passes = passes_of(self._streamed, self._answers)

    def result(self) -> BehaviourResult:
        """Compares the release's model with its source, and returns the results of all the checks.

        The result also has the witness file that was used, and any answers recorded for
        `verify --server`. Raises CheckFailed if the models differ.
        """
        checks = (self._tokenization, *self._compare_models())
        return BehaviourResult(checks, self._witness, self._answers.result())

    def _compare_models(self) -> list[Check]:
        """Compares the release's model with its source's, and returns the results of the checks.

        It first tries with the weights left on disk. If the model's code cannot run that way, both
        models are loaded into memory.
        """
        if self._streamed:
            try:
                with _running_model_code():
                    return self._streamed.result()
            except _ModelCodeFailed as failure:
                self._streaming_failure = str(failure)
        return self._compare_models_in_memory()

    def _compare_models_in_memory(self) -> list[Check]:
        """Loads the source and the release into memory in float32, and compares them.

        This is the fallback for a model that cannot run with its weights on disk. Raises InputError
        if the models would not fit into the free memory, or if their code fails here too.
        """
        plan, reason = self._plan, self._streaming_failure
        models = 2 + 2 * len(plan.averaged)
        needed = 4 * models * sum(tensor.numel for tensor in plan.source.model.tensors.values())
        if needed >= 0.8 * available_memory():
            memory = f"loaded whole, the models would need {format_size(needed)} of memory"
            raise _cannot_run_error(plan, f"{reason}; {memory}")
        _log.info("Loading both models whole, because streaming failed: %s", reason)
        try:
            with _running_model_code():
                return self._load_models(streamed=False).result()
        except _ModelCodeFailed as failure:
            raise _cannot_run_error(plan, str(failure)) from None


class ModelComparison:
    """The comparison of the release's model with the source's and the witness, as `PreparedWork`.

    Making one loads the models, and `result` compares their settings, weights and outputs.

    Args:
        release: The release as it was read back from its files.
        check_task: Takes the running source, and compares the answers to the task's examples.
        check_new_tokens: Takes the loaded models, and has the release read the added tokens.
        witness_check: The check against the witness, or None if there is no witness.
        text_ids: The probe texts, tokenized.
        opening_ids: The ids that a request starts with, for the pass in float16.
        source_vocab_size: How many token ids the source knows.
        streamed: Whether the weights stay on disk until an operation needs them.
    """

    def __init__(
        self,
        plan: Plan,
        release: Adapted,
        *,
        check_task: Callable[[Any], list[Check]],
        check_new_tokens: Callable[[SourceAndRelease], list[Check]],
        witness_check: WitnessCheck | None,
        text_ids: list[int],
        opening_ids: list[int],
        source_vocab_size: int,
        streamed: bool,
    ) -> None:
        self._streamed, self._check_task = streamed, check_task
        self._check_new_tokens = check_new_tokens
        self._reference = reference = _prepare_reference(plan, streamed)
        self._pair = pair = SourceAndRelease(
            source=reference.models[0],
            release=instantiate(release, streamed=streamed),
            planned=plan.source,
            written=release,
            text_ids=text_ids,
            source_vocab_size=source_vocab_size,
            reference_label=reference.description,
        )
        for model in reference.models:
            per_module.prepare(replace(pair, source=model))
        self._per_module = ForwardPass(per_module.check, pair)
        self._witness = witness_check.prepare(pair, streamed) if witness_check else None
        # A witness that holds the source's logits saves the pass through the source.
        self._end_to_end = (
            None if witness_check and witness_check.has_source_logits else EndToEndCheck(pair)
        )
        self._float16 = float16_pass.prepare(plan, pair, opening_ids, streamed=streamed)

        # The end-to-end passes keep the columns that the per-module check probes. Without those
        # passes, that check reads every layer itself, and so counts as a pass.
        main_passes = passes_of(self._end_to_end) or [self._per_module]
        self.passes = [*main_passes, *passes_of(self._witness, self._float16)]

    def result(self) -> list[Check]:
        """Compares the release with its source and any witness, and returns the checks' results.

        The checks cover the settings, the weights and the outputs, and overflow in a float16
        release. Raises CheckFailed if any fails.
        """
        how = "streamed" if self._streamed else "loaded whole"
        checks = [passed("loads in transformers", f"no tensor is missing or misshapen ({how})")]
        checks += _run_all(
            self._check_load_parity,
            self._check_end_to_end,
            self._per_module.result,
            self._check_average,
            lambda: self._check_new_tokens(self._pair),
        )
        witness_result = self._witness.result() if self._witness else WitnessResult()
        if not self._end_to_end and not end_to_end.is_settled_by(witness_result.distance):
            checks += self._check_end_to_end_after_all()
        checks += witness_result.checks
        checks += self._check_task(self._pair.source)
        if self._float16:  # Last, so that float16 is not blamed for a fault that float32 shows too.
            checks += self._float16.result()
        return checks

    def _check_load_parity(self) -> list[Check]:
        """Checks that weightship read the checkpoint's settings and weights as transformers does.

        Only the tensors that no merge changes are compared, in slices. If transformers and PEFT
        could not load the checkpoint, the check is reported as not run.
        """
        loaded = self._reference.loaded
        if isinstance(loaded, ReferenceLoad):
            return load_parity.check(loaded, self._pair)
        why = f"the reference is weightship's own reading, because {loaded}"
        return [*with_kind([not_run(load_parity.NAME, why)], "reference load")]

    def _check_end_to_end(self) -> list[Check]:
        """Checks that a whole forward pass gives close outputs in the source and the release.

        Returns an empty list if the source is not run, because the witness already holds its
        logits.
        """
        return self._end_to_end.result() if self._end_to_end else []

    def _check_average(self) -> list[Check]:
        """Checks that a release made by averaging checkpoints holds the mean of their tensors.

        It compares slices of the tensors that no adapter changes. Returns an empty list for a
        release of a single checkpoint.
        """
        count = len(self._reference.models)
        return load_parity.check_average(count, self._pair) if count > 1 else []

    def _check_end_to_end_after_all(self) -> list[Check]:
        """Runs a whole forward pass in the source and the release, and compares the outputs.

        This check is skipped at first if the witness holds the source's logits. It runs here when
        the release turns out not to be close enough to those logits.
        """
        # A fresh model: the witness check has given the first one the attention of training.
        release = instantiate(self._pair.written, streamed=self._streamed)
        return EndToEndCheck(replace(self._pair, release=release)).result()


@dataclass(frozen=True)
class _Reference:
    """The loaded source, which the release must answer like.

    Attributes:
        models: One for each checkpoint. In an average, the first runs on the layers of them all.
        description: What the reference is and who read it, for the report.
        loaded: How transformers and PEFT loaded the first checkpoint, or else why they could not.
    """

    models: list[Any]
    description: str
    loaded: ReferenceLoad | str


def _prepare_reference(plan: Plan, streamed: bool) -> _Reference:
    """Loads the checkpoint as a running model, for the release to be compared with.

    transformers and PEFT load it from the input files. If they cannot, it is built from the tensors
    that weightship read. If the recipe averages checkpoints, or combines adapters by TIES or DARE,
    the loaded model is made to do so too. With `streamed`, the weights stay on disk.
    """
    plans = (plan, *plan.averaged)
    subject = "the mean of the checkpoints, each" if plan.averaged else "the checkpoint"
    try:
        loads = [load_reference(each, streamed=streamed) for each in plans]
    except CannotLoadReference as why:
        models = [instantiate(each.source, streamed=streamed) for each in plans]
        reference = _Reference(models, f"{subject} as weightship reads it", str(why))
    else:
        models = [loaded.module for loaded in loads]
        reference = _Reference(models, f"{subject} as transformers and PEFT read it", loads[0])
    if plan.source.combine:
        weights = [adapter.weight for adapter in plan.source.adapters]
        for model in models:
            combine_adapters(model, weights, plan.source.combine)
    if plan.averaged:
        average_into_first(models)
    return reference


def _run_all(*checks: Callable[[], list[Check]]) -> list[Check]:
    """Runs every check and returns all results, or raises one CheckFailed with all failures.

    It goes on after a failure, because a later check may name the tensors at fault.
    """
    results, failures = [], []
    for check in checks:
        try:
            results += check()
        except CheckFailed as failure:
            failures.append(str(failure))
    if failures:
        raise CheckFailed("\n".join(failures))
    return results


class _ModelCodeFailed(Exception):
    """transformers or PEFT raised an error, which does not show the release to be wrong."""


@contextlib.contextmanager
def _running_model_code() -> Iterator[None]:
    """Wraps a block that loads or runs a model, turning its failures into `_ModelCodeFailed`.

    weightship's own errors pass through. Within the block, warnings are silenced, gradients are
    off, and torch defaults to float32 on the CPU. The random states are restored afterwards.
    """
    try:
        with quietly(), isolated(), torch.no_grad():
            yield
    except Error:
        raise
    except Exception as error:  # A model's own code may do anything with its weights.
        raise _ModelCodeFailed(first_line(error)) from error


def _cannot_run_error(plan: Plan, reason: str) -> InputError:
    """Returns the error for a model that the behaviour check is unable to run."""
    return InputError(
        f"The behaviour check cannot run {plan.architecture}: {reason}\n"
        "To release it unproven, set verify.behaviour: false."
    )
