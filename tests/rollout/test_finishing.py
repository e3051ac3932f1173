"""A rollout that is killed or interrupted is finished by whatever comes next."""

import itertools
import os
import shutil
import signal
import subprocess
import sys

import pytest
from prefect_server import eventually

import weightship
from tests.processes.test_supervised import has_ended, written_pid


class Killed(BaseException):
    pass


def leave_unfinished(site, step):
    site.answers += [Killed()]
    site.set(f"ignore-{step}")
    with pytest.raises(Killed):
        site.run(step)
    site.unset(f"ignore-{step}")
    assert site.listed()[step] == ("live", "unfinished")


@pytest.mark.parametrize("fault", ["none", "refuse-2"])
def test_a_run_that_dies_before_any_write_of_the_link_is_finished(site, fault, tmp_path):
    site.run(1)
    site.run(2, promote=False)
    site.set(fault)
    start = shutil.copytree(site.folder / "releases", tmp_path / "start", symlinks=True)
    served, replace = (site.folder / "served").read_text(), os.replace

    def replace_or_die(source, target):
        if "latest" in os.fspath(target).rpartition("/")[2] and next(writes_left) == 0:
            raise Killed
        replace(source, target)

    for fatal in itertools.count():
        shutil.rmtree(site.folder / "releases")
        shutil.copytree(start, site.folder / "releases", symlinks=True)
        (site.folder / "served").write_text(served)
        writes_left, endings = itertools.count(fatal, -1), []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "replace", replace_or_die)
            for _ in range(2):
                try:
                    endings.append(site.run(2).state)
                except (Killed, weightship.CheckFailed) as error:
                    endings.append(type(error))
        if fault == "none":
            assert site.listed()[2] == ("live", "proven") and site.live() == (2, 2)
        else:
            assert site.listed() == {1: ("live", "proven"), 2: ("reverted", "failed")}
            assert site.live() == (1, 1) and weightship.CheckFailed in endings
        if Killed not in endings:
            break
    assert fatal >= (4 if fault == "none" else 8)


@pytest.mark.parametrize("then", ["promote", "rollback", "a newer run", "a run that fails"])
def test_whatever_comes_next_makes_server_and_latest_agree(site, then):
    site.run(1)
    leave_unfinished(site, 2)
    if then == "promote":
        weightship.promote("checkpoint-2")
    elif then == "rollback":
        weightship.rollback(site.recipe)
    elif then == "a newer run":
        site.run(3)
    else:
        with pytest.raises(weightship.InputError, match="checkpoint-99"):
            site.run(99)
    step = {"rollback": 1, "a newer run": 3}.get(then, 2)
    assert (site.calls(), site.live()) == ([1, 2, step], (step, step))


def test_a_run_that_may_not_promote_leaves_the_server_alone(site):
    site.run(1)
    leave_unfinished(site, 2)
    site.run(2, promote=False)
    site.run(2, dry_run=True)
    site.cli("run", site.recipe, "--direct", "--set", "serving.dtype=bfloat16")
    site.cli("run", site.recipe, "--direct", "--set", "rollout.server=")
    other = site.cli("run", site.recipe, "--direct", "--set", "latest=releases/canary")
    assert "not rolled out" in other and site.calls() == [1, 2]


def test_a_link_that_was_set_by_hand_is_rolled_out(site):
    first = site.run(1)
    site.run(2)
    os.unlink(site.link)  # noqa: PTH108
    os.symlink(first.path, site.link)  # noqa: PTH211
    site.run(2)
    assert site.live() == (1, 1)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda each: each.name)
def test_a_signal_ends_the_command_and_the_next_run_needs_no_torch(site, number):
    script = "if [ -e hang ]; then sleep 600 & echo $! > pid; wait; fi; ./deploy {release}"
    site.settings["rollout"] = {"command": ["sh", "-c", script]}
    site.run(1)
    site.run(2, promote=False)
    site.set("hang")
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "weightship",
        "run",
        "chat.yaml",
        "--direct",
    ]
    with subprocess.Popen([command[0], *command[3:]], stderr=subprocess.PIPE, text=True) as run:
        pid = written_pid(site.folder)
        run.send_signal(number)
        said = run.communicate()[1]
    eventually(lambda: has_ended(pid))
    if number == signal.SIGTERM:
        assert run.returncode == 130 and "next run finishes the rollout" in said
    assert site.live() == (2, 1)
    site.unset("hang")
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert site.live() == (2, 2) and " torch\n" not in imports and " pydantic\n" in imports
