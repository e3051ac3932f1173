"""The HTTP trigger and the Trainer's callback, against a deployment that nothing runs."""

import contextlib
import http.server
import json
import logging
import shlex
import socket
import subprocess
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from prefect_server import eventually
from transformers import TrainerState

from tests.flows.service_kit import DEPLOY, weightship
from weightship.checkpoints.training.origin import Origin
from weightship.client.api import Api
from weightship.client.trigger import RunFailed, trigger
from weightship.errors import InputError, TransientError
from weightship.flows.events import announce_promotion
from weightship.release.manifest import Manifest

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("prefect")]


@pytest.fixture
def name(prefect_server, same_user, monkeypatch):
    api, name = prefect_server.api, f"my model {uuid.uuid4().hex[:8]}"
    flow = api.post("/flows/", {"name": "release"})
    body = {"flow_id": flow["id"], "name": name, "enforce_parameter_schema": False}
    api.post("/deployments/", body)
    monkeypatch.setenv("PREFECT_API_URL", api.url)
    return name


@pytest.fixture
def dead_url():
    """A port of our own, on which nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}/api"


@contextlib.contextmanager
def answering(*statuses, posted=None):
    """A stand-in that answers with these statuses, and then always with the last."""
    left = list(statuses)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            posted.append((self.path, self.rfile.read(int(self.headers["Content-Length"]))))
            self.do_GET()

        def do_GET(self):
            self.send_response(left.pop(0) if len(left) > 1 else left[0])
            self.send_header("Content-Length", "2")
            self.end_headers()
            self.wfile.write(b"{}")

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def end(server, run, state):
    body = {"state": {"type": state, "message": "It ended."}, "force": True}
    server.api.post(f"/flow_runs/{run.id}/set_state", body)


def sent(server, runs):
    return [server.api.get(f"/flow_runs/{run.id}")["parameters"]["checkpoint"] for run in runs]


def test_a_resend_is_a_new_run_only_after_a_rewrite_or_a_failure(
    prefect_server, name, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    weights = tmp_path / "checkpoint-1" / "model.safetensors"
    weights.parent.mkdir()
    weights.write_bytes(b"first")
    runs = [trigger(name, "checkpoint-1/")]
    assert sent(prefect_server, runs) == [str(weights.parent)]
    assert trigger(name, weights.parent).id == runs[0].id
    for state in ("FAILED", "CRASHED", "CANCELLED"):
        end(prefect_server, runs[-1], state)
        runs.append(trigger(name, weights.parent))
        assert trigger(name, weights.parent).id == runs[-1].id
    end(prefect_server, runs[-1], "COMPLETED")
    assert trigger(name, weights.parent, wait=True).id == runs[-1].id
    weights.write_bytes(b"the second")
    runs.append(trigger(name, weights.parent))
    assert len({run.id for run in runs}) == 5


def test_a_checkpoint_out_of_sight_is_sent_again_once_its_run_is_over(prefect_server, name):
    first = trigger(name, "s3://bucket/final.pt")
    assert sent(prefect_server, [first]) == ["s3://bucket/final.pt"]
    assert trigger(name, "s3://bucket/final.pt").id == first.id
    end(prefect_server, first, "COMPLETED")
    assert trigger(name, "s3://bucket/final.pt").id != first.id


def test_waiting_for_a_run_that_crashes_fails(prefect_server, name, monkeypatch):
    run = trigger(name)
    crash = SimpleNamespace(sleep=lambda _: end(prefect_server, run, "CRASHED"))
    monkeypatch.setattr("weightship.client.trigger.time", crash)
    with pytest.raises(RunFailed, match="It ended") as failure:
        trigger(name, wait=True)
    assert failure.value.exit_status == 1


def test_a_run_that_was_not_created_is_an_error(name, dead_url):
    with pytest.raises(InputError, match="no recipe named 'unknown'"):
        trigger("unknown")
    with pytest.raises(InputError, match=r"mistyped\.pt does not exist"):
        trigger(name, "mistyped.pt")
    with pytest.raises(TransientError, match="cannot be reached") as failure:
        trigger(name, api_url=dead_url.replace("//", "//user:secret@"), patience=0.5)
    assert "secret" not in str(failure.value)


def test_writes_that_collide_on_our_sqlite_server_all_succeed(prefect_server, name):
    api = prefect_server.api
    deployment = api.get(f"/deployments/name/release/{name}")
    url = f"{api.url}/deployments/{deployment['id']}/create_flow_run"
    auth = tuple(api.access.login.split(":"))
    with (
        httpx.Client(trust_env=False, timeout=300, auth=auth) as once,
        ThreadPoolExecutor(6) as pool,
    ):
        answers = list(pool.map(lambda n: once.post(url, json={"name": f"run {n}"}), range(12)))
    assert [answer.status_code for answer in answers] == [201] * 12
    assert [answer.json()["name"] for answer in answers] == [f"run {n}" for n in range(12)]


def test_a_busy_server_is_tried_again_and_a_refusal_is_not():
    with answering(503, 200) as url, Api(url) as api:
        assert api.get("/hello") == {}
    with answering(401, 200) as url, Api(url) as api, pytest.raises(InputError, match="AUTH"):
        api.get("/hello")


def test_a_run_retries_a_passing_fault_and_stops_at_bad_input(prefect_server, tmp_path):
    (tmp_path / "retried.yaml").write_text("checkpoint: some/model\noutput: out\n")
    with answering(*[503] * 4, 404) as hub:
        env = prefect_server.env | {"HF_ENDPOINT": hub, "HF_HOME": str(tmp_path)}
        result = weightship("run", tmp_path / "retried.yaml", env=env)
    assert (result.returncode, result.stdout) == (2, "")
    assert "the Hub does not serve it" in result.stderr and "Traceback" not in result.stderr

    wanted = {"flow_runs": {"name": {"like_": "retried"}}}
    (run,) = prefect_server.api.post("/flow_runs/filter", wanted)
    assert result.stderr.endswith(f"Error: {run['state']['message']}\n")
    assert "Retry 1/3" in json.dumps(prefect_server.logs(run["id"]))
    assert "Retry 2/3" not in json.dumps(prefect_server.logs(run["id"]))


SAVE_BLOCKS = """
import sys
from prefect.blocks.notifications import SlackWebhook
from prefect.blocks.webhook import Webhook
SlackWebhook(url=sys.argv[1] + "/alert").save("alerts")
Webhook(url=sys.argv[1] + "/restart").save("restart-tts")
"""


def test_the_documented_restart_follows_a_promotion(prefect_server, name):
    page = (DEPLOY.parent / "docs" / "service.md").read_text()
    (example,) = [block for block in page.split("```") if "CallWebhook" in block]
    origin = Origin(location="/runs/checkpoint-1", name="checkpoint-1")
    posted, api = [], prefect_server.api
    with answering(200, posted=posted) as url:
        program = SAVE_BLOCKS + example.removeprefix("python")
        (export,) = [line for line in page.splitlines() if "$(cat" in line]
        command = f"{export}\n{shlex.join([sys.executable, '-c', program, url])}"
        subprocess.run(["sh", "-c", command], env=prefect_server.env, check=True)
        try:
            announce_promotion(Path("/releases/1"), Manifest(name="tts", origin=origin, recipe={}))
            assert eventually(lambda: posted) == [("/restart", b"/releases/1")]
        finally:
            for automation in api.post("/automations/filter", {}):
                if automation["name"] in example:
                    api.request("DELETE", f"/automations/{automation['id']}")


def callback_for(name, **options):
    from weightship.client.trainer_callback import ReleaseCallback

    return ReleaseCallback(name, **options)


def test_the_callback_sends_each_save(prefect_server, name, train, tmp_path, capsys):
    callback = callback_for(name)
    train(callback, tmp_path, save_steps=2)
    assert sent(prefect_server, callback.runs) == [f"{tmp_path}/checkpoint-{n}" for n in (2, 4)]
    assert f"checkpoint-4 for release: {callback.runs[1].url}\n" in capsys.readouterr().out


def test_the_callback_sends_the_best_model_if_that_is_loaded(prefect_server, name, train, tmp_path):
    callback = callback_for(name, when="final")
    every_step = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1}
    # With a higher loss counted as better, the best one is the first.
    best = {"load_best_model_at_end": True, "greater_is_better": True, "save_total_limit": 1}
    train(callback, tmp_path, **every_step, **best)
    assert sent(prefect_server, callback.runs) == [f"{tmp_path}/checkpoint-1"]


def test_the_callback_saves_the_final_model_of_an_early_stop(prefect_server, name, train, tmp_path):
    from transformers import TrainerCallback

    class StopAtThree(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = state.global_step == 3

    callback = callback_for(name, when="final")
    train(callback, tmp_path, StopAtThree(), save_steps=2)
    assert sent(prefect_server, callback.runs) == [f"{tmp_path}/checkpoint-3"]
    assert (tmp_path / "checkpoint-3" / "adapter_model.safetensors").exists()


@pytest.mark.parametrize("when", ["save", "final"])
def test_other_ranks_send_nothing(name, tmp_path, when):
    (tmp_path / "checkpoint-1").mkdir()
    arguments = SimpleNamespace(output_dir=tmp_path, load_best_model_at_end=False)
    for is_first in (False, True):
        callback = callback_for(name, when=when)
        state = TrainerState(global_step=1, is_world_process_zero=is_first)
        callback.on_save(arguments, state, None)
        callback.on_train_end(arguments, state, None)
        assert len(callback.runs) == is_first


def test_training_outlives_the_server_and_logs_how_to_resend(
    prefect_server, name, dead_url, train, tmp_path, caplog, monkeypatch
):
    monkeypatch.setenv("PREFECT_API_URL", dead_url)
    with caplog.at_level(logging.WARNING, "weightship"):
        trainer = train(callback_for(name), tmp_path / "it's here", save_steps=4)
    assert trainer.state.global_step == 4

    (warning,) = [message for message in caplog.messages if "was not sent" in message]
    resent = weightship(*shlex.split(warning.splitlines()[-1])[1:], env=prefect_server.env)
    assert resent.stdout.startswith(f"{name}: it's here/checkpoint-4 is Scheduled")
