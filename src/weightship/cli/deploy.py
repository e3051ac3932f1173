"""`weightship deploy` registers a folder's configs on a Prefect work pool."""

import dataclasses
import json
from typing import TYPE_CHECKING

import click

from weightship.errors import InputError

if TYPE_CHECKING:
    from weightship.flows.deploy.deployments import Registration


@click.command("deploy")
@click.argument("folder")
@click.option("--pool", metavar="NAME", required=True, help="An existing Prefect work pool.")
@click.option("--image", metavar="IMAGE", help="For a pool that runs containers.")
@click.option("--json", "as_json", is_flag=True, help="Print only JSON.")
@click.pass_context
def command(
    context: click.Context, folder: str, pool: str, image: str | None, as_json: bool
) -> None:
    """Register a folder's recipes on a pool at PREFECT_API_URL.

    Each deployment carries its recipe's text; ${NAME} is read on the worker. A broken recipe is
    named, the others are registered, and the exit status is 2.
    """
    from weightship.flows.deploy.commands import config_files, deploy

    registration = deploy(config_files(folder), pool, image)
    print_registration(registration, as_json=as_json)
    if registration.broken:
        context.exit(InputError.exit_status)


def print_registration(registration: "Registration", *, as_json: bool) -> None:
    """Prints the deployments that `serve` or `deploy` registered, and the server's URLs.

    The config files that were left out are printed to stderr, each with its error.
    """
    for path, fault in registration.broken.items():
        click.echo(f"Left out {path}:\n{fault}", err=True)
    if as_json:
        click.echo(json.dumps(dataclasses.asdict(registration)))
        return
    lines = [f"Deployments: {len(registration.deployments)}"]
    for deployment in registration.deployments:
        schedule = f"  ({deployment.schedule})" if deployment.schedule else ""
        paused = "  paused" if deployment.paused else ""
        lines.append(f"  {deployment.flow}/{deployment.name}{schedule}{paused}")
    lines += [f"UI:  {registration.ui_url}/deployments", f"API: {registration.api_url}"]
    if registration.password_file:
        lines.append(
            f"To sign in, paste the password (the whole line) in {registration.password_file}"
        )
    click.echo("\n".join(lines))
