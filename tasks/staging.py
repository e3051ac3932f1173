"""The folder in which a release is built, locked for as long as that takes."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from weightship.checkpoints.inputs import Inputs
from weightship.checkpoints.training.origin import Origin
from weightship.checkpoints.witness_choice import witness_checks
from weightship.errors import InputError
from weightship.recipe.loading import from_arguments
from weightship.recipe.model import Recipe
from weightship.recipe.publishing import Publishing
from weightship.release.destinations.preflight import check_output
from weightship.release.destinations.store import store_for
from weightship.release.manifest import Manifest, Release
from weightship.release.output import output_template
from weightship.release.publish import cache_key, release_in_place
from weightship.release.staged import Staged
from weightship.release.unproven import unproven_checks
from weightship.targets.needs import is_met
from weightship.targets.target import Target
from weightship.tasks._step import step
from weightship.tasks.check_plan import check_store
from weightship.tasks.measure_dataset import required_check_of


@contextlib.contextmanager
def staging(output: str | Path, *, name: str = "release") -> Iterator[Staged]:
    """An empty folder beside `output`. Unless it is published, it goes when the block ends.

    `output` is a folder or an s3:// URL, and may hold `{name}` and `{id}`.
    """
    written = {"name": name, "output": str(output)}
    recipe = from_arguments(Publishing, written, "The call of staging")
    recipe = recipe.model_copy(update={"written": written, "folder": str(Path.cwd())})
    if "{checkpoint}" in recipe.output or "{step}" in recipe.output:
        raise InputError(
            f"staging knows no checkpoint, so {output} may hold only {{name}} and {{id}}."
        )
    draft = Manifest(name=name, origin=Origin(location="", name=""), recipe=written)
    template = output_template(recipe, draft.origin)
    store = store_for(template)
    store.recover(recipe)
    check_output(recipe, template)
    if store.needs_probe:
        check_store(template)
    with store.open_destination(template, None) as destination:
        destination.existing("{id}")  # Refuses a foreign folder before the work, not after.
        yield Staged(recipe=recipe, destination=destination, manifest=draft)


@contextlib.contextmanager
def staging_for(recipe: Recipe, inputs: Inputs, targets: Sequence[Target]) -> Iterator[Staged]:
    key = cache_key(recipe, inputs, [name for target in targets for name in target.libraries])
    draft = Manifest(name=recipe.name, origin=inputs.origin, recipe=recipe.written)
    template = output_template(recipe, inputs.origin)
    with store_for(template).open_destination(template, recipe.staging) as destination:
        yield Staged(
            recipe=recipe, destination=destination, manifest=draft, inputs=inputs, cache_key=key
        )


@step("find-up-to-date")
def find_up_to_date(
    recipe: Recipe, inputs: Inputs, staged: Staged, targets: Sequence[Target]
) -> Release | None:
    """Finds the release that these very files and settings gave before. Reads no weights."""
    required = [name for target in targets for name in target.required_checks()]
    if inputs.checkpoint:
        required += recipe.verify.required_checks()
        if recipe.verify.behaviour:
            required += witness_checks(inputs.witness, is_proven=recipe.verify.needs_witness)
    if recipe.dataset:
        required.append(required_check_of(recipe.dataset))
    release = release_in_place(staged, required)
    unproven = unproven_checks(release.manifest) if release else ()
    # It is built again, so that the checks that an earlier machine could not run are run.
    return None if any(check.needs and is_met(check.needs) for check in unproven) else release
