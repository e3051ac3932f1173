"""`weightship serve`: a server if there is none, the deployments, and their runner."""

import contextlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from weightship.client.address import access_to, find_server
from weightship.client.api import Api
from weightship.flows.deploy.connection import connected
from weightship.flows.deploy.server import check_exposure, full_server

if TYPE_CHECKING:
    from weightship.flows.deploy.deployments import Registration

_log = logging.getLogger(__name__)


def serve(
    files: list[Path], host: str, port: int, announce: Callable[["Registration"], None]
) -> None:
    """Returns when the process is told to stop. `host` and `port` are for a server of our own."""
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
        stack.enter_context(connected(access))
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
