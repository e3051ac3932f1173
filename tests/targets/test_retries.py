"""A task that failed after it began to write can run again, and gives the same release."""

import subprocess
import sys

import pytest
import tiny

import weightship
from tests.targets.coreml.packages import save_bundle
from tests.targets.gguf import kit
from weightship import tasks
from weightship.errors import TransientError
from weightship.targets.compressed import outputs_check
from weightship.targets.compressed import target as compressed
from weightship.targets.coreml import target as coreml
from weightship.targets.gguf import ollama
from weightship.targets.gguf import target as gguf
from weightship.targets.mlx import target as mlx
from weightship.targets.onnx import target as onnx
from weightship.writer import saving

pytestmark = pytest.mark.slow

EXPORTS = {
    "gguf": (gguf.GgufTarget, tasks.export_gguf),
    "compressed": (compressed.CompressedTarget, tasks.export_compressed),
    "mlx": (mlx.MlxTarget, tasks.export_mlx),
    "onnx": (onnx.OnnxTarget, tasks.export_onnx),
}
IN_A_FLOW = """
import prefect, weightship
from weightship.errors import TransientError
from weightship.targets.mlx.target import MlxTarget

check, outages = MlxTarget.check, [TransientError("The store did not answer.")]

def unreliable(*arguments):
    if outages:
        raise outages.pop()
    return check(*arguments)

MlxTarget.check = unreliable

@prefect.flow
def ship():
    return weightship.run({"checkpoint": "./model", "output": "out", "mlx": True})

print(ship(return_state=True).state_details.flow_run_id)
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return kit.save_model(tmp_path_factory.mktemp("retries") / "model")


@pytest.fixture
def retried(monkeypatch):
    """Calls a task as Prefect does: again with the same arguments, after `owner.name` failed."""
    kit.fork_workers(monkeypatch)
    for target in (outputs_check, onnx):
        monkeypatch.setattr(target, "run_isolated", kit.in_a_fork)
    monkeypatch.setattr(ollama, "find_ollama", lambda: None)

    def call(owner, name, scrap, task, *arguments):
        def outage(*_):
            scrap.write_text("half")
            raise TransientError("The store did not answer.")

        with monkeypatch.context() as patch, pytest.raises(TransientError):
            patch.setattr(owner, name, outage)
            task(*arguments)
        return task(*arguments)

    return call


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_runs_again(name, model, retried, tmp_path):
    if name == "gguf":
        kit.llama_cpp()
    kind, task = EXPORTS[name]
    with tasks.staging(tmp_path / "out") as staged:
        staged = tasks.save_serving(tasks.load_checkpoint(model), staged)
        scrap = staged.folder / name.replace("compressed", "fp8") / "scrap"
        release = tasks.publish(tasks.verify_hashes(retried(kind, "check", scrap, task, staged)))
    weightship.verify(release)
    assert (
        tiny.release(model, tmp_path / "at once", name="release", **{name: True}).id == release.id
    )


def test_an_export_to_the_root_runs_again(retried, tmp_path):
    for name in ("bundle", "parts"):
        (tmp_path / name).mkdir()
    settings = {"source": save_bundle(tmp_path / "bundle", tmp_path / "parts")}
    with tasks.staging(tmp_path / "out") as staged:
        fault = (coreml.CoreMLTarget, "check", staged.folder / "scrap")
        staged = retried(*fault, tasks.derive_coreml_ctc, staged, settings)
        release = tasks.publish(tasks.verify_hashes(staged))
    weightship.verify(release)
    assert weightship.run({"coreml": settings, "output": tmp_path / "at once"}).id == release.id


def test_save_serving_runs_again(model, retried, tmp_path):
    with tasks.staging(tmp_path / "out") as staged:
        fault = (saving, "check_read_evidence", staged.folder / "scrap")
        staged = retried(*fault, tasks.save_serving, tasks.load_checkpoint(model), staged)
        release = tasks.publish(tasks.verify_hashes(staged))
    assert tiny.release(model, tmp_path / "at once").id == release.id


@pytest.mark.xdist_group("prefect")
def test_prefect_retries_an_export_to_its_end(prefect_server, tmp_path):
    kit.save_model(tmp_path / "model")
    env = prefect_server.env | {"PREFECT_API_AUTH_STRING": prefect_server.api.access.login}
    done = subprocess.run(
        [sys.executable, "-c", IN_A_FLOW], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert prefect_server.finished(done.stdout.strip())["state_type"] == "COMPLETED", done.stderr
    assert "Retry 1/3" in done.stderr
    weightship.verify(tmp_path / "out")
    assert (tmp_path / "out/mlx/model.safetensors").is_file()
