"""One `weightship serve` on a real server, used in each of the ways that people use it."""

import contextlib
import datetime
import json
import os
import shutil
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import TimeoutError as BrowserTimeout
from prefect_server import eventually

from tests.flows.service_kit import (
    Served,
    released_steps,
    save_checkpoint,
    serving,
    step_in,
    weightship,
)
from weightship.client import names
from weightship.client.trigger import trigger
from weightship.flows import api as direct
from weightship.release.destinations.disk import STORE
from weightship.release.verify import verify_release

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("prefect"),
    pytest.mark.usefixtures("same_user"),
]

RECIPE = """\
checkpoint: ../runs/NAME/checkpoint-*
output: ${RELEASES}/{name}/{id}
latest: ${RELEASES}/{name}/latest
"""
QUICK = "verify: {behaviour: false}\n"
SECRET = "hunter2-for-the-cluster"
RECIPES = {
    "nightly": QUICK + 'schedule: "* * * * *"\n',
    "burst": QUICK,
    "faults": QUICK,
    "trial": QUICK,
    "trained": "",
    "best": QUICK + "pick: best\n",
    "voice": 'vocab: {add_tokens: ["<laugh>"]}\n',
    "gated": QUICK + "evaluate: {command: 'sh ../score.sh {model}', metrics: {sum: lower}}\n",
    "rolled": QUICK + "rollout: {command: 'sh ../deploy.sh {step} ${DEPLOY_WITH}'}\n",
    "typo": "sevring: {}\n",
}


@pytest.fixture(scope="module")
def served(prefect_server, model, tmp_path_factory):
    root = tmp_path_factory.mktemp("my café")
    (root / "configs").mkdir()
    for name, rest in RECIPES.items():
        (root / "configs" / f"{name}.yaml").write_text(RECIPE.replace("NAME", name) + rest)
    (root / "configs" / "look.yml").write_text(f"flow: inspect\nmodel: {model}\n")
    save_checkpoint(model, root / "runs" / "nightly", 100)
    env = prefect_server.env | {
        "RELEASES": str(root / "releases"),
        "DEPLOY_WITH": SECRET,
        "XDG_CACHE_HOME": str(root / "cache"),
        "PREFECT_RUNNER_POLL_FREQUENCY": "1",
    }
    with serving(root / "configs", env) as (process, announced):
        yield Served(prefect_server, root, announced, process)


def test_a_broken_recipe_is_named_and_the_others_are_served(served):
    ((path, fault),) = served.announced["broken"].items()
    assert path.endswith("typo.yaml") and "did you mean serving" in fault
    offered = {(each["flow"], each["name"]) for each in served.announced["deployments"]}
    assert {("release", "burst"), ("promote", "promote-burst"), ("inspect", "look")} <= offered
    deployment = served.server.api.get(f"/deployments/{served.id_of('burst')}")
    assert "${RELEASES}" in deployment["parameters"]["config_text"]
    assert str(served.root / "releases") not in json.dumps(deployment, ensure_ascii=False)
    form = deployment["parameter_openapi_schema"]["properties"]
    assert set(form) == {"checkpoint", "base", "more_tokens", "dtype", "dry_run", "promote"}
    assert all(field["title"][0].isupper() and field["description"] for field in form.values())


def test_twenty_triggers_for_five_checkpoints_give_five_releases(served, model):
    steps, releases = [30, 50, 10, 40, 20], served.root / "releases" / "burst"
    paths = [save_checkpoint(model, served.root / "runs" / "burst", step) for step in steps]
    url = served.server.api.url
    with ThreadPoolExecutor(20) as pool:
        sent = list(pool.map(lambda p: trigger("burst", p, api_url=url, patience=120), paths * 4))
    runs = [served.server.finished(run_id) for run_id in {run.id for run in sent}]

    assert {run["state_name"] for run in runs} <= {"Completed", names.WAITING} and len(runs) == 5
    assert len(served.runs("burst")) == 5
    assert released_steps(releases) == sorted(steps)
    assert step_in(releases / "latest") == 50
    assert {run["name"] for run in runs} == {f"burst: burst/checkpoint-{step}" for step in steps}
    spans = sorted((run["start_time"], run["end_time"]) for run in runs)
    assert [time for span in spans for time in span] == sorted(t for span in spans for t in span)
    eventually(lambda: len(served.events("burst", names.PUBLISHED)) == 5)
    assert "Aborted submission" not in (served.root / "serve.log").read_text()

    # A rollback from the UI's deployment, and back again from the command line.
    newest = (releases / "latest").resolve()
    rollback = served.start("promote-burst", parameters={"release": "checkpoint-40"})
    assert served.server.finished(rollback)["state_name"] == "Completed"
    assert step_in(releases / "latest") == 40
    eventually(lambda: served.events("burst", names.PROMOTED)[0]["payload"]["step"] == 40)
    assert json.loads(weightship("promote", newest, "--json", env=served.server.env).stdout)[
        "moved"
    ]
    assert step_in(releases / "latest") == 50
    eventually(lambda: served.events("burst", names.PROMOTED)[0]["payload"]["step"] == 50)


