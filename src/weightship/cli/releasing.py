"""What `run`, `convert` and `derive-ctc` share: their options, and the run itself."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from weightship.errors import Held

if TYPE_CHECKING:
    from weightship.recipe.model import Recipe
    from weightship.release.manifest import Release

json_option = click.option("--json", "as_json", is_flag=True, help="Print only JSON.")
recipe_option = click.option(
    "--recipe",
    metavar="FILE",
    help="The recipe, or the folder, whose release is named. Default: the recipes here.",
)


def release_options(command: Callable[..., Any]) -> Callable[..., Any]:
    dry_run = click.option(
        "--dry-run", is_flag=True, help="Check the inputs and print the plan; write nothing."
    )
    direct = click.option("--direct", is_flag=True, help="Run the same steps without Prefect.")
    return dry_run(direct(json_option(command)))


def execute(recipe: "Recipe", *, dry_run: bool, direct: bool, as_json: bool) -> None:
    """Makes the recipe's release and prints the result. A held release has its own exit status."""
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
    import json

    outcome = release.model_dump(mode="json")
    return json.dumps(outcome.pop("manifest") | outcome, indent=2)
