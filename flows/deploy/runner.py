"""Runs the served deployments, each run in a process of its own, until told to stop."""

import asyncio
import contextlib
import logging
import signal
import time
from typing import Any
from uuid import UUID

from prefect.deployments.runner import RunnerDeployment
from prefect.runner import Runner

from weightship.client.api import Api
from weightship.client.settings import setting
from weightship.flows.deploy.deployments import HEARTBEAT_SECONDS, Deployment
from weightship.flows.deploy.server import OwnServer

_POLL_SECONDS = 2
_RUNS_AT_ONCE = 2  # A behaviour check may hold a whole model.
_RECONNECT_SECONDS = 10

_log = logging.getLogger(__name__)


class _ExistingDeployment(RunnerDeployment):
    """A deployment that is on the server already, in the form that Prefect's runner takes."""

    id: UUID

    async def aapply(self, *_: Any, **__: Any) -> UUID:
        """Returns the id without registering the deployment again, which would undo a pause."""
        return self.id


def run_until_stopped(deployments: list[Deployment], own_server: OwnServer | None) -> None:
    """Executes the flow runs of the Prefect `deployments` until a signal stops the process.

    If the Prefect server stops answering, it waits and tries again. `own_server` is the server that
    this process started, if any; if that one has stopped, an error is raised instead.
    """
    logging.getLogger("prefect.runner.state_proposer").addFilter(_is_worth_logging)
    # Prefect's runner gives up after three failed polls, which any restart of a server causes.
    while not asyncio.run(_run_runner(deployments)):
        if own_server:
            own_server.check_alive()
        _log.warning("The server does not answer. Trying again in %d s", _RECONNECT_SECONDS)
        time.sleep(_RECONNECT_SECONDS)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Tells whether to keep a log line of Prefect's runner.

    At each poll, Prefect logs an aborted submission for a run that only waits for the one before
    it. Those lines are dropped.
    """
    message = " ".join(record.getMessage().split())
    return not (message.startswith("Aborted submission") and "non-pending state" in message)


def crash_orphans(api: Api, deployments: list[Deployment]) -> None:
    """Marks the deployments' runs that are in progress as Crashed.

    Call it only on a server that was just started, where such a run is left from a killed `serve`.
    """
    in_progress = {
        "deployment_id": {"any_": [deployment.id for deployment in deployments]},
        "state": {"type": {"any_": ["PENDING", "RUNNING", "CANCELLING"]}},
    }
    crashed = {"type": "CRASHED", "message": "`weightship serve` was killed during this run."}
    for run in api.post("/flow_runs/filter", {"flow_runs": in_progress}):
        api.post(f"/flow_runs/{run['id']}/set_state", {"state": crashed, "force": True})


async def _run_runner(deployments: list[Deployment]) -> bool:
    """Runs Prefect's runner, which polls the server for runs of `deployments` and executes them.

    Returns True if a signal stopped it, and False if it gave up, as after three failed polls.
    """
    runner = Runner(
        name="weightship",
        query_seconds=float(setting("runner.poll_frequency") or _POLL_SECONDS),
        prefetch_seconds=0,
        heartbeat_seconds=HEARTBEAT_SECONDS,
        limit=int(setting("runner.process_limit") or _RUNS_AT_ONCE),
        pause_on_shutdown=False,
    )
    for deployment in deployments:
        await runner.aadd_deployment(
            _ExistingDeployment(
                id=UUID(deployment.id), name=deployment.name, flow_name=deployment.flow
            )
        )
    # Each gets the runner's handler for SIGTERM, which cancels the runs and waits for them.
    signals = (signal.SIGINT, signal.SIGHUP, signal.SIGTERM)
    with contextlib.ExitStack() as stack:
        for number in signals:
            if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
                stack.callback(signal.signal, number, signal.signal(number, runner.handle_sigterm))
        try:
            await runner.start()
        except* RuntimeError as errors:
            _log.debug("The runner gave up", exc_info=errors)
    return runner.stopping
