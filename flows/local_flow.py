"""The flow of a plain `weightship run`. It does what the deployed flow does after its form."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import httpx
from prefect import flow
from prefect.client.schemas.objects import State
from prefect.events.worker import EventsWorker
from prefect.exceptions import TerminationSignal
from prefect.logging.handlers import APILogWorker, PrefectConsoleHandler

from weightship.client.api import Api
from weightship.errors import Error, TransientError, first_line
from weightship.flows import release, runs
from weightship.recipe.settings import Recipe
from weightship.release.manifest import Release

_SEND_SECONDS = 30

_log = logging.getLogger(__name__)


class LocalRun:
    """One flow run in this process, for a recipe that is already loaded.

    The flow is a method, so that the recipe need not be one of its parameters. The server stores
    those, and the recipe's `${NAME}` values have been expanded.

    Attributes:
        id: The flow run's id, once it has started.
        outcome: The release, or the expected error. It is kept here and not only in the run's
            state, since a SIGTERM that comes too late to stop the release loses that state.
    """

    def __init__(self, recipe: Recipe, api: Api, *, log_url: bool) -> None:
        self._recipe, self._api, self._log_url = recipe, api, log_url
        self.id: str | None = None
        self.outcome: Release | Error | None = None

    def execute(self, dry_run: bool) -> Release:
        """Makes the release in a Prefect flow run, and returns it or raises the run's error."""
        local_flow = flow(**release.OPTIONS, description=release.release.description)(self._body)
        try:
            with _prefect_off_the_console():
                try:
                    state = local_flow(dry_run, return_state=True)
                finally:
                    _flush_events_and_logs()
                if not isinstance(self.outcome, Error):
                    state.result()  # Raises any unexpected exception of the flow.
        except TerminationSignal:
            # Prefect passes SIGTERM on to our handler first, which raises unless it is too late.
            if self.outcome is None:
                raise
        except httpx.HTTPError as error:
            raise TransientError(
                f"The Prefect server at {self._api.url} failed during the run: {first_line(error)}"
                "\nRun again; a release that was finished is reported as up to date."
            ) from error
        if isinstance(self.outcome, Error):
            raise self.outcome
        assert self.outcome is not None
        return self.outcome

    def _body(self, dry_run: bool) -> State[Any]:
        """Makes the release as the flow's function, and returns the run's final Prefect state.

        The release, or the expected error, is also stored in `self.outcome`.
        """
        self.id = str(runs.this_run().id)
        if self._log_url:
            _log.info("Recording the run at %s", self._api.run_url(self.id))
        with runs.flow_body():
            runs.name_run(self._recipe.name)
            try:
                self.outcome = release.release_and_report(self._recipe, dry_run=dry_run)
            except Error as error:
                self.outcome = error
                return runs.failed(error, release.REPORT, self._recipe.name)
        return release.completed_state(self._recipe, self.outcome)


@contextlib.contextmanager
def _prefect_off_the_console() -> Iterator[None]:
    """Keeps Prefect's log lines off the console within this block. They still reach the server.

    The command prints its own progress and errors.
    """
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


def _flush_events_and_logs() -> None:
    """Sends the events and log lines that Prefect's background workers still hold to the server."""
    EventsWorker.drain_all(timeout=_SEND_SECONDS)
    APILogWorker.drain_all(timeout=_SEND_SECONDS)