def test_a_trial_moves_latest_only_when_asked(served, model):
    save_checkpoint(model, served.root / "runs" / "trial", 1)
    releases = served.root / "releases" / "trial"
    trial = served.server.finished(served.start("trial", parameters={"dtype": "float16"}))
    assert trial["state_name"] == names.TRIAL and "was not moved" in trial["state"]["message"]
    assert released_steps(releases) == [1] and not (releases / "latest").is_symlink()

    asked = served.start("trial", parameters={"dtype": "float16", "promote": "yes"})
    assert "not moved" not in served.server.finished(asked)["state"]["message"]
    assert str((releases / "latest").resolve()) == trial["labels"][names.RELEASE_LABEL]


def test_a_trainer_with_the_callback_ends_in_a_verified_release(served, train):
    from weightship.client.trainer_callback import ReleaseCallback

    callback = ReleaseCallback("trained", when="final", api_url=served.server.api.url)
    train(callback, served.root / "runs" / "trained", save_strategy="no")
    (run,) = callback.runs
    assert served.server.finished(run.id)["state_name"] == "Completed"
    manifest, _ = verify_release(str(served.root / "releases" / "trained" / "latest"))
    assert manifest.origin.step == 4
    assert "behaviour" in manifest.assurances
    assert all(check.status == "passed" for check in manifest.checks if "behav" in check.name)


def test_the_schedule_keeps_the_best_that_the_callback_released(served, model):
    from overfitting import overfit

    from weightship.client.trainer_callback import ReleaseCallback

    callback = ReleaseCallback("best", when="final", api_url=served.server.api.url)
    losses = overfit(model, served.root / "runs" / "best", callback)
    assert served.server.finished(callback.runs[0].id)["state_name"] == "Completed"
    assert served.server.finished(served.start("best"))["state_name"] == names.UP_TO_DATE
    assert (
        step_in(served.root / "releases/best/latest") == min(losses, key=losses.get) < max(losses)
    )


def chooses(page, field, option):
    """A list that is closing takes the focus back, which closes one that has just opened."""
    with contextlib.suppress(BrowserTimeout):
        if not page.get_by_role("option", name=option).is_visible():
            page.get_by_role("button", name=f"Select {field}").click()
        page.get_by_role("option", name=option).click(timeout=10_000)
        return True
    return False


def test_a_browser_fills_in_the_form_and_finds_the_report(served, model, page, tmp_path):
    chosen = save_checkpoint(model, served.root / "runs" / "voice", 500)
    save_checkpoint(model, served.root / "runs" / "voice", 600)
    served.server.sign_in(page)
    page.goto(f"{served.server.api.ui_url}/deployments/deployment/{served.id_of('voice')}/run")
    page.get_by_label("Checkpoint").fill("../runs/voice/checkpoint-500")
    page.get_by_label("More tokens").fill("<sigh> <b>")
    eventually(lambda: chooses(page, "Serving dtype", "bfloat16"))
    eventually(lambda: chooses(page, "Promote", "yes"))
    page.screenshot(path=tmp_path / "form.png")
    page.locator("button[type=submit]").click()
    page.get_by_text("scheduled to start now").wait_for()

    (run,) = served.runs("voice")
    assert served.server.finished(run["id"])["state_name"] == "Completed"
    page.goto(served.server.api.run_url(run["id"]))
    page.get_by_text("voice: voice/checkpoint-500", exact=True).first.wait_for()
    page.get_by_text("now points at this release").first.wait_for()
    page.get_by_role("tab", name="Artifacts").click()
    page.get_by_text("release-voice").first.click()
    page.wait_for_url("**/artifacts/**")
    page.get_by_role("heading", name="What changed").wait_for()
    page.screenshot(path=tmp_path / "report.png")
    report = page.locator("body").inner_text()
    release = (served.root / "releases" / "voice" / "latest").resolve()
    cell = f"\t{chosen.name}"  # The table of inputs holds no path of this machine.
    for words in ("<laugh>", "<sigh>", "<b>", "bfloat16", "behaviour", cell, str(release)):
        assert words in report


