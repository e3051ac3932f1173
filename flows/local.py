"""A plain `weightship run`: finds or starts the Prefect server that is to record the run.

Prefect reads its settings as it is imported, so local_flow.py is imported only once the environment
names the server.
"""

import logging
import time

from weightship.client import names
from weightship.client.access import find_server
from weightship.client.api import Api
from weightship.errors import TransientError
from weightship.flows.deploy.server import connected_to, embedded_server
from weightship.recipe.settings import Recipe
from weightship.release.manifest import Release

_CONNECT_SECONDS = 10
_HISTORY_SECONDS = 30

_log = logging.getLogger(__name__)


def run_recorded(recipe: Recipe, *, dry_run: bool) -> Release:
    """Makes a release in this process, and records it as a Prefect flow run.

    It uses the configured or running Prefect server, or else starts one for this run alone.
    """
    if url := find_server():
        return _run_on_configured_server(url, recipe, dry_run)
    return _run_on_embedded_server(recipe, dry_run)


def _run_on_configured_server(url: str, recipe: Recipe, dry_run: bool) -> Release:
    """Makes the release in this process, as a flow run recorded on the Prefect server at `url`.

    Raises TransientError before any work if that server does not answer.
    """
    with Api(url, timeout=_CONNECT_SECONDS) as api:
        try:
            api.get("/hello")  # Unlike /health, it also tries the password.
        except TransientError as fault:
            raise TransientError(f"{fault} With --direct, no server is needed.") from fault
        with connected_to(api.access):
            from weightship.flows.local_flow import LocalRun

            return LocalRun(recipe, api, log_url=True).execute(dry_run)


def _run_on_embedded_server(recipe: Recipe, dry_run: bool) -> Release:
    """Makes the release in this process, as a flow run on a temporary Prefect server.

    That server is stopped once it has stored the run's tasks.
    """
    _log.info("Starting a Prefect server to record the run (--direct needs none)")
    with embedded_server() as server, connected_to(server.access), Api(server.access) as api:
        from weightship.flows.local_flow import LocalRun
        from weightship.tasks._step import Step

        server.wait_until_ready()
        # The server ends with the run, so a link to it would lead nowhere.
        run, earlier_tasks = LocalRun(recipe, api, log_url=False), Step.task_runs
        try:
            return run.execute(dry_run)
        finally:
            if run.id:
                _wait_for_history(api, run.id, Step.task_runs - earlier_tasks)


def _wait_for_history(api: Api, run_id: str, task_count: int) -> None:
    """Waits, for up to 30 seconds, until Prefect has stored `task_count` finished tasks of a run.

    Task runs reach the server late, as events.
    """
    finished = {
        "flow_runs": {"id": {"any_": [run_id]}},
        "task_runs": {"state": {"type": {"any_": names.FINISHED}}},
    }
    deadline = time.monotonic() + _HISTORY_SECONDS
    while api.post("/task_runs/count", finished) < task_count and time.monotonic() < deadline:
        time.sleep(0.1)
