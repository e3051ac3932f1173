"""The options that several commands share."""

from collections.abc import Callable
from typing import Any

import click

json_option = click.option("--json", "as_json", is_flag=True, help="Print only JSON.")
recipe_option = click.option(
    "--recipe",
    metavar="FILE",
    help="The recipe, or the folder, whose release is named. Default: the recipes here.",
)
reason_option = click.option("--reason", metavar="TEXT", help="Goes into the history of `latest`.")
no_rollout_option = click.option(
    "--no-rollout", is_flag=True, help="Leave the recipe's rollout to its next run."
)


def release_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds --dry-run, --direct and --json to a command that makes a release."""
    dry_run = click.option(
        "--dry-run", is_flag=True, help="Check the inputs and print the plan; write nothing."
    )
    direct = click.option("--direct", is_flag=True, help="Run the same steps without Prefect.")
    return dry_run(direct(json_option(command)))
