"""A server that weightship starts lets in its user, and nobody else."""

import json
import os
import stat
import subprocess

import httpx
import pytest
from prefect_server import Server
from websockets.exceptions import WebSocketException
from websockets.sync.client import connect

from tests.flows.service_kit import (
    WEIGHTSHIP,
    running,
    save_checkpoint,
    weightship,
    without_prefect_settings,
)
from tests.flows.test_passwords import server_answering
from weightship.client.access import advertise_server, ensure_stored_login
from weightship.client.api import Api
from weightship.errors import InputError
from weightship.flows.deploy.server import embedded_server

FOREIGN = "https://elsewhere.example"


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("PREFECT_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PREFECT_HOME", str(tmp_path / "home"))
    (tmp_path / "home").mkdir()
    return tmp_path / "home"


def test_the_password_is_private_and_outlasts_a_restart(home):
    before = os.umask(0)
    try:
        first = ensure_stored_login()
    finally:
        os.umask(before)
    (file,) = home.iterdir()
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert ensure_stored_login() == first == file.read_text().strip()

    file.chmod(0o640)
    with pytest.raises(InputError, match=r"Other users.*\nDelete it"):
        ensure_stored_login()
    file.unlink()
    assert ensure_stored_login() != first


def test_the_password_goes_to_the_running_server_and_to_no_other(home, monkeypatch):
    ensure_stored_login()

    def sent(url, seen):
        with Api(url) as api:
            api.get("/hello")
        return seen.pop()

    with server_answering(200) as (own, at_own), server_answering(200) as (other, at_other):
        with advertise_server(own):
            generated = sent(own, at_own)
            assert generated.startswith("Basic ")
            assert sent(own.replace("127.0.0.1", "localhost") + "/", at_own) == generated
            assert sent(other, at_other) is None
            with monkeypatch.context() as patch:
                patch.setenv("PREFECT_API_AUTH_STRING", "a:b")
                assert sent(own, at_own) == "Basic YTpi"
        assert sent(own, at_own) is None  # Anyone may have the port by now.


def opens_websocket(url, login, origin=None):
    address = url.replace("http", "ws", 1) + "/events/in"
    try:
        with connect(address, origin=origin, subprotocols=["prefect"], proxy=None) as socket:
            socket.send(json.dumps({"type": "auth", "token": login}))
            return json.loads(socket.recv(120))["type"] == "auth_success"
    except WebSocketException:
        return False


def check_closed(url, login):
    own, auth = url.removesuffix("/api"), tuple(login.split(":"))
    with httpx.Client(base_url=url, trust_env=False, timeout=120) as http:

        def write(auth=None, **headers):
            # With no Content-Type, a browser sends this unasked, and Prefect reads it as JSON.
            body = b'{"name": "written"}'
            return http.post("/flows/", content=body, auth=auth, headers=headers).status_code

        assert write() == write(("weightship", "")) == write(origin=FOREIGN) == 401
        assert write(auth, origin=FOREIGN) == write(auth, origin="null") == 401
        assert write(auth, origin="http://127.0.0.1:1") == 401
        assert write(auth, origin=own) == 201
        assert write(auth, origin="http://tunnel:8000", host="tunnel:8000") == 200

        asking = {"origin": FOREIGN, "access-control-request-method": "POST"}
        for answer in http.options("/flows/", headers=asking), http.get("/health", headers=asking):
            assert "access-control-allow-origin" not in answer.headers
    assert opens_websocket(url, login) and opens_websocket(url, login, own)
    assert not opens_websocket(url, None) and not opens_websocket(url, login, FOREIGN)


@pytest.mark.slow
def test_the_server_of_a_plain_run_is_closed(home):
    with embedded_server() as server:
        server.wait_until_ready()
        check_closed(server.url, server.access.login)
    assert not (home / "weightship-password").exists()


@pytest.mark.slow
def test_a_default_server_lets_in_its_user_alone(home, model, page, tmp_path):
    recipe = tmp_path / "configs" / "chat.yaml"
    recipe.parent.mkdir()
    checkpoint = save_checkpoint(model, tmp_path, 1)
    recipe.write_text(f"checkpoint: {checkpoint}\noutput: ../out\nverify: {{behaviour: false}}\n")
    command, log = [*WEIGHTSHIP, "serve", recipe, "--port", "0"], tmp_path / "serve.log"
    with server_answering(502) as (proxy, proxied):
        env = without_prefect_settings() | {"PREFECT_HOME": str(home)}
        env = {name: value for name, value in env.items() if name.lower() != "no_proxy"}
        env["http_proxy"] = proxy.removesuffix("/api")
        with running(command, env, log, stdout=subprocess.PIPE, text=True) as process:
            said = [process.stdout.readline() for _ in range(5)]
            assert "sign in" in said[-1], log.read_text()
            url, file = said[-2].split()[-1], home / "weightship-password"
            assert said[-1].endswith(f" {file}\n")
            login = file.read_text().strip()
            check_closed(url, login)

            with Api(url) as api:
                Server(api, {}).sign_in(page)
                page.get_by_role("link", name="chat", exact=True).wait_for()

            named = env | {"PREFECT_API_URL": url.replace("127.0.0.1", "localhost")}
            results = [
                weightship("trigger", "chat", "--wait", env=env),
                weightship("run", recipe, env=named),
            ]
            assert [result.returncode for result in results] == [0, 0], results
            wrong = weightship("trigger", "chat", env=env | {"PREFECT_API_AUTH_STRING": "a:b"})
            assert wrong.returncode == 2 and str(file) in wrong.stderr
            commands = [each.cmdline() for each in (process, *process.children(recursive=True))]

    secret = login.partition(":")[2]
    assert not proxied
    assert secret not in repr([said, results, wrong, commands, log.read_text()])
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [path for path in files if secret.encode() in path.read_bytes()] == [file]
