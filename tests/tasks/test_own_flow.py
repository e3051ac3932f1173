"""A user's own flows, on a real server."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
from prefect_server import eventually

import weightship

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("prefect")]

MANUAL = Path(__file__).parents[2] / "docs/tasks.md"
CALLER = """
import logging
import weightship
from weightship.flows.release import release as deployed

def filters():
    return [logging.getLogger(f"prefect.{kind}_runs").filters[:] for kind in ("task", "flow")]

@flow
def parent():
    before = filters()
    recipe = "{checkpoint: adapter, output: 'by-recipe/{id}', vocab: {add_tokens: <laugh>}}"
    made = deployed(recipe, str(Path.cwd()))
    assert deployed("output: nowhere", str(Path.cwd()), return_state=True).is_failed()
    assert filters() == before
    assert merge_lora.task.submit(load_checkpoint("./adapter")).result()
    return made

state = ship("./adapter", return_state=True)
print(state.state_details.flow_run_id, state.result().id, parent().id)
"""


def test_the_flow_in_the_manual(model, prefect_server, tmp_path):
    live = tiny.save_adapter(tmp_path / "adapter", model)
    example = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1]
    (tmp_path / "ship.py").write_text(example + CALLER)
    env = prefect_server.env | {"PREFECT_API_AUTH_STRING": prefect_server.api.access.login}
    done = subprocess.run(
        [sys.executable, "ship.py"], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    run_id, release_id, parents_id = done.stdout.split()
    assert parents_id == release_id
    weightship.verify(tmp_path / "releases" / release_id)
    tiny.assert_same_logits(tmp_path / "releases" / release_id, live)

    def finished():
        runs = prefect_server.of_run("task_runs", run_id)
        return [run["state_type"] for run in runs] == ["COMPLETED"] * 8 and runs

    runs = eventually(finished, 120)
    names = {run["id"]: run["name"] for run in runs}
    edges = {
        (names[source["id"]], run["name"], parameter)
        for run in runs
        for parameter, sources in run["task_inputs"].items()
        for source in sources
    }
    assert edges == {
        ("load-checkpoint", "merge-LoRA", "plan"),
        ("merge-LoRA", "extend-vocab", "plan"),
        ("extend-vocab", "save-serving", "plan"),
        ("save-serving", "verify-hashes", "staged"),
        ("extend-vocab", "verify-behaviour", "plan"),
        ("verify-hashes", "verify-behaviour", "staged"),
        ("verify-behaviour", "publish", "staged"),
    }
