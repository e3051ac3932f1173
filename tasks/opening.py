"""The tasks with which a run starts: they open its inputs and its staging folder.

They are quick and import no torch, so a run whose release is up to date ends before any heavy
library is loaded.
"""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from weightship.checkpoints.inputs import Inputs
from weightship.checkpoints.opening import open_model
from weightship.checkpoints.training.order import Save
from weightship.checkpoints.training.origin import Origin
from weightship.checkpoints.training.picking import Pick, pick
from weightship.checkpoints.witness_choice import choose_witness, witness_checks
from weightship.datasets.opening import open_dataset
from weightship.errors import InputError, NotThere
from weightship.model_tasks.reading import read_dataset
from weightship.model_tasks.registry import task_named
from weightship.recipe.loading import from_arguments
from weightship.recipe.publishing import Publishing
from weightship.recipe.settings import Recipe
from weightship.release.destinations.lookup import live_at, releases_of
from weightship.release.destinations.preflight import check_inputs, check_output
from weightship.release.destinations.store import store_for
from weightship.release.lineage import EarlierReleases
from weightship.release.manifest import Manifest, Release
from weightship.release.output import latest_link, output_template
from weightship.release.promotion.ordering import save_of
from weightship.release.promotion.rollout_owner import rollout_owner
from weightship.release.proof import unproven_checks
from weightship.release.publish import cache_key, check_signing_key, find_up_to_date_release
from weightship.release.registries.registry import open_registry
from weightship.release.staged import RunningExports, Staged
from weightship.rollout.attempt import check_rollout
from weightship.storage.locate import locate
from weightship.targets.coreml.target import bundle_inputs
from weightship.targets.registry import is_need_met
from weightship.targets.target import Target
from weightship.tasks._step import current_stopwatch, step, timing_steps
from weightship.tasks.checking import dataset_check_name


@step("check-recipe")
def check_recipe(recipe: Recipe) -> None:
    """Raises if the recipe's `task`, `latest`, `dataset`, `push` or `rollout` is unusable.

    It first cleans up what a killed run has left at the output.
    """
    store_for(recipe.output).recover(recipe)
    if recipe.task:
        task_named(recipe.task)
    for destination in recipe.push:
        open_registry(destination)
    check_rollout(recipe)
    if link := latest_link(recipe):
        store_for(link).check_latest(link)
        rollout_owner(link)  # It raises if its record is damaged.
    if recipe.dataset:
        columns = recipe.evaluate.columns if recipe.evaluate else {}
        read_dataset(open_dataset(recipe.dataset), columns)  # Reads up to the first usable record.


@step("pick-checkpoint")
def pick_checkpoint(recipe: Recipe) -> Pick:
    """Picks the complete checkpoint that the recipe means: the named, newest or best one."""
    with _explaining_relative_paths(recipe):
        return pick(recipe, lambda: _live_checkpoint(recipe))


@step("open-inputs")
def open_inputs(recipe: Recipe, picked: Pick, targets: Sequence[Target]) -> Inputs:
    """Opens the checkpoint, its base, its witness and the run's other input files.

    It also raises if the recipe's output or signing key cannot be used with those inputs. The files
    stay open, so a trainer may delete the checkpoint while the release is built.
    """
    if picked.checkpoint is None:
        assert recipe.coreml is not None
        inputs = bundle_inputs(recipe.coreml)
    else:
        with _explaining_relative_paths(recipe):
            inputs = open_model(picked, recipe, EarlierReleases(recipe.output))
    template = recipe.vocab.chat_template
    inputs = inputs.replace(
        chat_template=locate(template).open() if template else None,
        others=tuple(file for target in targets for file in target.inputs()),
    )
    if inputs.checkpoint:
        inputs = inputs.replace(witness=choose_witness(inputs, recipe.verify))
    check_inputs(recipe, inputs)
    check_signing_key(recipe, inputs)
    check_output(recipe, output_template(recipe, inputs.origin))
    return inputs


@step("check-store")
def check_store(template: str) -> None:
    """Raises unless the storage behind the output location `template` can take a release safely.

    On S3, it tries out conditional writes on a scratch object. On a disk, it does nothing.
    """
    store_for(template).probe(template)


