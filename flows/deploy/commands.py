"""What `weightship serve` and `weightship deploy` do. Importing this module imports no Prefect."""

import contextlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from weightship.client.access import access_to, find_server, require_server
from weightship.client.api import Api
from weightship.errors import InputError
from weightship.flows.deploy.server import check_exposure, connected_to, full_server
from weightship.references import absolute
from weightship.storage.folders import LocalFolder

if TYPE_CHECKING:
    from weightship.flows.deploy.deployments import Registration

_log = logging.getLogger(__name__)


def serve(
    files: list[Path], host: str, port: int, announce: Callable[["Registration"], None]
) -> None:
    """Registers YAML configs as Prefect deployments, and executes their runs until it is stopped.

    Args:
        files: The configs: recipes, or the options of an inspect, diff or stats flow.
        host: Where a new Prefect server listens. One is started only if none is found.
        port: That server's port.
        announce: Is called with the registration once everything is ready.
    """
    check_exposure(host)
    with contextlib.ExitStack() as stack:
        server = None
        if url := find_server():
            _log.info(
                "Using the Prefect server that is there already, so --host and --port do nothing"
            )
            access = access_to(url)
        else:
            _log.info("Starting a Prefect server")
            server = stack.enter_context(full_server(host, port))
            access = server.access
        stack.enter_context(connected_to(access))
        api = stack.enter_context(Api(access))
        from weightship.flows.deploy import deployments, runner

        specs, broken = deployments.usable_specs(files, runs_here=True)
        if server:
            server.wait_until_ready()
        registration = deployments.register(api, specs, broken)
        served = [*registration.deployments, *registration.unusable]
        if server:
            runner.crash_orphans(api, served)
        announce(registration)
        runner.run_until_stopped(served, server)


def deploy(files: list[Path], pool: str, image: str | None) -> "Registration":
    """Registers the YAML configs in `files` as deployments on the Prefect work pool `pool`.

    It uses the configured server. The runs use the container `image`, if one is given.
    """
    with Api(require_server()) as api, connected_to(api.access):
        from weightship.flows.deploy.deployments import register_on_pool

        return register_on_pool(api, files, pool, image)


def config_files(folder: str) -> list[Path]:
    """Returns the YAML files directly in `folder`, or `folder` itself if that is a file.

    Hidden files are left out. Raises InputError if there is none.
    """
    path = Path(absolute(folder, Path.cwd()))
    if path.is_file():
        return [path]
    files = [
        path / name
        for name in LocalFolder(path).files
        if name.lower().endswith((".yaml", ".yml")) and not name.startswith(".")
    ]
    if not files:
        raise InputError(f"{path} holds no .yaml file.\n`weightship init` writes a first recipe.")
    return files
