"""deploy/compose.yaml as plain processes: PostgreSQL, a server, a worker with only the wheel."""

import contextlib
import glob
import json
import os
import shutil
import socket
import string
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

import pytest
import yaml
from installing import install_into
from prefect_server import Server, eventually

from tests.flows.service_kit import (
    DEPLOY,
    Served,
    are_gone,
    running,
    save_checkpoint,
    step_in,
    weightship,
    without_prefect_settings,
)
from weightship.client.api import Api
from weightship.client.settings import NO_TELEMETRY
from weightship.flows.deploy.deployments import SILENT_RUNS
from weightship.release.destinations.disk import STORE

pytestmark = pytest.mark.slow

AUTH = "admin:password"
RECIPE = """\
checkpoint: ${DATA}/runs/chat/checkpoint-*
output: ${DATA}/releases/{name}/{id}
latest: ${DATA}/releases/{name}/latest
verify: {behaviour: false}
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture
def database_port(tmp_path):
    debians = glob.glob("/usr/lib/postgresql/*/bin/initdb")  # noqa: PTH207
    initdb = shutil.which("initdb") or max(debians, default=None)
    programs = Path(initdb or pytest.skip("missing program: initdb")).resolve().parent
    user = {"user": "postgres", "cwd": "/"} if os.geteuid() == 0 else {}  # It refuses root.
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user["user"])
        initialise = [initdb, "--no-sync", "-E", "UTF8", "-A", "trust", "-U", "prefect", folder]
        subprocess.run(initialise, check=True, capture_output=True, **user)
        start = [programs / "postgres", "-D", folder, "-k", folder, "-h", "127.0.0.1", "-p", port]
        with running(start, None, tmp_path / "database.log", **user):
            create = [programs / "createdb", "-h", folder, "-p", str(port), "-Uprefect", "prefect"]
            eventually(lambda: subprocess.run(create, capture_output=True).returncode == 0)
            yield port


@pytest.fixture
def python(tmp_path):
    """An interpreter that has the wheel and the dependencies, and cannot see the checkout."""
    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(home)}))
    install_into(packages)
    # A folder that is added this way has its own .pth files, the editable install's, ignored.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    python = home / "bin" / "python"
    locate = [python, "-c", "import weightship.flows as flows; print(flows.__file__)"]
    assert subprocess.check_output(locate, cwd=tmp_path, text=True).startswith(str(packages))
    return python


@pytest.fixture
def cluster(tmp_path, database_port, python, monkeypatch):
    """Yields the server, the environment of a client, and the worker's process."""
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
    port = free_port()
    url = f"http://127.0.0.1:{port}/api"
    variables = {"DATA": tmp_path, "DATABASE_PASSWORD": "unused", "PREFECT_API_AUTH_STRING": AUTH}
    on_loopback = {
        "database:5432": f"127.0.0.1:{database_port}",
        "server:4200": f"127.0.0.1:{port}",
        "0.0.0.0": "127.0.0.1",
    }

    class Compose(string.Template):
        braceidpattern = r"[^}]+"

    def translate(text):
        needed = {
            key: variables.get(key.split(":")[0], "") for key in Compose(text).get_identifiers()
        }
        for inside, here in on_loopback.items():
            text = text.replace(inside, here)
        return str(port) if text == "4200" else Compose(text).substitute(needed)

    def environment(name):
        home = {"PREFECT_HOME": str(tmp_path / name), "XDG_CACHE_HOME": str(tmp_path / name)}
        return without_prefect_settings() | NO_TELEMETRY | home | {"PYTHONPATH": ""}

    def start(name):
        command = [python, "-m", *map(translate, services[name]["command"])]
        own = {key: translate(text) for key, text in services[name]["environment"].items() if text}
        return running(command, environment(name) | own, tmp_path / f"{name}.log", cwd=tmp_path)

    monkeypatch.setenv("PREFECT_API_AUTH_STRING", AUTH)
    client = environment("client") | {"PREFECT_API_URL": url, "PREFECT_API_AUTH_STRING": AUTH}
    client.pop("DATA", None)
    with start("server"), Api(url, timeout=600) as api:
        api.get("/hello")
        with start("worker") as worker:
            eventually(lambda: api.post("/work_pools/filter", {}))
            yield Server(api, {}), client, worker


def test_a_worker_with_only_the_wheel_runs_both_kinds_of_deployment(cluster, model, tmp_path):
    server, client, worker = cluster
    configs = tmp_path / "configs"
    configs.mkdir()
    (configs / "ours.yaml").write_text(RECIPE)
    (configs / "broken.yaml").write_text("checkpoint: [")
    save_checkpoint(model, tmp_path / "runs" / "chat", 5)

    result = weightship("deploy", configs, "--pool", "weightship", "--json", env=client)
    assert result.returncode == 2 and "broken.yaml, line 1" in result.stderr
    served = Served(server, tmp_path, json.loads(result.stdout))
    shutil.rmtree(configs)
    theirs = ["--no-prompt", "deploy", "--all", "--prefect-file", DEPLOY / "prefect.yaml"]
    subprocess.run([sys.executable, "-m", "prefect", *theirs], env=client, cwd=tmp_path, check=True)

    for name in ("ours", "chat"):
        result = weightship("trigger", name, "--wait", "--json", env=client)
        assert result.returncode == 0, result.stderr + (tmp_path / "worker.log").read_text()
        latest = tmp_path / "releases" / name / "latest"
        assert json.loads(result.stdout)["release"] == str(latest.resolve())
        assert step_in(latest) == 5

    # The worker dies with its run. Only the automation's window is shortened, to save minutes.
    shorten_window(server.api, seconds=10)
    with STORE.open_destination(f"{tmp_path}/releases/ours/{{id}}", None):
        run_id = served.start("ours")
        served.wait_for_log(run_id, "Waiting for another run")
        family = [worker, *worker.children(recursive=True)]
        for process in family:
            with contextlib.suppress(Exception):
                process.kill()
        eventually(lambda: are_gone(family))
    assert "no sign of life" in server.finished(run_id)["state"]["message"]
    assert served.free_slots("ours") == 1
    assert sorted(run["state_name"] for run in served.runs("ours")) == ["Completed", "Crashed"]


def shorten_window(api, seconds):
    (found,) = api.post("/automations/filter", {"automations": {"name": {"any_": [SILENT_RUNS]}}})
    changed = {key: found[key] for key in ("name", "actions")}
    changed["trigger"] = found["trigger"] | {"within": seconds}
    api.request("PUT", f"/automations/{found['id']}", changed)
