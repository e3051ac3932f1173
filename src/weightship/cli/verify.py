"""`weightship verify`."""

import json

import click

from weightship.cli.releasing import check_lines, json_option


@click.command()
@click.argument("release")
@json_option
def command(release: str, as_json: bool) -> None:
    """Check that a release is whole and unchanged.

    Reads every file back, and names each changed, missing or extra file and changed tensor.
    """
    from weightship.release.verification import Damaged, verify_release

    try:
        manifest, checks = verify_release(release)
    except Damaged as damage:
        if as_json:
            click.echo(json.dumps({"ok": False, "faults": damage.faults}, indent=2))
        raise
    if as_json:
        records = [check.model_dump() for check in checks]
        click.echo(json.dumps({"ok": True, "id": manifest.id, "checks": records}, indent=2))
    else:
        click.echo("\n".join([*check_lines(checks), f"Verified: {release} (id {manifest.id})"]))
