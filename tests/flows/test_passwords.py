"""A password or key in a setting is used, and never shown."""

import base64
import contextlib
import http.server
import json
import logging
import os
import shlex
import subprocess
import sys
import threading
import traceback
from types import SimpleNamespace

import pytest
import torch
from transformers import TrainerState

from tests.flows.service_kit import weightship
from tests.inspection.looking import invoke, save_model
from weightship.client.api import Api
from weightship.errors import Error, InputError
from weightship.flows.deploy.server import OwnServer, embedded_server
from weightship.processes.supervised import start_program

SECRET = "hunter2"


def with_login(url, password=SECRET):
    return url.replace("//", f"//admin:{password}@")


@contextlib.contextmanager
def server_answering(status):
    """Gives its address, and the Authorization header of each request."""
    seen = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.headers["Authorization"])
            self.send_response(status)
            self.end_headers()

        do_POST = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/api", seen
        finally:
            server.shutdown()


def shown(error):
    return "".join(traceback.format_exception(error.value))


@pytest.mark.parametrize("password", [SECRET, f"a@{SECRET}", f"a/{SECRET}", f"a#{SECRET}"])
def test_the_callback_logs_a_command_without_the_password(password, tmp_path, caplog):
    from weightship.client.trainer_callback import ReleaseCallback

    arguments = SimpleNamespace(output_dir=tmp_path, load_best_model_at_end=False)
    state = TrainerState(global_step=1, is_world_process_zero=True)
    with server_answering(401) as (url, seen), caplog.at_level(logging.DEBUG):
        ReleaseCallback("r", api_url=with_login(url, password)).on_save(arguments, state, None)
        final = ReleaseCallback("r", when="final", api_url=with_login(url, password))
        final.on_train_end(arguments, state, None)
    assert SECRET not in caplog.text
    advice = [message for message in caplog.messages if "weightship trigger r" in message]
    assert len(advice) == 2 and "PREFECT_API_AUTH_STRING" in advice[0]
    if seen:
        assert shlex.split(advice[0].splitlines()[-1])[0] == f"PREFECT_API_URL={url}"


def test_a_login_in_the_address_is_sent_and_not_logged(caplog):
    caplog.set_level(logging.INFO)
    with server_answering(200) as (url, seen), Api(with_login(url, f"{SECRET}%2F")) as api:
        api.get("/hello")
    assert seen == ["Basic " + base64.b64encode(f"admin:{SECRET}/".encode()).decode()]
    assert f"{url}/hello" in caplog.text and SECRET not in caplog.text


@pytest.mark.parametrize(
    "url", [f"http://localhost:1/{SECRET}@127.0.0.1/api", f"http://127.0.0.1/api?token={SECRET}"]
)
def test_an_address_that_would_be_misread_is_refused_unseen(url):
    with pytest.raises(InputError, match="PREFECT_API_AUTH_STRING") as error:
        Api(url)
    assert SECRET not in shown(error)


def test_a_key_that_cannot_be_sent_is_not_quoted(monkeypatch):
    monkeypatch.setenv("PREFECT_API_KEY", f"{SECRET}\n")
    with pytest.raises(Error) as error, server_answering(200) as (url, _):
        Api(url, timeout=0).get("/hello")
    assert SECRET not in shown(error) and "PREFECT_API_KEY" in str(error.value)


def test_links_to_the_ui_hold_no_login(monkeypatch):
    monkeypatch.setenv("PREFECT_UI_URL", with_login("https://127.0.0.1/ui/"))
    assert Api("http://127.0.0.1/api").run_url(7) == "https://127.0.0.1/ui/runs/flow-run/7"


def test_a_database_password_that_would_be_misread_is_refused_unseen(monkeypatch, tmp_path):
    url = with_login("postgresql+asyncpg://127.0.0.1/db", f"a@b:{SECRET}")
    monkeypatch.setenv("PREFECT_SERVER_DATABASE_CONNECTION_URL", url)
    monkeypatch.setenv("PREFECT_HOME", str(tmp_path))
    with pytest.raises(Error) as error, embedded_server() as server:
        server.wait_until_ready()
    assert SECRET not in shown(error) and "%40" in str(error.value)


def test_a_stopped_servers_last_words_hold_no_password():
    with start_program(["echo", f"No {with_login('postgresql://127.0.0.1/db')} there"]) as child:
        child.wait()
        with pytest.raises(Error, match=r"@127\.0\.0\.1/db there") as error:
            OwnServer("", child).check_alive()
    assert SECRET not in shown(error)


@pytest.mark.parametrize("option", ["--out", "--plot"])
@pytest.mark.parametrize("name", ["a.png", "a.txt"])
def test_an_output_url_with_a_key_is_refused_unseen(option, name, tmp_path):
    model = save_model(tmp_path, {"w": torch.ones(1)})
    with pytest.raises(InputError) as error:
        invoke("diff", model, model, option, with_login(f"s3://bucket/{name}"))
    assert SECRET not in shown(error)


FROM_THE_HUB = """
import logging
from weightship.storage import hub
hub._RETRY_PAUSES_SECONDS = ()
logging.basicConfig(level=logging.INFO)
hub.open_repository("acme/tiny").open("config.json")
"""


@pytest.mark.parametrize("fault", ["GET /api", "GET .*config.json"])
def test_the_hubs_address_is_shown_without_its_login(fault, hub, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    hub.add("acme/tiny", tmp_path)
    hub.fail(fault)
    env = os.environ | {"HF_ENDPOINT": with_login(hub.url)}
    command = [sys.executable, "-c", FROM_THE_HUB]
    output = subprocess.run(command, env=env, capture_output=True, text=True).stderr
    assert "HTTP Request" in output and "cannot be reached" in output
    assert SECRET not in output


@pytest.mark.slow
@pytest.mark.xdist_group("prefect")
def test_a_recorded_run_holds_no_password(prefect_server, hub, tmp_path):
    (tmp_path / "no-password.yaml").write_text("checkpoint: acme/absent\noutput: out\n")
    hub.fail(times=4)
    login = prefect_server.api.access.login
    env = prefect_server.env | {
        "PREFECT_API_URL": prefect_server.api.url.replace("//", f"//{login}@"),
        "PREFECT_HOME": str(tmp_path / "another home"),
        "HF_ENDPOINT": with_login(hub.url),
    }
    result = weightship("run", tmp_path / "no-password.yaml", env=env)
    wanted = {"flow_runs": {"name": {"like_": "no-password"}}}
    (run,) = prefect_server.api.post("/flow_runs/filter", wanted)
    logs = prefect_server.logs(run["id"])
    events = prefect_server.api.post("/events/filter", {})
    assert any("cannot be reached" in line for line in logs)
    everything = json.dumps([result.stdout, result.stderr, run, logs, events])
    assert SECRET not in everything and login.partition(":")[2] not in everything
