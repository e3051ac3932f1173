"""What is live, or what a person made, is never lost or replaced by mistake."""

import errno
import fcntl
import getpass
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

import pytest
import tiny
import yaml
from click.testing import CliRunner

import weightship
from tests.release.test_promises import KILLED_BETWEEN_RENAMES
from weightship.cli import commands

HOUR = 3600
RECIPE = {
    "checkpoint": "run/checkpoint-*",
    "output": "../releases/{id}",
    "latest": "../releases/latest",
    "verify": {"behaviour": False},
}


class Project:
    """A folder with a `release.yaml` and a training run, driven from the command line."""

    def __init__(self, folder, **settings):
        self.folder, self.link = folder, folder.parent / "releases/latest"
        folder.mkdir(parents=True)
        self.configure(**settings)

    def configure(self, **settings):
        (self.folder / "release.yaml").write_text(yaml.dump(RECIPE | settings))

    def save(self, step, hours_ago, seed=None, log=None):
        model = tiny.llama(seed=step if seed is None else seed)
        folder = tiny.save_base(self.folder / f"run/checkpoint-{step}", model)
        if log:
            (folder / "trainer_state.json").write_text(json.dumps({"log_history": log}))
        for file in folder.iterdir():
            os.utime(file, (time.time() - hours_ago * HOUR,) * 2)
        return model

    def run(self, *words, step=None):
        named = ["--set", f"checkpoint={self.folder}/run/checkpoint-{step}"] if step else []
        printed = cli("run", self.folder / "release.yaml", "--direct", "--json", *named, *words)
        return json.loads(printed)

    def release(self, step, hours_ago, **details):
        self.save(step, hours_ago, **details)
        return Path(self.run(step=step)["path"])


def cli(*words):
    return CliRunner().invoke(commands, list(map(str, words)), catch_exceptions=False).stdout


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("PREFECT_HOME", str(tmp_path / "prefect"))
    return Project(tmp_path / "a")


def test_keep_spares_another_project_with_the_same_default_name(project, tmp_path):
    theirs = Project(tmp_path / "b", latest=None).release(7, 9)
    project.configure(keep=1)
    ours = [project.release(step, 5 - step) for step in (1, 2, 3)]
    assert [path.exists() for path in (theirs, *ours)] == [True, False, True, True]


@pytest.mark.parametrize("how", ["ln", "ln to a file", "promote", "an earlier recipe"])
def test_keep_spares_what_any_link_names(how, project, tmp_path):
    far = tmp_path / "srv/deep/down/prod"
    far.parent.mkdir(parents=True)
    project.configure(latest=str(far) if how == "an earlier recipe" else None)
    served = project.release(1, 9)
    if how == "promote":
        cli("promote", served, "--latest", far)
    elif how.startswith("ln"):
        (tmp_path / "srv/prod").symlink_to(served / "config.json" if "file" in how else served)
    project.configure(keep=1, latest=None)
    later = [project.release(step, 5 - step) for step in (2, 3)]
    assert [path.exists() for path in (served, *later)] == [True, False, True]


@pytest.mark.parametrize("added", ["eval.txt", ".git/HEAD"])
def test_overwrite_never_deletes_a_persons_file(added, project):
    project.configure(output="../releases/chat")
    path = project.release(1, 9)
    (path / added).parent.mkdir(exist_ok=True)
    (path / added).write_text("mine")
    project.save(2, 8)
    for words in ([], ["--set", "overwrite=true"]):
        with pytest.raises(weightship.InputError, match=added) as caught:
            project.run(*words)
        assert "overwrite" not in str(caught.value).replace(str(path), "")
    assert (path / added).read_text() == "mine"


def test_files_of_tools_are_reported_and_do_no_damage(project):
    path = project.release(1, 9)
    (path / ".cache/huggingface").mkdir(parents=True)
    for name in (".gitattributes", ".DS_Store", "._config.json", ".cache/huggingface/x.metadata"):
        (path / name).touch()
    assert all(name in cli("verify", path) for name in (".gitattributes", ".cache", "Verified"))
    assert project.run()["status"] == "up to date"
    (path / "added_tokens.json").write_text("{}")
    with pytest.raises(weightship.CheckFailed, match=r"extra: added_tokens\.json"):
        cli("verify", path)


