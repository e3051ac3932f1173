"""verify-behaviour: runs the staged release beside its unmerged source, and its witness."""

import logging
from collections.abc import Mapping
from typing import Any

from weightship.checkpoints.witness_choice import witness_checks
from weightship.errors import InputError
from weightship.model.libraries import taking_turns
from weightship.model.plan import Plan
from weightship.recipe.loading import from_arguments
from weightship.recipe.model import Verify
from weightship.release.manifest import InputRecord, not_run, of_kind
from weightship.release.proof import witness_proof
from weightship.release.staged import Staged
from weightship.tasks._step import step

_log = logging.getLogger(__name__)


@step("verify-behaviour")
@taking_turns()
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
    from weightship.checks.behaviour import check_behaviour

    answers, found = staged.manifest.answers, staged.behaviour
    # verify-hashes has shown that the files are what the manifest says.
    is_current = staged.behaviour_of.items() <= staged.manifest.files.items()
    try:
        if found and found.verify == verify and is_current:
            _log.info("Checked the release's behaviour while writing")
        else:
            found = check_behaviour(staged.plan, staged.folder, verify, with_answers=not answers)
    finally:
        plan.inputs.check_unchanged()  # A rewritten input is the likelier cause of a difference.
    checks, witness = of_kind(found.checks, "behaviour"), found.witness
    staged = staged.recording(answers=answers or found.answers)
    staged.require_verified("verify_behaviour")
    if witness is None:
        return staged.adding(checks=checks, required_checks=verify.required_checks())
    record = InputRecord(role="witness", location=witness.label, digest=witness.sha256())
    witnessed = witness_checks(witness, is_proven=witness_proof(checks) is not None)
    return staged.adding(
        checks=checks, inputs=[record], required_checks=(*verify.required_checks(), *witnessed)
    )
