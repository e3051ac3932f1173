"""Decides whether a run may replace the release at its output. Nothing here writes."""

from pathlib import Path

from weightship.errors import Held, InputError, listed
from weightship.release.manifest import Manifest
from weightship.release.promotion.ordering import contest
from weightship.release.promotion.rules import is_judged_against, reason_to_keep
from weightship.release.staged import Staged
from weightship.release.unproven import unproven_checks, why_unproven


def check_replaceable(
    staged: Staged, existing: Manifest, candidate: Manifest, obstacle: str
) -> None:
    """Raises unless the candidate may replace the occupant of its output.

    A run asks twice: before it builds, when the candidate has no files yet, and as it publishes.

    Args:
        obstacle: What the output holds in place of the candidate, in words for the message.
    """
    recipe, path = staged.recipe, staged.destination.path(candidate.id)
    dependents = staged.destination.dependents(candidate.id, existing, recipe)
    if dependents is None:
        raise InputError(
            f"The output {path} holds {obstacle}, and nothing in a store is overwritten.\n"
            "Choose another output, or remove it yourself."
        )
    if added := dependents.added_files:
        raise InputError(
            f"The output {path} holds {obstacle}. These were added to it, and are never "
            f"deleted:{listed(added)}\nMove them out of it, or choose another output."
        )
    if recipe.overwrite and (unproven := unproven_checks(candidate)):
        raise Held(
            f"The release at {path} stays, and this one is not kept: {why_unproven(unproven)}.\n"
            "Run it on a machine that can, or put {id} in the output to keep both."
        )
    compared = contest(candidate, existing, staged.inputs)
    if reason := reason_to_keep(recipe, compared, is_linked=bool(dependents.links)):
        raise InputError(
            f"The output {path} holds {obstacle}, which is not replaced: {reason}.\n"
            "Put {id} in the output, to give each release its own folder, or move this one away."
        )
    # A trial with fewer checks has the id of the real release, and must not stand in its way.
    if not recipe.overwrite and not (existing.trial and existing.id == candidate.id):
        raise InputError(
            f"The output {path} holds {obstacle}.\n"
            "Set overwrite: true to replace it, or choose another output."
        )
    # With no files yet, it is only being looked for. It is judged once it is built.
    if recipe.evaluate and candidate.id != existing.id and candidate.files:
        _check_no_worse(path, existing, candidate)


def _check_no_worse(path: Path | str, existing: Manifest, candidate: Manifest) -> None:
    """Raises unless the gate has compared the candidate with this very occupant, and passed it."""
    evaluation = candidate.evaluation
    if evaluation is None or not is_judged_against(evaluation, existing):
        raise InputError(f"The output {path} was replaced during this run.\nRun again.")
    if evaluation.is_worse:
        raise Held(
            f"{' '.join(evaluation.sentences())}\nThat release stays at {path}, and this one is "
            "not kept. Put {id} in the output to keep both, or replace it all the same with "
            "--set evaluate= --promote."
        )
