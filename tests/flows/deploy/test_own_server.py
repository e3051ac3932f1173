"""With no server configured: a local run, then `serve` on its history, killed and restarted."""

import json
import signal

import httpx
import pytest
from prefect_server import Server, eventually

from tests.flows.service_kit import (
    Served,
    are_gone,
    save_checkpoint,
    serving,
    weightship,
    without_prefect_settings,
)
from weightship.client.api import Api
from weightship.release.destinations.disk import STORE

pytestmark = pytest.mark.slow

RECIPE = """\
checkpoint: ../runs/checkpoint-*
output: ../${PRIVATE}/{id}
verify: {behaviour: false}
schedule: {cron: 0 3 1 1 *, timezone: Europe/Berlin}
"""


def test_history_pauses_and_slots_outlast_every_kind_of_stop(model, tmp_path, monkeypatch):
    configs = tmp_path / "configs"
    configs.mkdir()
    (configs / "chat.yaml").write_text(RECIPE)
    save_checkpoint(model, tmp_path / "runs", 1)
    env = without_prefect_settings() | {
        "PREFECT_HOME": str(tmp_path / "home"),
        "PREFECT_SERVER_API_AUTH_STRING": "user:password",
        "PRIVATE": "private-folder",
    }
    monkeypatch.setenv("PREFECT_API_AUTH_STRING", "user:password")

    local = weightship("run", configs / "chat.yaml", "--json", env=env)
    assert local.returncode == 0, local.stderr
    assert json.loads(local.stdout)["status"] == "published"
    assert "Traceback" not in local.stderr

    with (
        STORE.open_destination(
            f"{tmp_path}/private-folder/{{id}}", None
        ),  # Runs wait for this lock.
        serving(configs, env, "--port", "0") as (process, announced),
        Api(announced["api_url"], timeout=120) as api,
    ):
        served = Served(Server(api, {}), tmp_path, announced)
        assert announced["api_url"].startswith("http://127.0.0.1:")
        assert httpx.get(f"{api.url}/hello", trust_env=False).status_code == 401
        assert httpx.get(announced["ui_url"] + "/", trust_env=False).is_success
        check_history_of_local_run(served.server)

        # With no address given, the trigger finds the server that `serve` started.
        client = env | {"PREFECT_API_AUTH_STRING": "user:password"}
        orphan = json.loads(weightship("trigger", "chat", "--json", env=client).stdout)["id"]
        served.wait_for_log(orphan, "Waiting for another run")
        api.post(f"/deployments/{served.id_of('chat')}/pause_deployment", None)
        children = process.children(recursive=True)
        (flow,) = [child for child in children if "PREFECT__FLOW_RUN_ID" in child.environ()]
        process.kill()
        flow.kill()
        eventually(lambda: are_gone(children))

    with (
        STORE.open_destination(f"{tmp_path}/private-folder/{{id}}", None),
        serving(configs, env, "--port", "0") as (process, announced),
        Api(announced["api_url"], timeout=120) as api,
    ):
        served = Served(Server(api, {}), tmp_path, announced)
        assert api.get(f"/flow_runs/{orphan}")["state_name"] == "Crashed"
        assert served.free_slots("chat") == 1
        (deployment,) = api.post("/deployments/filter", {})
        assert deployment["paused"] and announced["deployments"][0]["paused"]
        (schedule,) = deployment["schedules"]
        assert schedule["schedule"]["timezone"] == "Europe/Berlin"
        assert api.post("/automations/count", None) == 3

        served.wait_for_log(served.start("chat"), "Waiting for another run")
        children = process.children(recursive=True)
        process.send_signal(signal.SIGINT)
        assert process.wait(300) == 0
        assert len(children) == 2 and are_gone(children)
    assert "Traceback" not in (tmp_path / "serve.log").read_text()


def check_history_of_local_run(server):
    (run,) = server.api.post("/flow_runs/filter", {"flow_runs": {"name": {"like_": "chat:"}}})
    assert (run["name"], run["state_name"]) == ("chat: runs/checkpoint-1", "Completed")
    assert run["parameters"] == {"dry_run": False}  # And so nothing that the recipe expanded.
    tasks = sorted(server.of_run("task_runs", run["id"]), key=lambda task: task["start_time"])
    assert [task["name"] for task in tasks] == [
        *("check-recipe", "pick-checkpoint", "open-inputs", "find-up-to-date"),
        *("load-checkpoint", "merge-LoRA", "extend-vocab", "check-plan"),
        *("save-serving", "verify-hashes", "verify-behaviour", "publish"),
    ]
    assert {task["state_name"] for task in tasks} == {"Completed"}
    assert all(any(task["task_inputs"].values()) for task in tasks[2:])
    assert any("newest complete checkpoint" in line for line in server.logs(run["id"]))
    (report,) = server.of_run("artifacts", run["id"])
    assert report["data"].startswith("# Published: chat")
