import contextlib
import itertools
import shutil
import signal
import subprocess
import uuid

import pytest

from stress.kills import strays
from stress.kills.__main__ import rehearsing
from stress.kills.attempts import kills
from stress.kills.moments import changes_in
from stress.kills.running import Moment
from stress.kills.scenarios import SCENARIOS, build_inputs
from weightship.release.destinations import disk as destination
from weightship.release.registries.hub import HubRepository
from weightship.tasks import rolling_out

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("kills")]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    build_inputs(root := tmp_path_factory.mktemp("kills"))
    return root


@pytest.fixture
def rehearse(root, tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda name: stack.enter_context(rehearsing(SCENARIOS[name], root / tmp_path.name))


def faults_at(rehearsed, changes):
    attempts = (rehearsed.attempt(Moment(signal.SIGKILL, span, change=n)) for span, n in changes)
    return (fault for kill in filter(None, attempts) for fault in kill.faults)


def last_first(rehearsed, step):
    return changes_in(rehearsed.spans, [step])[::-1]


@pytest.mark.parametrize("name", ["first", "overwrite", "latest", "keep", "held", "hub", "rollout"])
def test_a_killed_release_does_no_harm(name, rehearse):
    landed = list(itertools.islice(kills(rehearse(name), seed=0), 4))
    assert [kill for kill in landed if kill.faults] == []
    steps = {kill.step for kill in landed}
    assert steps & set(SCENARIOS[name].aim) if SCENARIOS[name].aim else len(steps) > 1


def move_file_by_file(built, target, *, replacing):
    target.mkdir(parents=True)
    for file in list(built.iterdir()):
        file.rename(target / file.name)


def remove_then_rename(built, target, *, replacing):
    if replacing:
        shutil.rmtree(target)
    built.rename(target)


def lock_with_a_file(built, target, *, replacing):
    lock = built.parents[1] / "lock"
    lock.touch(exist_ok=False)
    built.rename(target)
    lock.unlink()


def go_by_a_draft(built, target, *, replacing):
    draft = built.rename(built.parents[1] / f".{uuid.uuid4()}")
    draft.rename(target)


@pytest.mark.parametrize(
    ("name", "careless", "fault"),
    [
        ("first", move_file_by_file, "left a partial release"),
        ("overwrite", remove_then_rename, "lost the earlier release"),
        ("first", lock_with_a_file, "blocked the retry"),
        ("first", go_by_a_draft, "the retry left ["),
    ],
)
def test_a_careless_publisher_is_caught(name, careless, fault, rehearse, monkeypatch):
    monkeypatch.setattr(destination, "move_into_place", careless)
    rehearsed = rehearse(name)
    found = faults_at(rehearsed, last_first(rehearsed, "publish"))
    assert any(each.startswith(fault) for each in found)


def test_a_careless_push_is_caught(rehearse, monkeypatch):
    def make_room_first(self, release_id):
        if len(self.api.list_repo_refs(self.name).tags) > 1:  # It replaces a release.
            self.api.delete_file("config.json", self.name)
        return serve(self, release_id)

    serve = HubRepository.serve
    monkeypatch.setattr(HubRepository, "serve", make_room_first)
    rehearsed = rehearse("hub")
    found = faults_at(rehearsed, last_first(rehearsed, "push")[::8])
    assert "left a partial release in the registry, as live" in found


def test_a_rollout_that_is_forgotten_is_caught(rehearse, monkeypatch):
    rehearsed = rehearse("rollout")
    monkeypatch.setattr(rolling_out, "_is_due", lambda move: False)
    found = faults_at(rehearsed, last_first(rehearsed, "promote-latest"))
    assert "the retry left the server at old, and latest at new" in found


def test_a_process_that_stays_is_found_and_ended(tmp_path, monkeypatch):
    monkeypatch.setattr(strays, "GRACE_SECONDS", 0)
    with subprocess.Popen(["sleep", "60"], cwd=tmp_path) as process:
        assert list(strays.stray_processes(tmp_path)) == ["left a process: sleep 60"]
    assert process.returncode == -signal.SIGKILL


def test_a_temporary_copy_of_weights_is_a_fault_and_a_link_to_them_is_none(root, tmp_path):
    weights = root / "inputs/base/model.safetensors"
    (tmp_path / "tmp").mkdir()
    (tmp_path / "tmp/link").symlink_to(weights)
    assert not list(strays.stray_temporary_files(tmp_path))
    shutil.copy(weights, tmp_path / "tmp/copy")
    assert list(strays.stray_temporary_files(tmp_path)) == [
        "left large temporary files, such as copy"
    ]
