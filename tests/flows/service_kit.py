"""Checkpoints and processes for the tests that use a real server."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil
from prefect_server import Server, eventually
from safetensors.numpy import load_file, save_file

WEIGHTSHIP = [sys.executable, "-m", "weightship"]
DEPLOY = Path(__file__).parents[2] / "deploy"


def save_checkpoint(model: Path, folder: Path, step: int) -> Path:
    """A copy of `model` with weights of its own. It appears whole."""
    draft = shutil.copytree(model, folder / f".{step}")
    tensors = load_file(draft / "model.safetensors")
    tensors["model.norm.weight"] += step / 1000
    save_file(tensors, draft / "model.safetensors", metadata={"format": "pt"})
    return draft.rename(folder / f"checkpoint-{step}")


def released_steps(folder: Path) -> list[int]:
    return sorted(step_in(path) for path in folder.glob("[!.]*") if not path.is_symlink())


def step_in(release: Path) -> int:
    return json.loads((release / "release.json").read_text())["origin"]["step"]


def weightship(*arguments, env, cwd=None):
    command = [*WEIGHTSHIP, *map(str, arguments)]
    return subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True, timeout=900)


@contextlib.contextmanager
def running(command, env, log: Path, **options):
    """A process that is stopped afterwards, with whatever it started."""
    with log.open("a") as errors:
        options = {"stdout": errors, **options}
        process = psutil.Popen(list(map(str, command)), env=env, stderr=errors, **options)
    try:
        yield process
    finally:
        if process.poll() is None:
            family = [process, *process.children(recursive=True)]
            process.send_signal(signal.SIGTERM)
            with contextlib.suppress(psutil.TimeoutExpired):
                process.wait(90)
            for member in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()


@contextlib.contextmanager
def serving(configs: Path, env, *options):
    """`weightship serve`, once it is ready, and what it announced."""
    command, log = [*WEIGHTSHIP, "serve", configs, "--json", *options], configs.parent / "serve.log"
    with running(command, env, log, stdout=subprocess.PIPE) as process:
        line = process.stdout.readline()
        assert line, log.read_text()
        yield process, json.loads(line)


def are_gone(processes) -> bool:
    def is_gone(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    return all(map(is_gone, processes))


def without_prefect_settings() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}


@dataclass(frozen=True)
class Served:
    """Deployments on a server, with the folder that their recipes write under."""

    server: Server
    root: Path
    announced: dict
    process: psutil.Popen | None = None

    def id_of(self, name):
        return next(each["id"] for each in self.announced["deployments"] if each["name"] == name)

    def start(self, name, **body):
        return self.server.api.post(f"/deployments/{self.id_of(name)}/create_flow_run", body)["id"]

    def runs(self, name, *state_names):
        wanted = {"deployment_id": {"any_": [self.id_of(name)]}}
        found = self.server.api.post("/flow_runs/filter", {"flow_runs": wanted})
        return [run for run in found if not state_names or run["state_name"] in state_names]

    def events(self, name, kind):
        wanted = {"event": {"name": [kind]}, "resource": {"id": [f"weightship.recipe.{name}"]}}
        return self.server.api.post("/events/filter", {"filter": wanted})["events"]

    def free_slots(self, name):
        limit = self.server.api.get(f"/deployments/{self.id_of(name)}")["global_concurrency_limit"]
        return limit["limit"] - limit["active_slots"]

    def wait_for_log(self, run_id, words):
        eventually(lambda: any(words in line for line in self.server.logs(run_id)))
