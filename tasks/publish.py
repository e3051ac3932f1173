"""publish: records a verified release, and renames it into place."""

from collections.abc import Mapping
from typing import Any

from weightship.recipe.loading import from_arguments
from weightship.recipe.publishing import Sign
from weightship.release.manifest import Release, not_run
from weightship.release.publish import check_key, put_in_place
from weightship.release.staged import Staged
from weightship.tasks._step import step


@step("publish")
def publish(
    staged: Staged, *, sign: Sign | Mapping[str, Any] | None = None, overwrite: bool = False
) -> Release:
    """Puts the release at its output, whole or not at all. It must be as verify_hashes saw it."""
    staged.require_verified("publish")
    assert staged.inputs is not None
    key = None if sign is None else from_arguments(Sign, sign, "publish's sign")
    recipe = staged.recipe.model_copy(update={"sign": key, "overwrite": overwrite})
    check_key(recipe, staged.inputs)
    is_skipped = any(check.name == "behaviour" for check in staged.manifest.checks)
    if staged.plan and not is_skipped and "behaviour" not in staged.manifest.assurances:
        staged = staged.adding(checks=[not_run("behaviour", "verify_behaviour was not called")])
    release = put_in_place(staged.replace(recipe=recipe))
    return release.model_copy(update={"checkpoint": staged.manifest.origin.location})
