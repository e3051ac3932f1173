"""Who may name the command, what it is given, and what is said of it."""

import json
import logging
import os
import shutil
import signal
import sys

import pytest
import yaml
from prefect_server import eventually

import weightship
from tests.processes.test_supervised import has_ended, written_pid
from tests.rollout.kit import ROLLOUT
from weightship.errors import InputError

AWKWARD = """it's a "b" $(touch ran); `touch ran` $HOME"""
RECORD = "import json, sys; json.dump(sys.argv[1:], open('words', 'w'))"


@pytest.mark.parametrize("form", ["string", "list"])
def test_paths_and_variables_stay_text(site, monkeypatch, form):
    monkeypatch.setenv("NOTE", AWKWARD)
    site.link = str(site.folder / AWKWARD / "latest")
    words = ["{release}/a", "${NOTE}", "{name}:{id}", "{checkpoint}", "{latest}", "%{size}"]
    command = [sys.executable, "-Sc", RECORD, *words]
    line = f'{sys.executable} -Sc "{RECORD}" \\\n {" ".join(words)}\n'
    site.settings["rollout"] = {"command": command if form == "list" else line}
    release = site.run(1)
    expected = [f"{release.path}/a", AWKWARD, f"chat:{release.id}", "checkpoint-1", site.link]
    assert json.loads((site.folder / "words").read_text()) == [*expected, "%{size}"]
    assert not (site.folder / "ran").exists()


def test_a_script_gets_an_awkward_path_only_as_a_variable(site):
    site.link = str(site.folder / AWKWARD / "latest")
    site.settings["rollout"] = {"command": ["sh", "-ec", "./deploy {release}"]}
    with pytest.raises(InputError, match=r'write "\$WEIGHTSHIP_RELEASE"'):
        site.run(1)
    assert not (site.folder / AWKWARD).exists()
    site.settings["rollout"] = {"command": ["sh", "-ec", './deploy "$WEIGHTSHIP_RELEASE"']}
    site.run(1)
    assert site.live() == (1, 1) and not (site.folder / "ran").exists()


def test_a_checkpoints_name_never_becomes_a_script(site, tmp_path):
    site.settings["rollout"] = {"command": ["sh", "-c", "echo {checkpoint}"]}
    copy = shutil.copytree(site.adapters / "checkpoint-1", tmp_path / "a;touch ran")
    site.settings["checkpoint"] = str(copy)
    with pytest.raises(weightship.CheckFailed, match="WEIGHTSHIP_CHECKPOINT"):
        site.run(1)
    assert not (site.folder / "ran").exists()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"rollout": {"timeout": 5}}, "needs a command or a server"),
        ({"rollout": {"command": "true", "model": "chat"}}, "has a model, but no server"),
        ({"rollout": {"command": "true && true"}}, "an unquoted &&, but no shell"),
        ({"rollout": {"command": "true\ntrue"}}, "a line break"),
        ({"rollout": {"command": "true 'a"}}, "No closing quotation"),
        ({"rollout": {"command": "true {model}"}}, "unknown placeholder {model}; use {release}"),
        ({"rollout": {"command": "no-such-deploy"}}, "no-such-deploy, which is no program"),
        ({"rollout": {"server": "127.0.0.1:1"}}, "should be a URL"),
        ({"rollout": {"server": "http://127.0.0.1:1?key=a"}}, "WEIGHTSHIP_SERVER_API_KEY"),
        ({"latest": None}, "rollout needs latest"),
        ({"output": "releases/model", "overwrite": True}, "goes back to"),
    ],
)
def test_a_rollout_that_cannot_work_is_refused_before_any_work(site, settings, words):
    site.settings |= settings
    with pytest.raises(InputError) as refusal:
        site.run(1)
    assert words in str(refusal.value) and not (site.folder / "releases").exists()


@pytest.mark.parametrize(
    "assignment",
    ["rollout.command=touch ran", "rollout.command=[touch, ran]", "rollout={command: touch ran}"],
)
def test_no_override_names_the_command(site, assignment):
    with pytest.raises(InputError, match=r"own file can set rollout\.command"):
        site.cli("run", site.write(1), "--direct", "--set", assignment)


def test_nor_does_a_mapping(site):
    with pytest.raises(InputError, match=r"own file can set rollout\.command"):
        weightship.run(yaml.safe_load(site.write(1).read_text()))
    assert site.calls() == []


