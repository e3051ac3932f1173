"""`weightship promote` points `latest` at a release that a person chose."""

import json
from typing import TYPE_CHECKING

import click

from weightship.cli.options import json_option, no_rollout_option, reason_option, recipe_option

if TYPE_CHECKING:
    from weightship.release.promotion.promote import Promotion


@click.command("promote")
@click.argument("release")
@click.option("--latest", metavar="PATH", help="The link. Default: that of the release's recipe.")
@recipe_option
@reason_option
@no_rollout_option
@json_option
def command(
    release: str,
    recipe: str | None,
    latest: str | None,
    reason: str | None,
    no_rollout: bool,
    as_json: bool,
) -> None:
    """Verify a release and point `latest` at it.

    RELEASE is a folder or URL, an id or its start, or a checkpoint's name. This is an approval, or
    a rollback. A checkpoint that `latest` is moved away from never returns by itself.
    """
    from weightship.flows.api import promote

    promotion = promote(
        release, recipe=recipe, latest=latest, reason=reason, rollout=not no_rollout
    )
    print_promotion(promotion, as_json=as_json)


def print_promotion(promotion: "Promotion", *, as_json: bool) -> None:
    """Prints the result of `promote` or `rollback`, as text or as JSON."""
    from weightship.reports.runs import promotion_as_text

    if as_json:
        summary = {
            "id": promotion.manifest.id,
            "path": promotion.path,
            "latest": promotion.link,
            "previous": promotion.previous,
            "moved": promotion.moved,
            "notes": promotion.notes,
            "rollout": promotion.rollout and promotion.rollout.model_dump(),
            "checks": [check.model_dump() for check in promotion.checks],
        }
        click.echo(json.dumps(summary, default=str))
    else:
        click.echo(promotion_as_text(promotion))