@contextlib.contextmanager
def staging(output: str | Path, *, name: str = "release") -> Iterator[Staged]:
    """Makes an empty staging folder beside `output`, in which the other tasks build a release.

    The folder is locked for the length of the block. Unless it has been published, it is removed
    when the block ends.

    Args:
        output: Where `publish` puts the release: a folder or an s3:// URL. It may hold `{name}` and
            `{id}`.
        name: The release's name.

    Yields:
        The value to pass to `save_serving` or an export.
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
    with (
        store.open_destination(template, None) as destination,
        contextlib.closing(RunningExports()) as exports,
        timing_steps() as stopwatch,
    ):
        destination.existing("{id}")  # Refuses a foreign folder before the work, not after.
        yield Staged(
            recipe=recipe,
            destination=destination,
            manifest=draft,
            running_exports=exports,
            stopwatch=stopwatch,
        )


@contextlib.contextmanager
def staging_for(recipe: Recipe, inputs: Inputs, targets: Sequence[Target]) -> Iterator[Staged]:
    """Makes an empty, locked folder in which a recipe's run builds its release, for this block.

    It is the counterpart of `staging`, which is for a user's own flow. The yielded `Staged` also
    has the inputs, and the cache key by which `find_up_to_date` looks for an earlier release.
    """
    key = cache_key(recipe, inputs, [name for target in targets for name in target.libraries])
    draft = Manifest(name=recipe.name, origin=inputs.origin, recipe=recipe.written)
    template = output_template(recipe, inputs.origin)
    with (
        store_for(template).open_destination(template, recipe.staging) as destination,
        contextlib.closing(RunningExports()) as exports,
    ):
        yield Staged(
            recipe=recipe,
            destination=destination,
            manifest=draft,
            running_exports=exports,
            stopwatch=current_stopwatch(),
            inputs=inputs,
            cache_key=key,
        )


@step("find-up-to-date")
def find_up_to_date(
    recipe: Recipe, inputs: Inputs, staged: Staged, targets: Sequence[Target]
) -> Release | None:
    """Returns the release that the same files and settings gave before, or None to build one.

    An earlier release counts only if it has had every check that the recipe now requires, and
    skipped no export's check that this machine has the means to run. No input weights are read.
    Raises if the output holds something that may not be replaced.
    """
    required = [name for target in targets for name in target.required_checks()]
    if inputs.checkpoint:
        required += recipe.verify.required_checks()
        if recipe.verify.behaviour:
            required += witness_checks(inputs.witness, is_proven=recipe.verify.needs_witness)
    if recipe.dataset:
        required.append(dataset_check_name(recipe.dataset))
    release = find_up_to_date_release(staged, required)
    unproven = unproven_checks(release.manifest) if release else ()
    # If this machine can run a check that an earlier one could not, the release is built again.
    return None if any(check.needs and is_need_met(check.needs) for check in unproven) else release


def _live_checkpoint(recipe: Recipe) -> Save | None:
    """Returns the checkpoint of the live release, or None if there is no such release.

    For a recipe with no `latest`, the last release that was made and is no trial counts as live. A
    trial is a release whose run overrode what the recipe builds.
    """
    if link := latest_link(recipe):
        release = live_at(link)
    else:
        release = None
        with contextlib.suppress(InputError):  # The output's own check says what is wrong with it.
            made = (each for each in releases_of(recipe).values() if not each.trial)
            release = max(made, key=lambda each: each.created_at, default=None)
    return save_of(release) if release else None


@contextlib.contextmanager
def _explaining_relative_paths(recipe: Recipe) -> Iterator[None]:
    """Adds a hint to a NotThere error in this block: relative paths start at the recipe's folder.

    If the recipe did not come from a file, the error is left as it is.
    """
    try:
        yield
    except NotThere as error:
        if not recipe.is_from_a_file:
            raise
        start = f"Relative paths start at the recipe's folder, {recipe.folder}."
        raise NotThere(f"{error}\n{start}") from None