@pytest.mark.slow
def test_run_that_fails_early_restores_what_a_kill_moved_aside(adapter, base, out):
    old = tiny.release(base, out)
    killed = subprocess.run([sys.executable, "-c", KILLED_BETWEEN_RENAMES, adapter, out])
    assert (killed.returncode, out.exists()) == (-signal.SIGKILL, False)
    with pytest.raises(weightship.InputError, match="does not exist"):
        tiny.release(base.with_name("absent"), out.with_name("{checkpoint}"))
    assert tiny.read_json(out / "release.json")["id"] == old.id


@pytest.mark.parametrize("is_cleared", [True, False])
@pytest.mark.parametrize("has_log", [True, False])
def test_new_training_in_the_same_folder_is_newer_by_its_log_or_a_person(
    has_log, is_cleared, project
):
    project.configure(keep=1)
    project.release(1000, 9, log=has_log and [{"loss": 2}])
    if is_cleared:
        shutil.rmtree(project.folder / "run")
    for step in (100, 200, 300, 400):
        model = project.save(step, -step / 1000, log=has_log and [{"loss": 3}])
        made = project.run()
        if step == 100 and not has_log:
            assert (made["origin"]["step"], made["state"]) == (100, "waiting")
            assert "no log tells a new training from a copy" in made["notes"][-1]
            cli("promote", made["path"])
        tiny.assert_same_logits(project.link, model)
    kept = project.link.parent.glob("*/release.json")
    assert {tiny.read_json(path)["origin"]["step"] for path in kept} == {300, 400}
    assert not project.run(step=100)["promoted"]


def test_earlier_step_that_is_copied_in_later_is_not_newer(project):
    newest = project.release(200, 9, log=[{"loss": 3}, {"loss": 2}])
    project.release(100, 1, log=[{"loss": 3}])
    assert project.run()["origin"]["step"] == 200
    assert project.link.resolve() == newest


@pytest.mark.parametrize("latest", ["../releases/latest", None])
@pytest.mark.parametrize("threads", [1, 3])
def test_overwrite_never_serves_an_older_step(latest, threads, project):
    project.configure(output="../releases/chat", overwrite=True, latest=latest)
    models = {step: project.save(step, 9 - step) for step in (2, 3, 5)}
    recipe = yaml.safe_load((project.folder / "release.yaml").read_text())
    recipe |= {key: recipe[key] and project.folder / recipe[key] for key in ("output", "latest")}

    def run(step):
        try:
            return weightship.run(
                recipe | {"checkpoint": project.folder / f"run/checkpoint-{step}"}
            )
        except weightship.InputError as error:
            assert "later" in str(error)

    with ThreadPoolExecutor(threads) as pool:
        assert next(iter(list(pool.map(run, (5, 2, 3))))).status == "published"
    tiny.assert_same_logits(project.folder / "../releases/chat", models[5])


def test_overwrite_spares_what_another_recipe_serves(project, tmp_path):
    project.configure(output="../releases/chat")
    project.release(1, 9)
    other = Project(tmp_path / "b", output="../releases/chat", latest=None, overwrite=True)
    with pytest.raises(weightship.InputError, match="another recipe has it in service"):
        other.release(2, 8)


@pytest.mark.parametrize("history", ["as written", "of version 0.1"])
def test_rollback_holds_through_a_change_of_recipe(history, project):
    good, bad = project.release(1, 9), project.release(2, 8)
    cli("promote", good)
    if history == "of version 0.1":
        ids = [good.name, bad.name, good.name]
        project.link.with_name(".latest.history.json").write_text(json.dumps(ids))
    else:  # Neither losing the release nor touching the checkpoint makes it forget.
        shutil.rmtree(bad)
        project.save(2, 7)
    project.configure(vocab={"add_tokens": ["<x>"]})
    again = project.run()
    assert (again["status"], again["promoted"]) == ("published", False)
    assert project.link.resolve() == good
    newer = project.release(3, 6)
    assert project.link.resolve() == newer


def test_trial_is_published_and_not_promoted_unless_asked(project):
    project.configure(keep=1, serving={"dtype": "float32"})
    live = project.release(1, 9)
    trial = project.run("--set", "serving.dtype=float16")
    assert (trial["status"], trial["promoted"]) == ("published", False)
    assert "trial" in trial["notes"][-1]
    assert (project.run()["status"], project.link.resolve()) == ("up to date", live)
    assert project.run("--set", "serving.dtype=float16", "--promote")["promoted"]
    # Naming a checkpoint, or a value that the recipe has, is no override.
    project.save(2, 8)
    assert project.run("--set", "serving.dtype=fp32", step=2)["promoted"]


def test_a_run_into_another_folder_is_a_trial(project, tmp_path):
    live = project.release(1, 9)
    project.save(2, 8)
    tried = project.run("--output", str(tmp_path / "scratch"))
    assert (tried["status"], project.link.resolve()) == ("published", live)
    assert "overrides the recipe's output" in tried["notes"][-1]