def test_more_time_makes_no_trial(site):
    site.cli("run", site.write(1), "--direct", "--set", "rollout.timeout=1h")
    assert site.live() == (1, 1)


def test_a_folder_alone_moves_nothing_unless_the_recipe_is_at_hand(site, tmp_path, monkeypatch):
    first = site.run(1)
    second = site.run(2)
    planted = site.recipe.read_text().replace("./deploy {release}", "touch ran")
    for folder in (tmp_path, first.path.parent, second.path):
        if folder != tmp_path:
            (folder / "chat.yaml").write_text(planted)
        monkeypatch.chdir(folder)
        for words in (("rollback", site.link), ("promote", first.path)):
            with pytest.raises(InputError, match="the recipe chat rolls it out"):
                site.cli(*words)
    assert site.live() == (2, 2) and not [*tmp_path.rglob("ran")]
    (second.path / "chat.yaml").unlink()

    monkeypatch.chdir(tmp_path)
    assert "not rolled out" in site.cli("rollback", site.link, "--no-rollout")
    assert site.live() == (1, 2)
    site.cli("promote", second.id, "--recipe", site.recipe)
    monkeypatch.chdir(site.folder)
    site.cli("rollback", "releases")
    assert (site.calls(), site.live()) == ([1, 2, 2, 1], (1, 1))


def test_a_rollout_that_was_removed_is_no_longer_asked_for(site, tmp_path, monkeypatch):
    site.run(1)
    site.settings.clear()
    assert site.run(2).rollout is None
    monkeypatch.chdir(tmp_path)
    assert weightship.rollback(site.link).moved and site.calls() == [1]


def test_an_approval_is_rolled_out(site):
    site.settings["require_approval"] = True
    release = site.run(1)
    assert site.calls() == []
    weightship.promote(release.id)
    assert site.live() == (1, 1)


def test_a_slow_command_is_stopped_with_what_it_started(site):
    script = "sleep 600 & echo $! > pid; wait"
    site.settings["rollout"] = {"command": ["sh", "-c", script], "timeout": 0.5}
    with pytest.raises(weightship.CheckFailed, match=r"(?s)after 0.5 seconds.*rollout\.timeout"):
        site.run(1)
    eventually(lambda: has_ended(written_pid(site.folder)))


def test_a_server_that_the_command_started_stays(site):
    script = "(until [ -e go ]; do sleep 0.02; done; touch alive; exec sleep 600) & echo $! > pid"
    site.settings["rollout"] = {"command": ["sh", "-c", script]}
    site.run(1)
    pid = written_pid(site.folder)
    site.set("go")
    eventually(lambda: (site.folder / "alive").exists() or has_ended(pid))
    assert not has_ended(pid)
    os.kill(pid, signal.SIGKILL)


@pytest.mark.parametrize("failing", ["command", "server"])
def test_no_secret_is_stored_or_said(site, monkeypatch, caplog, failing):
    secrets = ["from-variable-1", "written-in-2", "inherited-3", "login-pw-4", "in-the-path-5"]
    monkeypatch.setenv("DEPLOY_WITH", secrets[0])
    monkeypatch.setenv("CLUSTER_TOKEN", secrets[2])
    script = f'echo "$1 $2 $CLUSTER_TOKEN"; exit {int(failing == "command")}'
    url = ROLLOUT["server"].replace("//", f"//me:{secrets[3]}@") + f"/{secrets[4]}"
    command = ["sh", "-c", script, "sh", "${DEPLOY_WITH}", f"--token={secrets[1]}"]
    site.settings["rollout"] = {"command": command, "server": url, "timeout": 0.5}
    site.answers += [InputError(f"{url} says {secrets[0]}")] * 1000
    with caplog.at_level(logging.DEBUG, "weightship"), pytest.raises(weightship.Error) as failure:
        site.run(1)
    assert "${DEPLOY_WITH}" in str(failure.value)
    stored = [path.read_bytes() for path in (site.folder / "releases").rglob("*") if path.is_file()]
    said = str(failure.value) + caplog.text + site.cli("show", site.recipe, "--json")
    assert [each for each in secrets if each.encode() in b"".join([*stored, said.encode()])] == []
