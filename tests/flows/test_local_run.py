"""Runs with no deployment, recorded on a configured server."""

import subprocess
import sys

import pytest
from prefect_server import eventually

from tests.flows.service_kit import weightship
from weightship.client import names

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("prefect")]


def test_a_failed_run_is_announced_under_its_recipes_name(prefect_server, tmp_path):
    (tmp_path / "r.yaml").write_text("name: unlucky\ncheckpoint: ./nowhere\noutput: out\n")
    done = weightship("run", tmp_path / "r.yaml", env=prefect_server.env)
    assert done.returncode == 2 and "Recording the run at" in done.stderr

    def failures():
        wanted = {"filter": {"event": {"name": [names.FAILED]}}}
        events = prefect_server.api.post("/events/filter", wanted)["events"]
        return [event for event in events if str(tmp_path) in event["payload"]["error"]]

    (event,) = eventually(failures)
    assert event["payload"]["recipe"] == "unlucky"
    assert event["resource"]["prefect.resource.id"] == "weightship.recipe.unlucky"


def test_a_caller_may_choose_the_name_of_the_release_flows_run(prefect_server, tmp_path):
    code = (
        "import sys; from weightship.flows.release import release;"
        "named = release.with_options(flow_run_name='chosen');"
        "print(named('[', sys.argv[1], return_state=True).state_details.flow_run_id)"
    )
    env = prefect_server.env | {"PREFECT_API_AUTH_STRING": prefect_server.api.access.login}
    command = [sys.executable, "-c", code, tmp_path]
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
    assert prefect_server.finished(done.stdout.strip())["name"] == "chosen"
