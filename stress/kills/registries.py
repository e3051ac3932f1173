"""The registries on loopback that runs push to, and what their readers would get."""

import contextlib
import itertools
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import fake_hub
import pytest
from servers import serving_mlflow

from stress.samples import Sample, files_in
from tests.release.remote.writable_hub import TOKEN, WritableHub

LIVE = "live"
_SERVERS_PYTHON = Path(__file__).parents[2] / ".venv/servers/bin/python"


@dataclass(frozen=True)
class Holdings:
    """`releases` is by tag or version, and LIVE. `unfinished` names what a push works in."""

    releases: dict[str, Sample]
    unfinished: list[str]


@dataclass(frozen=True)
class Registry:
    """`renew` gives an empty destination, and `read` what the newest of those holds."""

    renew: Callable[[], str]
    read: Callable[[], Holdings]


class _Hub(WritableHub):
    """For clients that die in the middle of a request."""

    def __init__(self, cache: Path) -> None:
        super().__init__(cache)
        self._server.handle_error = lambda request, client: None

    def respond(self, method: str, path: str, headers: dict, body: bytes) -> tuple:
        if len(body) < int(headers.get("Content-Length", 0)):
            return 400, {}, {}
        return super().respond(method, path, headers, body)


@contextlib.contextmanager
def mock_hub() -> Iterator[Registry]:
    names, repository = itertools.count(), ""

    def renew() -> str:
        nonlocal repository
        repository = f"org/model-{next(names)}"
        hub.blobs.clear()  # Or the weights would be sent only once.
        return f"hf://{repository}"

    def files(revision: str) -> Sample:
        return {k: v for k, v in hub.files(repository, revision).items() if k != ".gitattributes"}

    def read() -> Holdings:
        with hub.lock:
            refs = hub.refs[repository]
            releases = {tag: files(tag) for tag in refs["tags"]} | {LIVE: files("main")}
            return Holdings(releases, [f"branch {b}" for b in refs["branches"] if b != "main"])

    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_TOKEN", TOKEN)
        patch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
        folders = SimpleNamespace(mktemp=lambda name: Path(folder))
        with contextlib.contextmanager(fake_hub.serving)(_Hub, folders, patch) as hub:
            yield Registry(renew, read)


@contextlib.contextmanager
def mlflow_server() -> Iterator[Registry]:
    """The real one, on SQLite."""
    if not shutil.which(python := os.environ.get("SERVERS_PYTHON", _SERVERS_PYTHON)):
        sys.exit("missing program: MLflow's server. `make .venv/servers/installed` installs it.")
    names, model = itertools.count(), ""

    def renew() -> str:
        nonlocal model
        model = f"model-{next(names)}"
        shutil.rmtree(artifacts, ignore_errors=True)
        return f"models:/{model}"

    def read() -> Holdings:
        releases = {
            f"version {each.version}": files_in(
                artifacts / each.source.removeprefix("mlflow-artifacts:/") / "model"
            )
            for each in client.search_model_versions(f"name = '{model}'")
        }
        releases[LIVE] = releases[f"version {client.get_registered_model(model).aliases[LIVE]}"]
        experiments = [each.experiment_id for each in client.search_experiments()]
        runs = client.search_runs(experiments, f"attributes.run_name LIKE '{model} %'")
        unfinished = [f"run {run.info.run_name}" for run in runs if run.info.status != "FINISHED"]
        return Holdings(releases, unfinished)

    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        with serving_mlflow(python, Path(folder)) as port:
            import mlflow

            url = f"http://127.0.0.1:{port}"
            patch.setenv("MLFLOW_TRACKING_URI", url)
            artifacts, client = Path(folder, "mlartifacts"), mlflow.MlflowClient(url, url)
            yield Registry(renew, read)
