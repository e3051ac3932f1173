"""`weightship serve` serves a folder's configs as Prefect deployments."""

import click

from weightship.cli.deploy import print_registration


@click.command("serve")
@click.argument("folder")
@click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    help="Any but a loopback address needs PREFECT_SERVER_API_AUTH_STRING.",
)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=4200,
    show_default=True,
    help="0 takes any free port.",
)
@click.option("--json", "as_json", is_flag=True, help="Print only JSON, once all is ready.")
def command(folder: str, host: str, port: int, as_json: bool) -> None:
    """Serve a folder's recipes as Prefect deployments, with the UI.

    It uses the server at PREFECT_API_URL. With none, it starts one at --host and --port,
    and says where its password is. Recipes are read once: restart it after changing one.
    """
    from weightship.flows.deploy.commands import config_files, serve

    serve(config_files(folder), host, port, lambda made: print_registration(made, as_json=as_json))
