"""`weightship run`."""

import click

from weightship.cli.releasing import execute, release_options


@click.command()
@click.argument("recipe")
@click.option(
    "--set",
    "assignments",
    multiple=True,
    metavar="KEY=VALUE",
    help="Override a key of the recipe, as in serving.dtype=float32. May be repeated.",
)
@release_options
def command(recipe: str, assignments: tuple[str, ...], **options: bool) -> None:
    """Make the release that a YAML recipe describes.

    The run is recorded on the configured Prefect server, or else on an embedded one.
    """
    from weightship.recipe.loading import load_recipe, parse_assignments

    execute(load_recipe(recipe, parse_assignments(assignments)), **options)
