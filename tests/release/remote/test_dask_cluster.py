"""The release flow on a real Dask scheduler with two worker processes."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import uuid
from pathlib import Path

import psutil
import pytest
import tiny
from prefect_server import eventually

import weightship
from weightship.recipe.loading import load_recipe
from weightship.recipe.settings import Cluster
from weightship.release.verify import verify_release

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("prefect")]

CONFIGS = Path(__file__).parents[3] / "configs"
SETTINGS = {"serving.max_shard_size": "30kB", "verify.behaviour": "false"}

# Runs in each worker. Once `trap` exists, the first worker to write a tile stops there.
TRAP = """
import os, pathlib, signal
from weightship.writer import shards

def write_shard(path, tensors, masks, write=shards.write_shard):
    def progress(size):
        try:
            pathlib.Path("trap").rename(f"trapped-{os.getpid()}")
        except FileNotFoundError:
            return
        os.kill(os.getpid(), signal.SIGSTOP)

    pathlib.Path(f"wrote-{os.getpid()}").touch()
    return write(path, tensors, masks, progress)

def dask_setup(worker):
    shards.write_shard = write_shard
"""


@pytest.fixture(scope="module")
def cluster(prefect_server, tmp_path_factory):
    """The scheduler's address, and the folder in which its workers run."""
    folder = tmp_path_factory.mktemp("dask")
    (folder / "trap.py").write_text(TRAP)
    shared = ["--host", "127.0.0.1", "--scheduler-file", "scheduler.json", "--no-dashboard"]
    shared += ["--dashboard-address", "127.0.0.1:0"]
    worker = ["worker", *shared, "--nthreads", "1", "--no-nanny", "--preload", "trap.py"]
    worker += ["--local-directory", "."]
    with (folder / "log").open("w") as log:
        processes = [
            subprocess.Popen(
                [sys.executable, "-m", "dask", *command],
                cwd=folder, env=prefect_server.env, stdout=log, stderr=log,
            )
            for command in (["scheduler", *shared, "--port", "0"], worker, worker)
        ]  # fmt: skip
    try:
        eventually(lambda: (folder / "log").read_text().count("Registered to") == 2, 300)
        yield tiny.read_json(folder / "scheduler.json")["address"], folder
    finally:
        for process in processes:
            process.kill()
            process.wait()


