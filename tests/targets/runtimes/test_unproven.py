"""An export that was never run holds its release, until a run that can has checked it."""

import hashlib
import json
import shutil

import pytest
import tiny
import yaml
from click.testing import CliRunner

import weightship
from tests.targets.gguf import kit
from weightship.cli import commands
from weightship.targets.compressed.target import CompressedTarget
from weightship.targets.gguf import ollama
from weightship.targets.model_folder import sync_and_read_back

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick")]


@pytest.fixture
def recipe(decoder, tmp_path):
    def write(**keys):
        content = {"checkpoint": str(decoder), "output": "out/{id}", "latest": "out/latest"}
        (tmp_path / "release.yaml").write_text(yaml.safe_dump(content | keys))
        return tmp_path / "release.yaml"

    return write


def cli(*words):
    return CliRunner().invoke(commands, list(map(str, words)), catch_exceptions=False)


def states(recipe):
    return [each["state"] for each in json.loads(cli("list", recipe, "--json").stdout)["releases"]]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_it_is_held_and_then_checked_by_the_next_run_that_can(recipe, little_memory, tmp_path):
    recipe, latest = recipe(compressed=True), tmp_path / "out/latest"
    with little_memory():
        first = cli("run", recipe, "--direct")
        assert (first.exit_code, latest.exists(), states(recipe)) == (3, False, ["held"])
        assert "was not run (it would take" in first.stdout
        with pytest.MonkeyPatch.context() as patch:  # Nothing is built again in vain.
            patch.delattr("weightship.flows.pipeline.save_serving")
            held = weightship.run(recipe)
    assert (held.status, held.state) == ("up to date", "held")
    assert "an export was never run" in cli("show", held.path).stdout

    before, proven = contents(held.path), weightship.run(recipe)
    assert (proven.id, proven.promoted, states(recipe)) == (held.id, True, ["live"])
    assert contents(latest.resolve()) == before
    assert "it would take" not in cli("show", latest).stdout
    with little_memory():
        assert weightship.run(recipe).state == "live"


def test_a_wrong_export_stays_held_when_it_is_run_at_last(
    recipe, little_memory, tmp_path, monkeypatch
):
    write = CompressedTarget.write

    def misconfigured(self, model, folder):
        written = write(self, model, folder)
        tiny.edit_json(folder / "config.json", rms_norm_eps=0.5)
        written.files.update(sync_and_read_back(folder, ["config.json"])[0])
        return written

    monkeypatch.setattr(CompressedTarget, "write", misconfigured)
    recipe = recipe(compressed=True)
    with little_memory():
        assert weightship.run(recipe).state == "held"
    with pytest.raises(weightship.CheckFailed, match="does not answer"):
        weightship.run(recipe)
    assert (states(recipe), (tmp_path / "out/latest").exists()) == (["held"], False)


def test_it_does_not_overwrite_what_is_served(recipe, little_memory, light):
    fixed = {"output": "served", "latest": None, "overwrite": True}
    served = weightship.run(recipe(**fixed))
    with little_memory(), pytest.raises(weightship.Held, match="was not run"):
        weightship.run(recipe(**fixed, checkpoint=str(light), compressed={"schemes": "fp8"}))
    assert tiny.read_json(served.path / "release.json")["id"] == served.id


def test_a_person_may_promote_it_and_is_told(recipe, little_memory):
    recipe = recipe(compressed={"schemes": "fp8"})
    with little_memory():
        held = weightship.run(recipe)
    assert "not run  fp8 in transformers" in cli("promote", held.path).stdout
    assert states(recipe) == ["live"]


def test_later_checks_count_only_for_the_files_that_they_saw(
    recipe, little_memory, light, tmp_path
):
    export = {"compressed": {"schemes": "fp8"}, "latest": None}
    with little_memory():
        proven, other = (
            weightship.run(recipe(**export, **keys)) for keys in ({}, {"checkpoint": str(light)})
        )
    weightship.run(recipe(**export))
    scores = tmp_path / "out/.scores"
    shutil.copytree(scores / proven.id, scores / other.id)
    assert states(recipe(**export)) == ["held", "published"]


def test_one_that_version_0_2_published_is_held_and_checked_too(recipe, little_memory):
    recipe = recipe(compressed={"schemes": "fp8"})
    with little_memory():
        held = weightship.run(recipe)
    record, sums = held.path / "release.json", held.path / "SHA256SUMS"
    before = hashlib.sha256(record.read_bytes()).hexdigest()
    stored_then = {"name", "status", "detail"}
    tiny.edit_json(record, checks=[each.model_dump(include=stored_then) for each in held.checks])
    after = hashlib.sha256(record.read_bytes()).hexdigest()
    sums.write_text(sums.read_text().replace(before, after))
    with little_memory():
        assert weightship.run(recipe).state == "held"
    assert weightship.run(recipe).promoted


def test_a_modelfile_that_no_ollama_has_read_holds_it_too(recipe, monkeypatch):
    kit.llama_cpp()
    kit.ollama()
    kit.fork_workers(monkeypatch)
    recipe = recipe(gguf={"types": "F16"})
    with monkeypatch.context() as patch:
        patch.setattr(ollama, "find_ollama", lambda: None)
        held = cli("run", recipe, "--direct")
    assert held.exit_code == 3 and "weightship setup gguf" in held.stdout
    assert weightship.run(recipe).promoted
