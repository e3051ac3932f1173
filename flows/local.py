"""A release in this process, recorded by a Prefect server. Importing this imports no Prefect."""

import contextlib
import logging
import time
from collections.abc import Iterator
from typing import Any

from weightship.client import names
from weightship.client.address import find_server
from weightship.client.api import Api
from weightship.errors import Error, TransientError, first_line
from weightship.flows.deploy.connection import connected
from weightship.flows.deploy.server import embedded_server
from weightship.recipe.model import Recipe
from weightship.release.manifest import Release

_PATIENCE_SECONDS = 10
_HISTORY_SECONDS = 30

_log = logging.getLogger(__name__)


def run_tracked(recipe: Recipe, *, dry_run: bool) -> Release:
    """Runs the release flow on the configured server, else on one started for this run."""
    if url := find_server():
        with Api(url, patience=_PATIENCE_SECONDS) as api:
            try:
                api.get("/hello")  # Unlike /health, it also tries the password.
            except TransientError as fault:
                raise TransientError(f"{fault} With --direct, no server is needed.") from fault
            with connected(api.access):
                return _run_flow(recipe, dry_run, api, is_embedded=False)

    _log.info("Starting a Prefect server to record the run (--direct needs none)")
    with embedded_server() as server, connected(server.access), Api(server.access) as api:
        server.wait_until_ready()
        return _run_flow(recipe, dry_run, api, is_embedded=True)


def _run_flow(recipe: Recipe, dry_run: bool, api: Api, *, is_embedded: bool) -> Release:
    import httpx
    from prefect import flow
    from prefect.exceptions import TerminationSignal

    from weightship.flows import release, runs
    from weightship.tasks._step import Step

    outcome: Release | Error | None = None
    run_id, task_runs_before = None, Step.task_runs

    # The recipe is no parameter, because its `${NAME}` values are expanded.
    @flow(**release.OPTIONS, description=release.release.description)
    def local_release(dry_run: bool) -> Any:
        nonlocal outcome, run_id
        run_id = str(runs.this_run().id)
        if not is_embedded:
            _log.info("Recording the run at %s", api.run_url(run_id))
        with runs.flow_body():
            runs.name_run(recipe.name)
            try:
                outcome = release.release_and_report(recipe, dry_run=dry_run)
            except Error as error:
                outcome = error
                return runs.failed(error, release.REPORT, recipe.name)
        return release.completed(recipe, outcome)

    try:
        with _prefect_off_the_console():
            try:
                state = local_release(dry_run, return_state=True)
            finally:
                _send_what_is_queued()
            if not isinstance(outcome, Error):
                state.result()  # Raises what nobody expected.
    except TerminationSignal:
        # Prefect passes SIGTERM on to our handler first, which raises unless it is too late.
        if outcome is None:
            raise
    except httpx.HTTPError as error:
        raise TransientError(
            f"The Prefect server at {api.url} failed during the run: {first_line(error)}\n"
            "Run again; a release that was finished is reported as up to date."
        ) from error
    finally:
        if is_embedded and run_id:
            _wait_for_history(api, run_id, Step.task_runs - task_runs_before)
    if isinstance(outcome, Error):
        raise outcome
    assert outcome is not None
    return outcome


@contextlib.contextmanager
def _prefect_off_the_console() -> Iterator[None]:
    """The command shows progress and errors itself. Prefect's lines still go to the server."""
    from prefect.logging.handlers import PrefectConsoleHandler

    root = logging.getLogger()
    consoles = [handler for handler in root.handlers if isinstance(handler, PrefectConsoleHandler)]
    for handler in consoles:
        root.removeHandler(handler)
    silence = logging.NullHandler()  # With no handler at all, Python prints warnings itself.
    root.addHandler(silence)
    try:
        yield
    finally:
        root.removeHandler(silence)
        for handler in consoles:
            root.addHandler(handler)


def _send_what_is_queued() -> None:
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    EventsWorker.drain_all(timeout=_HISTORY_SECONDS)
    APILogWorker.drain_all(timeout=_HISTORY_SECONDS)


def _wait_for_history(api: Api, run_id: str, task_count: int) -> None:
    """Task runs reach the database as events, some time later; stopping sooner loses them."""
    finished = {
        "flow_runs": {"id": {"any_": [run_id]}},
        "task_runs": {"state": {"type": {"any_": names.FINISHED}}},
    }
    deadline = time.monotonic() + _HISTORY_SECONDS
    while api.post("/task_runs/count", finished) < task_count and time.monotonic() < deadline:
        time.sleep(0.1)
