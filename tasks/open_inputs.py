"""The tasks with which a recipe's run starts. They are quick, and import no torch."""

import contextlib
from collections.abc import Iterator, Sequence

from weightship.checkpoints.inputs import Inputs
from weightship.checkpoints.opening import open_model
from weightship.checkpoints.training.order import Save
from weightship.checkpoints.training.picking import Pick, pick
from weightship.checkpoints.witness_choice import chosen_witness
from weightship.datasets.conversations import read_conversations
from weightship.datasets.opening import open_dataset
from weightship.errors import InputError, NotThere
from weightship.recipe.model import Recipe
from weightship.release.destinations.latest import live_at
from weightship.release.destinations.preflight import check_inputs, check_output
from weightship.release.destinations.published import releases_of
from weightship.release.destinations.store import store_for
from weightship.release.lineage import EarlierReleases
from weightship.release.output import latest_link, output_template
from weightship.release.promotion.ordering import save_of
from weightship.release.publish import check_key
from weightship.release.registries.registry import open_registry
from weightship.storage.locate import locate
from weightship.targets.coreml.target import bundle_inputs
from weightship.targets.target import Target
from weightship.tasks._step import step


@step("check-recipe")
def check_recipe(recipe: Recipe) -> None:
    """Mends what a killed run left. Refuses a `latest`, registry or dataset that cannot work."""
    store_for(recipe.output).recover(recipe)
    for destination in recipe.push:
        open_registry(destination)
    if link := latest_link(recipe):
        store_for(link).check_latest(link)
    if recipe.dataset:
        read_conversations(open_dataset(recipe.dataset))  # Reads up to the first usable record.


@step("pick-checkpoint")
def pick_checkpoint(recipe: Recipe) -> Pick:
    """Finds the newest or best complete checkpoint that the recipe means."""
    with _paths_explained(recipe):
        return pick(recipe, lambda: _served(recipe))


@step("open-inputs")
def open_inputs(recipe: Recipe, picked: Pick, targets: Sequence[Target]) -> Inputs:
    """Holds every input open, so that a trainer may rotate it away, and checks the output."""
    if picked.checkpoint is None:
        assert recipe.coreml is not None
        inputs = bundle_inputs(recipe.coreml)
    else:
        with _paths_explained(recipe):
            inputs = open_model(picked, recipe, EarlierReleases(recipe.output))
    template = recipe.vocab.chat_template
    inputs = inputs.replace(
        chat_template=locate(template).open() if template else None,
        others=tuple(file for target in targets for file in target.inputs()),
    )
    if inputs.checkpoint:
        inputs = inputs.replace(witness=chosen_witness(inputs, recipe.verify))
    check_inputs(recipe, inputs)
    check_key(recipe, inputs)
    check_output(recipe, output_template(recipe, inputs.origin))
    return inputs


def _served(recipe: Recipe) -> Save | None:
    """Returns the live release's checkpoint; with no `latest`, that of the last release made."""
    if link := latest_link(recipe):
        release = live_at(link)
    else:
        release = None
        with contextlib.suppress(InputError):  # The output's own check says what is wrong with it.
            made = (each for each in releases_of(recipe).values() if not each.trial)
            release = max(made, key=lambda each: each.created_at, default=None)
    return save_of(release) if release else None


@contextlib.contextmanager
def _paths_explained(recipe: Recipe) -> Iterator[None]:
    try:
        yield
    except NotThere as error:
        if not recipe.is_from_a_file:
            raise
        start = f"Relative paths start at the recipe's folder, {recipe.folder}."
        raise NotThere(f"{error}\n{start}") from None
