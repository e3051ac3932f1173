"""Pushes to MLflow's real server, and the whole way from a bucket to both registries."""

import itertools
import json
import sys
import uuid
from pathlib import Path

import pytest
import tiny
from gating import BEST, EARLY, OVERFITTED

import weightship
from tests.release.remote.killing import is_killed
from weightship.release.registries import mlflow_registry

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("mlflow")]


@pytest.fixture
def name():
    return f"chat-{uuid.uuid4().hex[:6]}"


@pytest.fixture
def release(model, tmp_path):
    return tiny.release(
        model, tmp_path / "out", generation={"max_new_tokens": 5, "do_sample": False}
    )


def versions(registry, name):
    return registry.search_model_versions(f"name = '{name}'")


def test_both_of_mlflows_loaders_give_the_model(
    registry, mlflow_server, name, release, model, capsys
):
    import mlflow.transformers

    weightship.push(release, f"models:/{name}")
    assert capsys.readouterr().out == ""
    pipeline = mlflow.transformers.load_model(f"models:/{name}@live")
    assert (tiny.logits(pipeline.model) == tiny.logits(tiny.load(model))).all()
    function = mlflow.pyfunc.load_model(f"models:/{name}/1")
    assert function.predict("Hi") == [pipeline("Hi", do_sample=False)[0]["generated_text"]]
    copy = mlflow.artifacts.download_artifacts(f"models:/{name}/1")
    weightship.verify(f"{copy}/model")

    mlflow_server.reset()
    weightship.push(release, f"models:/{name}")
    assert {method for method, *_ in mlflow_server.requests} == {"GET"}
    (version,) = versions(registry, name)
    assert version.tags["weightship.id"] == release.id
    assert version.tags["weightship.check.file digests"].startswith("passed")
    assert str(model) not in json.dumps(version.tags)


def test_a_push_that_is_killed_at_any_request_is_resumed(
    registry, mlflow_server, name, release, monkeypatch
):
    import mlflow

    # Every file takes the same requests, so one stands for all.
    files = {"model/model.safetensors": release.path / "model.safetensors"}
    monkeypatch.setattr(mlflow_registry, "model_files", lambda *_: files)

    def is_whole(version):
        copy = Path(mlflow.artifacts.download_artifacts(version.source, dst_path=scratch))
        return all((copy / at).read_bytes() == path.read_bytes() for at, path in files.items())

    for fatal in itertools.count():
        own, requests = f"{name}-{fatal}", itertools.count()
        scratch = release.path.with_name(own)
        was_killed = is_killed(
            release,
            f"models:/{own}",
            lambda hook: setattr(mlflow_server, "loses", hook),
            lambda *_, requests=requests, fatal=fatal: next(requests) == fatal,
        )
        # A push that finds a version sends no file, so this also judges one that the kill left.
        weightship.push(release, f"models:/{own}")
        (version,) = versions(registry, own)
        assert is_whole(version)
        assert registry.get_model_version_by_alias(own, "live").version == version.version
        if not was_killed:
            break
    assert fatal > 15


def test_bytes_that_the_server_loses_make_no_version(registry, mlflow_server, name, release):
    mlflow_server.before = lambda method, path: method == "PUT" and "safetensors" in path and 200
    with pytest.raises(weightship.CheckFailed, match=r"other bytes for .*model\.safetensors"):
        weightship.push(release, f"models:/{name}")
    assert versions(registry, name) == []


def test_an_empty_file_is_pushed(registry, name, tmp_path):
    (tiny.save_base(tmp_path / "model") / "NOTICE").touch()
    release = tiny.release(tmp_path / "model", tmp_path / "out", push=f"models:/{name}")
    assert release.manifest.files["NOTICE"].size == 0
    assert len(versions(registry, name)) == 1


def test_a_package_that_the_artifact_store_needs_is_named(
    registry, name, release, root, monkeypatch
):
    registry.create_experiment(name, artifact_location=root)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", name)
    monkeypatch.setitem(sys.modules, "boto3", None)
    with pytest.raises(weightship.InputError, match="needs the package boto3"):
        weightship.push(release, f"models:/{name}")


def test_a_second_version_goes_if_the_login_may_delete_it(registry, mlflow_server, name, release):
    weightship.push(release, f"models:/{name}")
    (first,) = versions(registry, name)
    registry.create_model_version(name, first.source, first.run_id, first.tags)
    mlflow_server.before = lambda method, path: method == "DELETE" and 403
    assert f"models:/{name}/1" in weightship.push(release, f"models:/{name}")[0]
    mlflow_server.reset()
    weightship.push(release, f"models:/{name}")
    assert [each.version for each in versions(registry, name)] == ["1"]


def test_with_no_server_named_nothing_is_built(model, tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    with pytest.raises(weightship.InputError, match="Set MLFLOW_TRACKING_URI"):
        tiny.release(model, tmp_path / "out", push="models:/chat")
    assert not (tmp_path / "out").exists()


def test_from_a_bucket_through_the_gate_to_both_registries_and_back(
    project, s3, root, hub, registry, name
):
    def run(step):
        s3.put(
            str(project.training.checkpoint(step)), f"{root}/run/checkpoint-{step}", recursive=True
        )
        return project.run(
            step,
            checkpoint=f"{root}/run/checkpoint-*",
            output=f"{root}/releases/{{id}}",
            latest=f"{root}/releases/latest",
            push=["hf://org/chat", f"models:/{name}"],
        )

    def served():
        return {
            json.loads(s3.cat(f"{root}/releases/latest"))["points_to"],
            json.loads(hub.files("org/chat")["release.json"])["id"],
            registry.get_model_version_by_alias(name, "live").tags["weightship.id"],
        }

    early, best = run(EARLY), run(BEST)
    assert served() == {best.id}
    metrics = registry.get_run(registry.get_model_version(name, "2").run_id).data.metrics
    assert metrics["loss"] == pytest.approx(project.training.eval_losses[BEST], rel=1e-3)
    held = run(OVERFITTED)
    assert (held.state, served(), len(versions(registry, name))) == ("held", {best.id}, 3)

    assert project.cli("rollback", project.recipe).exit_code == 0
    assert served() == {early.id}
    assert weightship.run(project.recipe).status == "up to date"
    assert served() == {early.id}


def test_with_no_latest_a_run_that_finishes_late_does_not_serve_its_older_step(
    registry, name, project
):
    keys = {"latest": None, "evaluate": None, "push": f"models:/{name}"}
    for step, served in ((BEST, BEST), (EARLY, BEST), (OVERFITTED, OVERFITTED)):
        project.run(step, **keys)
        live = registry.get_model_version_by_alias(name, "live")
        assert live.tags["weightship.step"] == str(served)
    assert len(versions(registry, name)) == 3
