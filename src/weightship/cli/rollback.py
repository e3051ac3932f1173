"""`weightship rollback` moves `latest` back to the release that was live before."""

import click

from weightship.cli.options import json_option, no_rollout_option, reason_option
from weightship.cli.promote import print_promotion


@click.command("rollback")
@click.argument("recipe")
@reason_option
@no_rollout_option
@json_option
def command(recipe: str, reason: str | None, no_rollout: bool, as_json: bool) -> None:
    """Move `latest` back to the release that was live before.

    RECIPE is a recipe's file, its `latest`, or the folder of its releases. That release is
    verified first. A second rollback goes one further back.
    """
    from weightship.flows.api import rollback

    print_promotion(rollback(recipe, reason=reason, rollout=not no_rollout), as_json=as_json)
