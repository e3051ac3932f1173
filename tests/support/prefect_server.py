"""One real Prefect server for the whole test run. Mark its users `xdist_group("prefect")`."""

import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import pytest

from weightship.client.api import Api
from weightship.client.names import FINISHED
from weightship.client.settings import NO_TELEMETRY
from weightship.flows.deploy.server import LOOPBACK, full_server

Found = TypeVar("Found")


def eventually(find: Callable[[], Found], seconds: float = 420) -> Found:
    """Polls until `find` returns something true."""
    deadline = time.monotonic() + seconds
    while not (found := find()):
        assert time.monotonic() < deadline, f"nothing came of {find} in {seconds} s"
        time.sleep(0.5)
    return found


@dataclass(frozen=True)
class Server:
    """A server with the UI and all services.

    Attributes:
        settings: The variables that point weightship at it. They hold no password.
    """

    api: Api
    settings: dict[str, str]

    @property
    def env(self) -> dict[str, str]:
        """A whole environment for a subprocess."""
        return os.environ | self.settings

    def sign_in(self, page: Any) -> None:
        """Takes a browser's page through the UI's password box."""
        page.goto(f"{self.api.ui_url}/deployments")
        page.locator("input[type=password]").fill(self.api.access.login)
        page.keyboard.press("Enter")
        page.wait_for_url(lambda url: "/login" not in url)

    def finished(self, run_id: str) -> dict[str, Any]:
        eventually(lambda: self.api.get(f"/flow_runs/{run_id}")["state_type"] in FINISHED)
        return self.api.get(f"/flow_runs/{run_id}")

    def of_run(self, kind: str, run_id: str) -> list[dict[str, Any]]:
        """A run's `task_runs` or `artifacts`."""
        return self.api.post(f"/{kind}/filter", {"flow_runs": {"id": {"any_": [run_id]}}})

    def logs(self, run_id: str) -> list[str]:
        found = self.api.post("/logs/filter", {"logs": {"flow_run_id": {"any_": [run_id]}}})
        return [log["message"] for log in found]


@pytest.fixture
def same_user(prefect_server: Server, monkeypatch: pytest.MonkeyPatch) -> None:
    """Lets this process find the server's password, as any of its user's would."""
    monkeypatch.setenv("PREFECT_HOME", prefect_server.settings["PREFECT_HOME"])


@pytest.fixture(scope="session")
def prefect_server(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Server]:
    home = {"PREFECT_HOME": str(tmp_path_factory.mktemp("prefect-home"))}
    quick = {"PREFECT_SERVER_SERVICES_SCHEDULER_RECENT_DEPLOYMENTS_LOOP_SECONDS": "2"}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (home | quick).items():
            patch.setenv(name, value)
        with full_server(LOOPBACK, 0) as server:
            server.wait_until_ready()
            patch.undo()
            with Api(server.access, timeout=120) as api:
                yield Server(api, NO_TELEMETRY | home | {"PREFECT_API_URL": server.url})
