"""`weightship verify` checks that a release is whole, and that a server runs it."""

import dataclasses
import json

import click

from weightship.cli.options import json_option


@click.command()
@click.argument("release")
@click.option("--public-key", metavar="PEM", help="Require a signature by the key in this file.")
@click.option("--server", metavar="URL", help="Check that this server answers like the release.")
@click.option("--model", metavar="NAME", help="The model's name there, if it serves several.")
@json_option
def command(
    release: str, public_key: str | None, server: str | None, model: str | None, as_json: bool
) -> None:
    """Check that a release is whole and unchanged.

    Reads every file back, and names each changed, missing or extra file and changed tensor.
    RELEASE is a folder or a URL. Hashes show damage; only --public-key shows tampering.

    --server takes any OpenAI-compatible server, and its key from $WEIGHTSHIP_SERVER_API_KEY.
    Where the evidence cannot tell, the exit status is 4.
    """
    if model and server is None:
        raise click.UsageError("--model goes with --server.")
    from weightship.checks.server.findings import error_for
    from weightship.release import keys
    from weightship.release.proof import describe_proof
    from weightship.release.verify import Damaged, verify_release
    from weightship.reports.release import check_line

    # An empty value, as from an unset variable, must not switch the check off.
    key = None if public_key is None else keys.load_public_key(public_key)
    try:
        manifest, checks = verify_release(release, key)
    except Damaged as damage:
        if as_json:
            click.echo(json.dumps({"ok": False, "faults": damage.faults}, indent=2))
        raise
    findings = []
    if server is not None:
        from weightship.checks.server.check import check_server

        findings = check_server(release, manifest, server, model)
    error = error_for(findings)
    if as_json:
        records = [check.model_dump() for check in checks] + [*map(dataclasses.asdict, findings)]
        found = {"ok": not error, "id": manifest.id, "checks": records}
        click.echo(json.dumps(found | {"proof": describe_proof(manifest)}, indent=2))
    else:
        verdict = "" if error else f"Verified: {release} (id {manifest.id})"
        lines = [f"  {line}" for line in (*map(check_line, checks), *map(check_line, findings))]
        click.echo("\n".join(filter(None, [*lines, describe_proof(manifest), verdict])))
    if error:
        raise error
