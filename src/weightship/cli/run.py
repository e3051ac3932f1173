"""`weightship run` makes the release that a recipe describes."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

import click

from weightship.cli.options import release_options
from weightship.errors import Held

if TYPE_CHECKING:
    from weightship.recipe.settings import Recipe
    from weightship.release.manifest import Release


@click.command()
@click.argument("source", metavar="RECIPE_OR_CHECKPOINT")
@click.option("--output", metavar="FOLDER", help="Where the release goes. Needed with no recipe.")
@click.option(
    "--set",
    "assignments",
    multiple=True,
    metavar="KEY=VALUE",
    help="Override a key of the recipe, as in serving.dtype=float32. May be repeated.",
)
@click.option(
    "--promote/--no-promote",
    default=None,
    help="Whether `latest` may move. Default: yes, unless --set changes what is built.",
)
@release_options
def command(
    source: str,
    output: str | None,
    assignments: tuple[str, ...],
    promote: bool | None,
    **options: bool,
) -> None:
    """Make the release that a YAML recipe describes, or with --output, that of a checkpoint.

    The run is recorded on the configured Prefect server, or else on an embedded one.
    """
    from weightship.recipe.fields import CommandLineText
    from weightship.recipe.loading import is_recipe, load_recipe, parse_assignments

    overrides = parse_assignments(assignments)
    overrides |= {} if output is None else {"output": CommandLineText(output)}
    if output is not None and not is_recipe(source):
        # With no recipe to depart from, no setting makes the run a trial.
        loaded = load_recipe({"checkpoint": source}, overrides).model_copy(
            update={"overridden": ()}
        )
    elif Path(source).is_dir():
        raise click.UsageError(f"{source} is a folder. To release it, add --output FOLDER.")
    else:
        loaded = load_recipe(source, overrides)
    release_and_print(loaded.model_copy(update={"promote": promote}), **options)


def release_and_print(recipe: "Recipe", *, dry_run: bool, direct: bool, as_json: bool) -> None:
    """Makes the recipe's release and prints the result, for `run`, `convert` and `derive-ctc`.

    With `dry_run`, it only prints the plan. With `direct`, no Prefect server records the run. If
    the release is held back from going live, the command exits with status 3.
    """
    from weightship.reports.runs import run_as_text

    if direct:
        from weightship.flows.pipeline import make_release

        release = make_release(recipe, dry_run=dry_run)
    else:
        from weightship.flows.local import run_recorded

        release = run_recorded(recipe, dry_run=dry_run)
    click.echo(_as_json(release) if as_json else run_as_text(release))
    if release.state == "held":
        raise click.exceptions.Exit(Held.exit_status)


def _as_json(release: "Release") -> str:
    """Returns what `run --json` prints: the fields of `release` and its manifest, merged."""
    outcome = release.model_dump(mode="json")
    return json.dumps(outcome.pop("manifest") | outcome, indent=2)
