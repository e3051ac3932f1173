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
from weightship.flows.deploy.automations import HEARTBEAT_SECONDS
from weightship.flows.deploy.deployments import Deployed
from weightship.flows.deploy.server import OwnServer

_POLL_SECONDS = 2
_RUNS_AT_ONCE = 2  # A behaviour check may hold a whole model.
_RECONNECT_SECONDS = 10

_log = logging.getLogger(__name__)


class _Registered(RunnerDeployment):
    """Hands the runner a deployment that exists. Applying it again would undo a pause."""

    id: UUID

    async def aapply(self, *_: Any, **__: Any) -> UUID:
        return self.id


def run_until_stopped(deployments: list[Deployed], own_server: OwnServer | None) -> None:
    logging.getLogger("prefect.runner.state_proposer").addFilter(_is_news)
    # Prefect's runner gives up after three failed polls, which any restart of a server causes.
    while not asyncio.run(_run(deployments)):
        if own_server:
            own_server.check_alive()
        _log.warning("The server does not answer. Trying again in %d s", _RECONNECT_SECONDS)
        time.sleep(_RECONNECT_SECONDS)


def _is_news(record: logging.LogRecord) -> bool:
    """At each poll, Prefect logs this of a run that only waits for the one before it."""
    message = " ".join(record.getMessage().split())
    return not (message.startswith("Aborted submission") and "non-pending state" in message)


def crash_orphans(api: Api, deployments: list[Deployed]) -> None:
    """On a server that was just started, a run in progress is left from a killed `serve`."""
    in_progress = {
        "deployment_id": {"any_": [deployment.id for deployment in deployments]},
        "state": {"type": {"any_": ["PENDING", "RUNNING", "CANCELLING"]}},
    }
    crashed = {"type": "CRASHED", "message": "`weightship serve` was killed during this run."}
    for run in api.post("/flow_runs/filter", {"flow_runs": in_progress}):
        api.post(f"/flow_runs/{run['id']}/set_state", {"state": crashed, "force": True})


async def _run(deployments: list[Deployed]) -> bool:
    """Returns whether it was told to stop."""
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
            _Registered(id=UUID(deployment.id), name=deployment.name, flow_name=deployment.flow)
        )
    # As the runner treats SIGTERM: runs in progress are cancelled, and waited for.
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
