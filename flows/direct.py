"""The release pipeline with no Prefect and no server."""

import signal

from weightship.flows.pipeline import run_pipeline
from weightship.interrupts import insisting
from weightship.recipe.loading import RecipeSource, load_recipe
from weightship.release.manifest import Release


def run(recipe: RecipeSource, *, dry_run: bool = False) -> Release:
    """Makes the release that a recipe describes, or finds it up to date.

    Args:
        recipe: The path of a YAML file, or a mapping with the same keys.
        dry_run: Check the inputs and say what would change, but write nothing.

    Raises:
        weightship.Error: For every expected failure. No release is left behind.
    """
    with insisting(signal.SIGINT):
        return run_pipeline(load_recipe(recipe), dry_run=dry_run)