def test_no_promote_leaves_latest_alone(project):
    live = project.release(1, 9)
    project.save(2, 8)
    assert project.run("--no-promote")["status"] == "published"
    assert not weightship.run(project.folder / "release.yaml", promote=False).promoted
    assert project.link.resolve() == live


@pytest.mark.parametrize("latest", ["../releases/latest", None])
@pytest.mark.parametrize("words", [["--set", "serving.dtype=float16"], ["--no-promote"]])
def test_trial_does_not_overwrite_production(latest, words, project):
    project.configure(output="../releases/chat", overwrite=True, latest=latest)
    path = project.release(1, 9)
    project.save(2, 8)
    with pytest.raises(weightship.InputError, match="not replaced"):
        project.run(*words)
    tiny.assert_same_logits(path, tiny.llama(seed=1))


def test_verify_and_promote_say_when_behaviour_was_never_checked(project):
    unproven = project.release(1, 9)
    project.configure(verify={"behaviour": True})
    proven = project.release(2, 8)
    for command in ("verify", "promote"):
        assert "behaviour: it was never checked" in cli(command, unproven)
        assert "never checked" not in cli(command, proven)


def test_history_says_when_by_whom_and_why(project):
    began = datetime.now(UTC)
    first, second = project.release(1, 9), project.release(2, 8)
    cli("promote", first, "--reason", "answers in French")
    moves = tiny.read_json(project.link.with_name(".latest.history.json"))
    assert [(move["id"], move["checkpoint"], move["why"]) for move in moves] == [
        (first.name, "checkpoint-1", "the first release"),
        (second.name, "checkpoint-2", "a newer checkpoint"),
        (first.name, "checkpoint-1", "rolled back: answers in French"),
    ]
    assert {move["by"] for move in moves} == {getpass.getuser()}
    times = [began, *(datetime.fromisoformat(move["at"]) for move in moves), datetime.now(UTC)]
    assert times == sorted(times)


@pytest.fixture(params=[True, False], ids=["dry run", "run"])
def refused_early(request, base, tmp_path, monkeypatch):
    """Asserts a refusal that comes before the weights, which here would fail their own check."""
    tiny.edit_json(base / "config.json", hidden_size=64)
    monkeypatch.chdir(tmp_path)

    def check(words, **recipe):
        before = sorted(tmp_path.rglob("*"))
        with pytest.raises(weightship.InputError, match=words):
            weightship.run(
                {"checkpoint": base, "output": "out/{id}"} | recipe, dry_run=request.param
            )
        assert sorted(tmp_path.rglob("*")) == before

    return check


def test_outputs_and_links_that_cannot_work(refused_early, tmp_path):
    refused_early("outside the output", output="out", latest="out/latest")
    refused_early("outside the output", output="out", latest="out")
    refused_early("inside or above", output="out/{id}", latest="out")
    refused_early("inside or above", name="chat", output="out/{name}", latest="out/chat/latest")
    (tmp_path / "real").mkdir()
    (tmp_path / "alias").symlink_to("real")
    refused_early("inside or above", output="real/chat", latest="alias/chat/latest")
    for placeholder in ("id", "step", "checkpoint"):
        refused_early("one link for all", latest=f"out/{{{placeholder}}}-latest")
    for output in ("hf://acme/chat", "models:/chat", "s3:/bucket/chat"):
        refused_early("should be a folder", output=output)
    refused_early("named like a file", output="out/chat.gguf")
    (tmp_path / "real/thesis.txt").touch()
    refused_early("is not a release", output="real")
    refused_early("Cannot write", output="real/thesis.txt/{id}")
    refused_early("mount point", output="/dev/shm" if os.path.ismount("/dev/shm") else "/dev")


@pytest.mark.parametrize(
    ("module", "name", "code", "words"),
    [(fcntl, "flock", errno.ENOLCK, "no file locks"), (os, "symlink", errno.EPERM, "no links")],
)
def test_disk_without_locks_or_links(module, name, code, words, refused_early, monkeypatch):
    def unsupported(*_, **__):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(module, name, unsupported)
    refused_early(words, latest="out/latest")


def test_file_name_that_is_not_utf8(refused_early, base):
    (base / "additional_chat_templates").mkdir()
    (base / "additional_chat_templates/caf\udce9.jinja").write_text(tiny.CHAT)
    refused_early(r"(?s)not UTF-8.*caf\\xe9\.jinja")
