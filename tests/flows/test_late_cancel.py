"""A run's state tells what happened, whenever a cancel comes."""

import contextlib
import os
import signal
import subprocess
import time

import pytest
from prefect_server import eventually

from tests.flows.service_kit import WEIGHTSHIP, Served, running, save_checkpoint, serving, step_in
from weightship.client import names

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("prefect")]

RECIPE = """\
checkpoint: ../runs/checkpoint-*
output: ../releases/{name}/{id}
latest: ../releases/{name}/latest
verify: {behaviour: false}
"""

# Holds a run at a call of one of these functions, for as long as a file of that name is there.
TRAP = """
import os, pathlib, sys, time

def hold(moment):
    gate = pathlib.Path(os.environ["GATES"], moment)
    if gate.exists():
        gate.write_text(str(os.getpid()))
    while gate.exists():
        time.sleep(0.05)

def holding(function, before=None, after=None):
    def held(*arguments, **options):
        before and hold(before)
        result = function(*arguments, **options)
        after and hold(after)
        return result
    return held

if "PREFECT__FLOW_RUN_ID" in os.environ or "IS_LOCAL" in os.environ:
    from prefect.flow_engine import FlowRunEngine
    from weightship import interrupts

    interrupts.pass_commit_point = holding(interrupts.pass_commit_point, "before", "after")
    FlowRunEngine.handle_success = holding(FlowRunEngine.handle_success, "returned")
elif "serve" in sys.orig_argv:
    from prefect.runner._process_manager import ProcessHandle

    ProcessHandle.graceful_kill = holding(ProcessHandle.graceful_kill, "signal")
"""


@pytest.fixture(scope="module")
def root(model, tmp_path_factory):
    root = tmp_path_factory.mktemp("late")
    for folder in ("configs", "trap", "gates"):
        (root / folder).mkdir()
    (root / "trap" / "sitecustomize.py").write_text(TRAP)
    (root / "configs" / "late.yaml").write_text(RECIPE)
    save_checkpoint(model, root / "runs", 1)
    return root


@pytest.fixture(scope="module")
def env(prefect_server, root):
    path = os.pathsep.join(filter(None, (str(root / "trap"), os.environ.get("PYTHONPATH"))))
    return prefect_server.env | {"PYTHONPATH": path, "GATES": str(root / "gates")}


@contextlib.contextmanager
def gate(root, moment):
    """Gives a function that waits until a run is held there, and returns its process's id."""
    file = root / "gates" / moment
    file.touch()
    try:
        yield lambda: int(eventually(file.read_text))
    finally:
        file.unlink()


def cancel(server, run_id):
    answer = server.api.post(f"/flow_runs/{run_id}/set_state", {"state": {"type": "CANCELLING"}})
    assert answer["status"] == "ACCEPT"


def check_too_late(state):
    assert state["name"] == "Completed" and "too late" in state["message"], state


def test_a_served_run_is_cancelled_up_to_the_last_moment_and_not_after(
    prefect_server, root, env, model
):
    releases, server = root / "releases" / "late", prefect_server
    with serving(root / "configs", env) as (process, announced):
        served = Served(server, root, announced, process)
        # The runner has told the process of this cancel, and has yet to send the signal.
        with gate(root, "signal") as runner_held:
            with gate(root, "before") as held:
                in_time = served.start("late")
                held()
                cancel(server, in_time)
                runner_held()
            time.sleep(1)  # A run that did not wait for the signal would publish now.
        server.finished(in_time)
        assert not releases.exists()

        with gate(root, "after") as held:
            published = served.start("late")
            pid = held()
            cancel(server, published)
            os.kill(pid, signal.SIGTERM)
        server.finished(published)
        assert step_in(releases / "latest") == 1

        # The server knows of this cancel, and no signal has reached the process.
        save_checkpoint(model, root / "runs", 2)
        with gate(root, "returned") as held:
            unsignalled = served.start("late")
            held()
            process.suspend()
            cancel(server, unsignalled)
        try:
            server.finished(unsignalled)
        finally:
            process.resume()
        assert step_in(releases / "latest") == 2

        with gate(root, "after") as held:
            rollback = served.start("promote-late", parameters={"release": "checkpoint-1"})
            held()
            cancel(server, rollback)
            process.send_signal(signal.SIGTERM)  # `serve` waits for the run, too.
            eventually(lambda: "graceful shutdown" in (root / "serve.log").read_text())
        assert process.wait(300) == 0
        assert step_in(releases / "latest") == 1

    # Read only now, since a runner may overwrite a run's last state.
    assert server.finished(in_time)["state_name"] == "Cancelled"
    for run in (published, unsignalled, rollback):
        check_too_late(server.finished(run)["state"])
        assert len(server.of_run("artifacts", run)) == 1
    eventually(lambda: len(served.events("late", names.PUBLISHED)) == 2)
    eventually(lambda: len(served.events("late", names.PROMOTED)) == 3)
    assert served.free_slots("late") == 1


@pytest.mark.parametrize("moment", ["after", "returned"])
def test_a_local_run_finishes_and_says_so(moment, prefect_server, root, env, tmp_path):
    recipe = root / "trap" / f"local-{moment}.yaml"
    recipe.write_text(RECIPE)
    command, log = [*WEIGHTSHIP, "run", recipe], tmp_path / "log"
    wanted = {"flow_runs": {"name": {"like_": f"local-{moment}:"}}}
    with contextlib.ExitStack() as stack:
        with gate(root, moment) as held:
            options = {"stdout": subprocess.PIPE, "text": True}
            process = stack.enter_context(running(command, env | {"IS_LOCAL": ""}, log, **options))
            held()
            (run,) = prefect_server.api.post("/flow_runs/filter", wanted)
            process.send_signal(signal.SIGINT)
            process.send_signal(signal.SIGTERM)
        summary = process.communicate(timeout=300)[0]
    assert process.returncode == 0, log.read_text()
    assert "Published: " in summary and "too late" in log.read_text()
    assert (root / "releases" / f"local-{moment}" / "latest").is_dir()
    check_too_late(prefect_server.finished(run["id"])["state"])
