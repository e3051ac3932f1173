"""weightship promote."""

import json
from pathlib import Path

import click


@click.command("promote")
@click.argument("release")
@click.option("--latest", metavar="PATH", help="The link. Default: that of the release's recipe.")
@click.option("--json", "as_json", is_flag=True, help="Print only JSON.")
def command(release: str, latest: str | None, as_json: bool) -> None:
    """Verify a release and point `latest` at it.

    This is an approval, or a rollback. A release that `latest` is moved away from
    never becomes `latest` again by itself.
    """
    from weightship.service.events import announce_promotion
    from weightship.steps.promote_by_hand import promote_by_hand
    from weightship.steps.promote_in_store import promote_in_store_by_hand
    from weightship.storage.locate import absolute, is_url

    release, link = absolute(release, Path.cwd()), latest and absolute(latest, Path.cwd())
    if is_url(release) or is_url(link or ""):
        promotion = promote_in_store_by_hand(release, link)
    else:
        promotion = promote_by_hand(Path(release), Path(link) if link else None)
    if promotion.moved:
        announce_promotion(promotion.path, promotion.manifest)
    if as_json:
        summary = {
            "id": promotion.manifest.id,
            "path": promotion.path,
            "latest": promotion.link,
            "previous": promotion.previous,
            "moved": promotion.moved,
        }
        click.echo(json.dumps(summary, default=str))
        return
    click.echo(
        f"{promotion.link} {'now' if promotion.moved else 'already'} points at {promotion.path}"
    )
    if promotion.moved and promotion.previous:
        click.echo(f"It pointed at {promotion.previous}")
