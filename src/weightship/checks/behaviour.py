"""The behaviour check: a release must tokenize and answer like its source, and like its witness.

This module puts the parts together. `tokenization` compares the tokenizers, `comparison` the
models, and `server.recording` records the answers that `verify --server` will expect.
`while_writing` runs the same check on shards that are still being written.
"""

import contextlib
import functools
import logging
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from weightship.checkpoints.witness_choice import chosen_witness
from weightship.checks import in_float16, tokenization
from weightship.checks.comparison import ModelComparison
from weightship.checks.reference_files import read_back
from weightship.checks.server.recording import AnswerRecording
from weightship.checks.witness.proof import Proof
from weightship.errors import Error, InputError, first_line
from weightship.inference.passes import can_run_side_by_side, pass_threads, passes_of
from weightship.model.isolation import isolated
from weightship.model.libraries import quietly
from weightship.model.plan import Adapted, Plan
from weightship.progress import in_units
from weightship.recipe.model import Verify
from weightship.release.manifest import Check
from weightship.release.staged import BehaviourResult

_log = logging.getLogger(__name__)


def check_behaviour(
    plan: Plan, folder: Path, verify: Verify, *, with_answers: bool
) -> BehaviourResult:
    """Checks the finished release in `folder`, and raises CheckFailed if it differs."""
    release = read_back(plan, folder)
    check = BehaviourCheck(plan, release, folder, verify, with_answers=with_answers)
    if can_run_side_by_side(plan):
        with pass_threads(check.passes) as start_passes:
            start_passes()
    return check.result()


class BehaviourCheck:
    """The whole check as `PreparedWork`. Both making one and `result` may raise CheckFailed.

    The models are streamed: their weights stay on disk. If a model's code cannot run that way,
    `result` loads the models whole and compares them again.
    """

    def __init__(
        self, plan: Plan, release: Adapted, folder: Path, verify: Verify, *, with_answers: bool
    ) -> None:
        self._plan = plan
        self._witness = witness = chosen_witness(plan.inputs, verify)
        text = tokenization.check(plan, release.model, folder, verify.prompts)
        self._tokenization = text.check  # `text` is not kept, because its tokenizers are large.
        self._load_models = functools.partial(
            ModelComparison,
            plan,
            release,
            proof=Proof(witness, plan, folder, text.source, verify) if witness else None,
            text_ids=text.ids,
            opening_ids=in_float16.opening_ids(text.release),
            tokens=text.tokens,
        )
        _log.info("Comparing the release with its source")
        self._streamed: ModelComparison | None = None
        self._streaming_failure = ""
        try:
            with _running_model_code():
                self._streamed = self._load_models(streamed=True)
        except _ModelCodeFailed as failure:
            self._streaming_failure = str(failure)
        self._answers = AnswerRecording(plan, release, text.release if with_answers else None)
        self.passes = passes_of(self._streamed, self._answers)

    def result(self) -> BehaviourResult:
        """Returns the checks that passed, with the recorded answers."""
        checks = (self._tokenization, *self._compare_models())
        return BehaviourResult(checks, self._witness, self._answers.result())

    def _compare_models(self) -> list[Check]:
        if self._streamed:
            try:
                with _running_model_code():
                    return self._streamed.result()
            except _ModelCodeFailed as failure:
                self._streaming_failure = str(failure)
        return self._compare_models_in_memory()

    def _compare_models_in_memory(self) -> list[Check]:
        plan, reason = self._plan, self._streaming_failure
        models = 2 + 2 * len(plan.averaged)
        needed = 4 * models * sum(tensor.numel for tensor in plan.source.model.tensors.values())
        if needed >= 0.8 * psutil.virtual_memory().available:
            memory = f"loaded whole, the models would need {in_units(needed)} of memory"
            raise _cannot_run(plan, f"{reason}; {memory}")
        _log.info("Loading both models whole, because streaming failed: %s", reason)
        try:
            with _running_model_code():
                return self._load_models(streamed=False).result()
        except _ModelCodeFailed as failure:
            raise _cannot_run(plan, str(failure)) from None


class _ModelCodeFailed(Exception):
    """transformers or PEFT raised an error, which is no verdict on the release."""


@contextlib.contextmanager
def _running_model_code() -> Iterator[None]:
    """Isolates a model's code, and turns whatever that code raises into `_ModelCodeFailed`."""
    try:
        with quietly(), isolated(), torch.no_grad():
            yield
    except Error:
        raise
    except Exception as error:  # A model's own code may do anything with its weights.
        raise _ModelCodeFailed(first_line(error)) from error


def _cannot_run(plan: Plan, reason: str) -> InputError:
    return InputError(
        f"The behaviour check cannot run {plan.architecture}: {reason}\n"
        "To release it unproven, set verify.behaviour: false."
    )