@pytest.fixture
def recipe(model, cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("DASK_SCHEDULER", cluster[0])
    tiny.save_adapter(tmp_path / "runs/adapter", model)
    (tmp_path / "configs").mkdir()
    return shutil.copy(CONFIGS / "on-a-cluster.yaml", tmp_path / "configs")


def start(recipe, server, *options):
    settings = [f"--set={key}={value}" for key, value in SETTINGS.items()]
    command = [sys.executable, "-m", "weightship", "run", recipe, *settings, *options]
    return subprocess.Popen(command, env=server.env, stderr=subprocess.PIPE, text=True)


def assert_same_as_one_machine(recipe, tmp_path):
    from weightship.flows.pipeline import make_release

    (spread,) = (tmp_path / "releases/on-a-cluster").iterdir()
    alone = make_release(load_recipe(recipe, SETTINGS | {"output": tmp_path / "alone"}))
    manifest = verify_release(str(spread))[0]
    assert (manifest.id, manifest.inputs) == (alone.id, alone.manifest.inputs)
    for name in alone.manifest.files:
        assert (spread / name).read_bytes() == (alone.path / name).read_bytes()
    return [name for name in manifest.files if name.endswith(".safetensors")]


def run_id(errors):
    return errors.partition("Recording the run at ")[2].split()[0].rpartition("/")[2]


def test_two_workers_write_the_bytes_of_one_machine(recipe, cluster, prefect_server, tmp_path):
    run = start(recipe, prefect_server)
    errors = run.communicate(timeout=900)[1]
    assert run.returncode == 0, errors
    shards = assert_same_as_one_machine(recipe, tmp_path)
    assert len(shards) > 3
    assert len(list(cluster[1].glob("wrote-*"))) == 2

    def completed():
        runs = prefect_server.of_run("task_runs", run_id(errors))
        return {run["name"] for run in runs if run["state_type"] == "COMPLETED"}

    expected = {f"{unit} {name}" for unit in ("write_whole_shard", "scan_file") for name in shards}
    eventually(lambda: expected <= completed(), 120)


def test_a_shard_that_fails_for_good_fails_the_flow(recipe, model, prefect_server, tmp_path):
    broken = shutil.copytree(model, tmp_path / "broken")

    def spoil(tensors):
        tensors["model.layers.1.input_layernorm.weight"][3] = float("nan")

    tiny.edit_tensors(broken / "model.safetensors", spoil)
    run = start(recipe, prefect_server, f"--set=checkpoint={broken}")
    errors = run.communicate(timeout=900)[1]
    assert run.returncode == 2, errors
    assert "model.layers.1.input_layernorm.weight" in errors
    assert "Traceback" not in errors
    assert "has 2 workers" in errors
    assert prefect_server.finished(run_id(errors))["state_type"] == "FAILED"
    assert not list(tmp_path.glob("releases/*/[!.]*"))


def test_the_flows_release_to_a_store_and_promote_there(recipe, prefect_server, root, tmp_path):
    from weightship.release.destinations.s3_promotion import S3Pointer

    text = Path(recipe).read_text().replace("../releases", root) + f"latest: {root}/latest\n"
    Path(recipe).write_text(text + f"name: tts\nstaging: {tmp_path}/shared\n")
    run = start(recipe, prefect_server, "--promote")
    errors = run.communicate(timeout=900)[1]
    assert run.returncode == 0, errors
    assert verify_release(f"{root}/latest")[0].name == "tts"

    text = text.replace("/latest", "/approved") + "name: tts\n"
    script = "import sys, weightship.flows.promote as flows; flows.promote(*sys.argv[1:])"
    command = [sys.executable, "-c", script, text, tmp_path, "adapter"]
    login = {"PREFECT_API_AUTH_STRING": prefect_server.api.access.login}
    subprocess.run(command, env=prefect_server.env | login, check=True)
    assert S3Pointer.read(f"{root}/approved").target == S3Pointer.read(f"{root}/latest").target


def test_a_worker_is_killed_in_the_middle_of_a_shard(recipe, cluster, prefect_server, tmp_path):
    (cluster[1] / "trap").touch()
    run = start(recipe, prefect_server)
    eventually(lambda: run.poll() is not None or not (cluster[1] / "trap").exists())
    (trapped,) = cluster[1].glob("trapped-*")
    victim = int(trapped.name.removeprefix("trapped-"))
    assert psutil.Process(victim).ppid() == os.getpid()
    os.kill(victim, signal.SIGKILL)
    errors = run.communicate(timeout=900)[1]
    assert run.returncode == 0, errors
    assert_same_as_one_machine(recipe, tmp_path)


def test_a_cluster_that_is_not_there_is_explained(monkeypatch):
    from weightship.tasks import _cluster as cluster

    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 1)
    monkeypatch.setattr(cluster, "is_in_a_flow", lambda: True)
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        settings = Cluster(address=f"tcp://127.0.0.1:{unanswered.getsockname()[1]}")
        with pytest.raises(weightship.Error, match="cannot be reached"):
            cluster.open_cluster(settings).__enter__()
        monkeypatch.setitem(sys.modules, "prefect_dask", None)
        with pytest.raises(weightship.InputError, match=r'pip install "\.\[cluster\]"'):
            cluster.open_cluster(settings).__enter__()


def test_a_cluster_with_no_worker_or_a_lost_scheduler_ends_the_wait(monkeypatch):
    from distributed import LocalCluster
    from prefect_dask import DaskTaskRunner
    from prefect_dask.task_runners import PrefectDaskFuture

    from weightship.tasks import _cluster as cluster

    local = LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0")
    options = {"address": local.scheduler_address, "client_kwargs": {"timeout": 3}}
    with local, DaskTaskRunner(**options) as runner:
        future = PrefectDaskFuture(uuid.uuid4(), runner.client.submit(int))
        with monkeypatch.context() as patch:
            patch.setattr(cluster, "WORKERLESS_SECONDS", 0)
            with pytest.raises(weightship.Error, match="has had no worker"):
                cluster._wait_for_some(runner, {"shard": future})
        local.close()
        assert cluster._wait_for_some(runner, {"shard": future}) == ["shard"]
        with pytest.raises(weightship.Error, match="scheduler was lost"):
            cluster._result("shard", future)


def test_a_worker_with_other_versions_or_disks_refuses(tmp_path):
    from weightship.tasks._cluster import run_shard_job
    from weightship.writer.saving import write_whole_shard

    with pytest.raises(weightship.InputError, match="same versions"):
        run_shard_job(b"", "weightship 0.0 and torch 1.0")
    with pytest.raises(weightship.InputError, match="A worker cannot see"):
        write_whole_shard(tmp_path / "elsewhere/model.safetensors", {}, ())