def test_bad_input_fails_once_in_our_own_words(served, model):
    checkpoint = save_checkpoint(model, served.root / "runs" / "faults", 1)
    os.truncate(checkpoint / "model.safetensors", 4000)
    arguments = ("trigger", "faults", "--checkpoint", "checkpoint-1", "--wait", "--json")
    result = weightship(*arguments, env=served.server.env, cwd=checkpoint.parent)

    run = json.loads(result.stdout)
    assert (result.returncode, run["state"]) == (2, "Failed")
    assert run["message"].startswith(str(checkpoint / "model.safetensors"))
    assert run["message"] in result.stderr and "Traceback" not in result.stderr
    (event,) = eventually(lambda: served.events("faults", names.FAILED))
    assert event["payload"]["error"] == run["message"]
    assert all(task["run_count"] == 1 for task in served.server.of_run("task_runs", run["id"]))
    assert not any("Traceback" in line for line in served.server.logs(run["id"]))
    shutil.rmtree(checkpoint)


def test_an_event_starts_a_run_and_a_rotated_checkpoint_is_superseded(served, model):
    newer = save_checkpoint(model, served.root / "runs" / "faults", 9)
    event = {
        "id": str(uuid.uuid4()),
        "occurred": datetime.datetime.now(datetime.UTC).isoformat(),
        "event": names.CHECKPOINT_SAVED,
        "resource": {"prefect.resource.id": "weightship.recipe.faults"},
        "payload": {"checkpoint": str(newer.with_name("checkpoint-8"))},
    }
    served.server.api.post("/events", [event])
    (run,) = eventually(lambda: served.runs("faults", names.SUPERSEDED))
    assert run["state_type"] == "COMPLETED" and str(newer) in run["state"]["message"]


def test_no_parameter_steers_the_output_and_a_stopped_run_leaves_nothing(served, model, tmp_path):
    checkpoint = save_checkpoint(model, tmp_path, 7)
    steered = {"config_text": f"output: {tmp_path}/out", "checkpoint": str(checkpoint)}
    releases, api = served.root / "releases" / "faults", served.server.api
    # Holding the lock of the recipe's own output makes a run wait, if it goes there.
    with STORE.open_destination(f"{releases}/{{id}}", None):
        cancelled = served.start("faults", parameters=steered)
        served.wait_for_log(cancelled, f"Waiting for another run that writes to {releases}")
        api.post(f"/flow_runs/{cancelled}/set_state", {"state": {"type": "CANCELLING"}})
        assert served.server.finished(cancelled)["state_name"] == "Cancelled"
        served.wait_for_log(cancelled, "Finished in state")
        assert not any("Crash" in line for line in served.server.logs(cancelled))

        killed = served.start("faults", parameters={"checkpoint": str(checkpoint)})
        served.wait_for_log(killed, "Waiting for another run")
        for child in served.process.children():
            if child.environ().get("PREFECT__FLOW_RUN_ID") == killed:
                child.kill()
        assert served.server.finished(killed)["state_name"] == "Crashed"
    assert served.free_slots("faults") == 1
    assert not releases.exists() and not (tmp_path / "out").exists()


def test_a_schedule_releases_a_new_checkpoint_and_skips_an_old_one(served, model):
    runs, releases = served.root / "runs" / "nightly", served.root / "releases" / "nightly"
    idle = eventually(lambda: served.runs("nightly", names.UP_TO_DATE))[0]
    assert idle["auto_scheduled"] and released_steps(releases) == [100]
    tasks = {task["name"] for task in served.server.of_run("task_runs", idle["id"])}
    assert not tasks & {"load-checkpoint", "save-serving"}

    half_written = save_checkpoint(model, served.root, 300)
    os.truncate(half_written / "model.safetensors", 4000)
    half_written.rename(runs / half_written.name)
    save_checkpoint(model, runs, 200)
    save_checkpoint(model, runs, 50)  # Written last, yet the oldest.
    # As after downtime: five scheduled runs are overdue at once.
    backlog = {"start_time": "2020-01-01T00:00:00Z", "end_time": "2020-01-01T00:04:30Z"}
    served.server.api.post(f"/deployments/{served.id_of('nightly')}/schedule", backlog)
    eventually(lambda: len(served.runs("nightly", "Completed")) == 2)
    eventually(lambda: len(served.runs("nightly", "Skipped")) >= 4)
    assert released_steps(releases) == [100, 200]
    assert step_in(releases / "latest") == 200
    (run,) = [run for run in served.runs("nightly", "Completed") if run["name"].endswith("-200")]
    (report,) = served.server.of_run("artifacts", run["id"])
    assert f"Skipped `{runs}/checkpoint-300`" in report["data"]


