"""Schedules, Prefect's settings and the guards around a server. None starts one."""

import os
import socket
import subprocess
import sys

import jsonschema
import pytest

from weightship.client.access import find_server
from weightship.client.api import Api
from weightship.errors import InputError
from weightship.flows.deploy.server import _DEFAULTS, LOOPBACK, check_exposure, full_server
from weightship.recipe.loading import parse_recipe
from weightship.recipe.settings import Recipe


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("PREFECT_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PREFECT_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_the_task_recorder_waits_between_flushes():
    assert int(float(_DEFAULTS["PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL"])) >= 1


def with_schedule(schedule):
    return {"name": "r", "checkpoint": "a.pt", "output": "out", "schedule": schedule}


@pytest.mark.parametrize(
    ("written", "cron", "timezone"),
    [
        ("0 3 * * *", "0 3 * * *", None),
        ("@daily", "@daily", None),
        ({"cron": "*/5  * * * mon", "timezone": "Asia/Tokyo"}, "*/5 * * * mon", "Asia/Tokyo"),
    ],
)
def test_a_schedule_is_a_cron_string_or_a_section(tmp_path, written, cron, timezone):
    schedule = parse_recipe(with_schedule(written), tmp_path, "r", label="r").schedule
    assert (schedule.cron, schedule.timezone) == (cron, timezone)
    jsonschema.validate(with_schedule(written), Recipe.model_json_schema())


@pytest.mark.parametrize(
    ("written", "complaint"),
    [
        ("nightly", "five fields"),
        ("0 25 * * *", "bad hour"),
        ("0 0 31 2 *", "bad day-of-month"),
        ({"cron": "0 3 * * *", "timezone": "Berlin"}, "schedule.timezone"),
        ({"cron": "0 3 * * *", "time_zone": "UTC"}, "did you mean schedule.timezone"),
    ],
)
def test_a_bad_schedule_is_named(tmp_path, written, complaint):
    with pytest.raises(InputError, match=complaint):
        parse_recipe(with_schedule(written), tmp_path, "r", label="r")


def test_the_server_is_looked_for_in_prefects_order(home, monkeypatch):
    (home / "weightship-server").write_text("left by a serve that was killed")
    assert find_server() is None
    sources = {
        "profiles.toml": 'active = "a"\n[profiles.a]\nPREFECT_API_URL = "profiles.toml"',
        "pyproject.toml": '[tool.prefect]\napi.url = "pyproject.toml"',
        "prefect.toml": '[api]\nurl = "prefect.toml"',
        ".env": "PREFECT_API_URL=.env",
    }
    for name, content in sources.items():
        (home / name).write_text(content)
        assert find_server() == name
    monkeypatch.setenv("PREFECT_API_URL", "")
    assert find_server() is None


def test_an_open_address_needs_a_password(home, monkeypatch):
    for host in ("127.0.0.1", "::1", "localhost"):
        check_exposure(host)
    for host in ("0.0.0.0", "::", ""):
        with pytest.raises(InputError, match="PREFECT_SERVER_API_AUTH_STRING"):
            check_exposure(host)
    monkeypatch.setenv("PREFECT_SERVER_API_AUTH_STRING", "user:password")
    check_exposure("0.0.0.0")


def test_a_port_that_is_taken_is_refused_at_once(home):
    with (
        socket.create_server((LOOPBACK, 0)) as taken,
        pytest.raises(InputError, match="already in use"),
        full_server(LOOPBACK, taken.getsockname()[1]),
    ):
        pass


def test_an_address_with_no_scheme_is_bad_input():
    with pytest.raises(InputError, match="not an address"):
        Api("127.0.0.1:4200/api")


def test_the_trigger_and_the_local_run_import_neither_torch_nor_prefect():
    program = (
        "import sys, weightship.client.trigger, weightship.flows.local;"
        "print({'torch', 'prefect', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
