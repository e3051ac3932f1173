"""verify-behaviour: runs the staged release beside its unmerged source, and its witness."""

import logging
import time
from collections.abc import Mapping
from typing import Any

from weightship.checkpoints.witness_choice import witness_checks
from weightship.errors import InputError
from weightship.model.libraries import torch_lock
from weightship.model.plan import Plan
from weightship.recipe.loading import from_arguments
from weightship.recipe.model import Verify
from weightship.release.manifest import InputRecord, not_run, of_kind
from weightship.release.proof import witness_proof
from weightship.release.staged import BehaviourResult, Staged
from weightship.tasks._step import step

_log = logging.getLogger(__name__)


@step("verify-behaviour")
@torch_lock()
def verify_behaviour(
    plan: Plan, staged: Staged, verify: Verify | Mapping[str, Any] | None = None
) -> Staged:
    """Proves that the staged model answers like its checkpoint, and is what a witness saw."""
    verify = from_arguments(Verify, verify or {}, "verify_behaviour's verify")
    staged.require_verified("verify_behaviour")
    if not staged.plan or plan.inputs.origin != staged.plan.inputs.origin:
        raise InputError("verify_behaviour takes the plan that save_serving wrote.")
    if not verify.behaviour:
        why = "the recipe sets verify.behaviour: false"
        return staged.adding(checks=of_kind([not_run("behaviour", why)], "behaviour"))
    try:
        found = _take_over_or_check(staged.plan, staged, verify)
    finally:
        plan.inputs.check_unchanged()  # A rewritten input is the likelier cause of a difference.
    checks, witness = of_kind(found.checks, "behaviour"), found.witness
    staged = staged.recording(answers=staged.manifest.answers or found.answers)
    staged.require_verified("verify_behaviour")
    if witness is None:
        return staged.adding(checks=checks, required_checks=verify.required_checks())
    record = InputRecord(role="witness", location=witness.label, digest=witness.sha256())
    witnessed = witness_checks(witness, is_proven=witness_proof(checks) is not None)
    return staged.adding(
        checks=checks, inputs=[record], required_checks=(*verify.required_checks(), *witnessed)
    )


def _take_over_or_check(saved: Plan, staged: Staged, verify: Verify) -> BehaviourResult:
    """Returns save-serving's result if that still holds, and else checks the finished files."""
    # verify-hashes has shown that the files are what the manifest says.
    early = staged.checked_while_writing
    if early and early.holds_for(verify, staged.manifest.files):
        _log.info(
            "Checked the release's behaviour while writing: %.1f s in save-serving, of which "
            "%.1f s beside the writer",
            early.seconds,
            early.seconds_beside_writer,
        )
        return early.result
    from weightship.checks.behaviour import check_behaviour

    started = time.monotonic()
    found = check_behaviour(saved, staged.folder, verify, with_answers=not staged.manifest.answers)
    _log.info(
        "Checked the release's behaviour on the finished files: %.1f s in verify-behaviour",
        time.monotonic() - started,
    )
    return found