def test_a_worse_release_has_its_own_state_event_and_exit_status(served, model, monkeypatch):
    monkeypatch.setenv("RELEASES", str(served.root / "releases"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(served.root / "cache"))
    # Zero for the first model that it is given, and one for any other.
    score = (
        'weights="$1/model.safetensors"; [ -e ../first ] || cp "$weights" ../first\n'
        'cmp -s "$weights" ../first; echo "{\\"sum\\": $?}"'
    )
    (served.root / "score.sh").write_text(score)
    for step in (1, 2):
        save_checkpoint(model, served.root / "runs" / "gated", step)
        held = direct.run(served.root / "configs/gated.yaml")

    done = weightship("trigger", "gated", "--wait", "--json", env=served.server.env)
    run = json.loads(done.stdout)
    assert (done.returncode, run["state"], run["release"]) == (3, "Held", str(held.path))
    (event,) = eventually(lambda: served.events("gated", names.RELEASE_HELD))
    assert event["payload"]["id"] == held.id and "Worse than" in event["payload"]["reason"]
    assert not served.events("gated", names.FAILED)
    assert step_in(served.root / "releases/gated/latest") == 1


def test_a_flow_with_no_deployment_runs_no_command(prefect_server, model, tmp_path):
    gate = {"command": "touch ran {model}", "metrics": {"a": "higher"}}
    text = json.dumps({"checkpoint": str(model), "output": "out", "evaluate": gate})
    code = (
        "import sys; from weightship.flows.release import release;"
        "print(release(*sys.argv[1:], return_state=True).message)"
    )
    env = prefect_server.env | {"PREFECT_API_AUTH_STRING": prefect_server.api.access.login}
    done = subprocess.run(
        [sys.executable, "-c", code, text, tmp_path], env=env, capture_output=True, text=True
    )
    assert "Only a recipe's own file" in done.stdout, done.stderr
    assert not any(tmp_path.iterdir())


def test_a_rollout_goes_back_and_the_ui_promotes_again(served, model):
    calls, latest = served.root / "configs/calls", served.root / "releases/rolled/latest"
    (served.root / "deploy.sh").write_text('echo "$1" >> calls; echo "with $2"; [ "$1" = 1 ]')
    # Sent as a parameter, another recipe has no effect.
    planted = RECIPE + "rollout: {command: touch planted}"
    for step in (1, 2):
        save_checkpoint(model, served.root / "runs" / "rolled", step)
        run = served.server.finished(
            served.start(
                "rolled", parameters={"config_text": planted}, enforce_parameter_schema=False
            )
        )
    assert run["state_type"] == "FAILED" and "went back" in run["state"]["message"]
    assert (step_in(latest), calls.read_text().split()) == (1, ["1", "2", "1"])
    served.wait_for_log(run["id"], "with ${DEPLOY_WITH}")
    eventually(lambda: len(served.events("rolled", names.PROMOTED)) == 3)
    assert served.events("rolled", names.PROMOTED)[0]["payload"]["step"] == 1
    tasks = eventually(
        lambda: [
            t for t in served.server.of_run("task_runs", run["id"]) if t["state_type"] == "FAILED"
        ]
    )
    stored = [
        run,
        tasks,
        served.server.logs(run["id"]),
        served.server.of_run("artifacts", run["id"]),
    ]
    assert SECRET not in json.dumps(stored) + (served.root / "serve.log").read_text()

    (served.root / "deploy.sh").write_text('echo "$1" >> calls')
    again = served.start("promote-rolled", parameters={"release": "checkpoint-2"})
    assert "unchecked" in served.server.finished(again)["state"]["message"]
    assert (step_in(latest), calls.read_text().split()[3:]) == (2, ["2"])
    assert not (served.root / "configs/planted").exists()
