"""Runs one of weightship's rows, with none of its inputs in the page cache."""

import contextlib
import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from benchmarks.release.contenders import Release
from benchmarks.release.measuring import Figures, evict, measure
from benchmarks.release.workspace import Workspace
from benchmarks.whole_command import WEIGHTSHIP, run

SERVER_SETTLING_SECONDS = 3


def run_release(row: Release, workspace: Workspace) -> Figures:
    """Returns the figures of one release, with its steps' times. Exits if it skipped any work."""
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(workspace.scratch())
        command = _command(row, workspace.checkpoint(row.model), scratch)
        if row.mode == "server":
            stack.enter_context(_prefect_server())
        if row.mode == "rerun":
            run(*command)
        evict(workspace.inputs(row.model))
        figures, printed = measure(command, [scratch, workspace.temporary])
        if row.mode == "start-up":
            return figures
        outcome = json.loads(printed)
        if fault := skipped_work(row, outcome):
            sys.exit(f"After {figures['seconds']:.0f} s, {fault}")
        release = Path(outcome["path"])
        workspace.require_merged(row.model, release)
        steps = json.loads((release / "release.json").read_text()).get("steps")
    return figures | {"steps": steps, "checks": outcome["checks"]}


def skipped_work(row: Release, outcome: dict) -> str | None:
    """Says what a run left out, given its `--json`, so that it does not count as a quick one."""
    if (outcome["status"] == "up to date") != (row.mode == "rerun"):
        return f"the run ended as {outcome['status']!r}"
    skipped = [check for check in outcome["checks"] if check["status"] != "passed"]
    if row.model == "trainer":  # transformers cannot read a trainer's `.pt`.
        skipped = [check for check in skipped if check["kind"] != "reference load"]
    if skipped and "verify" not in row.recipe:
        return f"not every check ran: {skipped}"
    if row.model == "witnessed" and not any(c["kind"] == "witness" for c in outcome["checks"]):
        return "the witness was not used"
    if row.recipe.get("latest") and outcome["state"] != "live":
        return f"the release is {outcome['state']}, not live"
    return None


def _command(row: Release, checkpoint: Path, scratch: Path) -> list:
    """Writes the row's recipe into `scratch`, and returns the command that runs it."""
    if row.mode == "start-up":
        return [sys.executable, "-c", "import weightship.cli.run, weightship.flows.pipeline"]
    recipe = scratch / "bench.yaml"
    paths = {"checkpoint": str(checkpoint), "output": "releases/{id}"}
    recipe.write_text(json.dumps(paths | row.recipe))
    return [*WEIGHTSHIP, "run", recipe, "--json", *([] if row.mode == "server" else ["--direct"])]


@contextlib.contextmanager
def _prefect_server() -> Iterator[None]:
    """Runs a Prefect server for this block only, so that its own work slows no other contender."""
    from weightship.flows.deploy.server import LOOPBACK, client_environment, full_server

    with full_server(LOOPBACK, 0) as server:
        server.wait_until_ready()
        time.sleep(SERVER_SETTLING_SECONDS)
        with mock.patch.dict(os.environ, client_environment(server.access)):
            yield
