"""`weightship trigger` starts a run of a recipe's deployment on the Prefect server."""

import dataclasses
import json

import click


@click.command("trigger")
@click.argument("name")
@click.option("--checkpoint", metavar="PATH", help="A path, Hub id or URL. Default: the recipe's.")
@click.option("--wait", is_flag=True, help="Follow the run, and exit with its result.")
@click.option("--json", "as_json", is_flag=True, help="Print only JSON.")
def command(name: str, checkpoint: str | None, wait: bool, as_json: bool) -> None:
    """Start the deployment of the recipe NAME, at PREFECT_API_URL.

    Sending the same checkpoint twice gives one run, unless it was rewritten or that run failed.
    """
    from weightship.client import names
    from weightship.client.trigger import RunFailed, trigger
    from weightship.errors import Held

    try:
        run = trigger(name, checkpoint, wait=wait)
    except RunFailed as failure:
        if as_json:
            click.echo(json.dumps(dataclasses.asdict(failure.run)))
        raise
    if as_json:
        click.echo(json.dumps(dataclasses.asdict(run)))
    else:
        click.echo("\n".join(filter(None, (f"{run.name} is {run.state}", run.message, run.url))))
    if wait and run.state == names.HELD:
        raise click.exceptions.Exit(Held.exit_status)
