"""The order of checkpoints survives copies, whatever those do to the files' times."""

import json
import os
import random
import shutil
import time
from datetime import UTC, datetime

import pytest
import tiny
from overfitting import STEPS, overfit

import weightship
from tests.checkpoints.training.shipping import live_step, ship
from weightship.checkpoints.training.order import Save, newest_first
from weightship.checkpoints.training.origin import Origin
from weightship.release.manifest import Manifest
from weightship.release.promotion.rules import expired_releases

FIRST, LAST = STEPS[0], STEPS[-1]
TICK = 0.01  # Of the file system's clock.


def plain_copy(source, target, *, state_is_last=True):
    """As `cp -r` does. Its order of files is arbitrary, and by default betrays nothing."""
    target.mkdir(parents=True)
    files = sorted(
        source.iterdir(), key=lambda f: (f.name == "trainer_state.json") == state_is_last
    )
    for file in files:
        shutil.copy(file, target)
        time.sleep(0 if state_is_last else TICK)
    time.sleep(TICK)


def without_logs(run):
    for state in run.glob("*/trainer_state.json"):
        state.unlink()


def reasons(folder):
    return [move["why"] for move in tiny.read_json(folder / ".latest.history.json")]


def as_version_0_2_wrote_it(release):
    record = release.path / "release.json"
    content = tiny.read_json(record)
    content["origin"].pop("log_starts", None)
    record.write_text(json.dumps(content))


@pytest.fixture(scope="module")
def _later_training(base, _trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("later") / "run"
    overfit(base, folder, seed=1, max_steps=STEPS[1])
    return folder


@pytest.fixture
def two(_trained, _later_training, tmp_path):
    """The trainings `older` and `newer`, with their own times."""
    shutil.copytree(_trained[0], tmp_path / "runs/older")
    shutil.copytree(_later_training, tmp_path / "runs/newer")
    return tmp_path / "runs"


@pytest.mark.parametrize("is_old_release", [False, True])
@pytest.mark.parametrize("target", ["run", "copy"])
def test_a_run_during_a_copy_leaves_the_last_step_live(target, is_old_release, run, tmp_path):
    live = ship(tmp_path)
    if is_old_release:
        as_version_0_2_wrote_it(live)
    source, pattern = run.rename(tmp_path / "source"), f"{target}/checkpoint-*"
    for step in (FIRST, STEPS[2]):
        plain_copy(source / f"checkpoint-{step}", tmp_path / target / f"checkpoint-{step}")
        assert ship(tmp_path, checkpoint=pattern).state == "waiting"
        assert live_step(tmp_path) == LAST
    assert reasons(tmp_path) == ["the first release"]


def test_with_no_logs_a_run_during_a_copy_into_the_same_folder_asks(run, tmp_path):
    without_logs(run)
    ship(tmp_path)
    source = run.rename(tmp_path / "source")
    plain_copy(source / f"checkpoint-{FIRST}", run / f"checkpoint-{FIRST}")
    assert "no log tells a new training from a copy" in ship(tmp_path).notes[-1]
    assert live_step(tmp_path) == LAST


@pytest.mark.parametrize("seed", range(6))
def test_with_no_logs_runs_in_any_order_on_a_copy_in_any_order_end_at_the_last_step(
    seed, run, tmp_path
):
    without_logs(run)
    draw = random.Random(seed)
    for step in draw.sample(STEPS, len(STEPS)):
        plain_copy(run / f"checkpoint-{step}", tmp_path / f"copy/checkpoint-{step}")
    for step in draw.sample(STEPS, len(STEPS)):
        ship(tmp_path, tmp_path / f"copy/checkpoint-{step}")
    assert live_step(tmp_path) == LAST


def test_before_anything_is_logged_the_trainers_arguments_identify_a_copy(run, tmp_path):
    for state in run.glob("*/trainer_state.json"):
        tiny.edit_json(state, log_history=[])
    ship(tmp_path)
    plain_copy(run / f"checkpoint-{FIRST}", tmp_path / f"copy/checkpoint-{FIRST}")
    assert ship(tmp_path, checkpoint="copy/checkpoint-*").state == "waiting"


def test_with_no_logs_the_last_step_returns_once_it_has_been_copied(run, tmp_path):
    without_logs(run)
    ship(tmp_path)
    for step in (FIRST, LAST):  # The first looks just like a new training.
        plain_copy(run / f"checkpoint-{step}", tmp_path / f"copy/checkpoint-{step}")
        ship(tmp_path, checkpoint="copy/checkpoint-*")
    assert live_step(tmp_path) == LAST


@pytest.mark.parametrize("with_logs", [True, False])
def test_copying_two_trainings_does_not_make_the_older_live(with_logs, two, tmp_path):
    if not with_logs:
        without_logs(two / "older")
        without_logs(two / "newer")
    live = ship(tmp_path, checkpoint="runs/*/checkpoint-*")
    assert live.manifest.origin.step == STEPS[1]
    for name, steps in (("newer", STEPS[:2]), ("older", STEPS)):
        for step in steps:
            place = f"{name}/checkpoint-{step}"
            plain_copy(two / place, tmp_path / "copy" / place)
    after = ship(tmp_path, checkpoint="copy/*/checkpoint-*")
    assert (after.state, live_step(tmp_path)) == ("waiting", STEPS[1])
    assert "file times of a copy" in after.notes[-1]


@pytest.mark.parametrize("has_live", [True, False])
@pytest.mark.parametrize("sign", ["steps out of order", "files out of order"])
def test_a_training_with_the_times_of_a_copy_is_not_promoted(sign, has_live, two, tmp_path):
    source = (two / "older").rename(tmp_path / "source")
    if has_live:
        ship(tmp_path, checkpoint="runs/*/checkpoint-*")
    for step in (LAST, FIRST) if sign == "steps out of order" else (LAST,):
        name = f"checkpoint-{step}"
        plain_copy(source / name, two / "older" / name, state_is_last=sign == "steps out of order")
    after = ship(tmp_path, checkpoint="runs/*/checkpoint-*")
    assert (after.manifest.origin.step, after.state) == (LAST, "waiting")
    assert "file times of a copy" in after.notes[-1]


def test_a_copy_of_one_training_is_promoted_step_by_step(_trained, tmp_path):
    for steps in ((STEPS[1], FIRST), (LAST, STEPS[2])):
        for name in (f"checkpoint-{step}" for step in steps):
            plain_copy(_trained[0] / name, tmp_path / "run" / name, state_is_last=False)
        assert ship(tmp_path).promoted and live_step(tmp_path) == steps[0]


@pytest.mark.parametrize("is_old_release", [False, True])
@pytest.mark.parametrize("folder", ["older", "newer"])
def test_a_new_training_is_promoted_at_a_lower_step(folder, is_old_release, two, tmp_path):
    live = ship(tmp_path, two / f"older/checkpoint-{LAST}")
    if is_old_release:
        as_version_0_2_wrote_it(live)
    shutil.rmtree(two / "older")
    (two / "newer").rename(two / folder)
    assert ship(tmp_path, two / f"{folder}/checkpoint-{FIRST}").promoted
    assert reasons(tmp_path)[-1] == "a newer checkpoint"


def test_a_copy_of_a_released_checkpoint_keeps_its_place(two, tmp_path):
    older = two / f"older/checkpoint-{LAST}"
    ship(tmp_path, two / f"newer/checkpoint-{FIRST}")
    ship(tmp_path, older)
    plain_copy(older, tmp_path / "copy" / older.name)
    again = ship(tmp_path, tmp_path / "copy" / older.name, serving={"max_shard_size": "60KB"})
    assert (again.status, live_step(tmp_path)) == ("published", FIRST)


def test_a_copy_does_not_bring_back_a_training_whose_release_is_gone(two, tmp_path):
    older = two / f"older/checkpoint-{LAST}"
    shutil.rmtree(ship(tmp_path, older).path)
    ship(tmp_path, two / f"newer/checkpoint-{FIRST}")
    plain_copy(older, two / "saved" / older.name)
    assert ship(tmp_path, two / "saved" / older.name).state != "live"


def test_after_an_upgrade_a_shorter_training_in_the_same_folder_is_picked(two, tmp_path):
    as_version_0_2_wrote_it(ship(tmp_path, checkpoint="runs/older/checkpoint-*"))
    shutil.copytree(two / "newer", two / "older", dirs_exist_ok=True)
    assert ship(tmp_path, checkpoint="runs/older/checkpoint-*").promoted
    assert live_step(tmp_path) == STEPS[1]


@pytest.mark.parametrize("is_moved_away", [True, False])
def test_a_new_training_that_has_logged_nothing_is_known_by_its_arguments(
    is_moved_away, base, tmp_path
):
    quiet = {"eval_strategy": "no", "metric_for_best_model": None, "save_steps": 1}
    overfit(base, tmp_path / "runs/current", max_steps=3, **quiet)
    ship(tmp_path, checkpoint="runs/*/checkpoint-*")
    if is_moved_away:
        (tmp_path / "runs/current").rename(tmp_path / "runs/old")
    overfit(base, tmp_path / "runs/current", seed=1, max_steps=2, **quiet)
    assert ship(tmp_path, checkpoint="runs/*/checkpoint-*").promoted
    assert live_step(tmp_path) == 2


def test_witnesses_keep_the_order_of_trainings_through_any_copy(base, tmp_path):
    def train(folder, seed):
        overfit(base, tmp_path / folder, weightship.WitnessCallback(), seed=seed, max_steps=FIRST)

    train("runs/older", seed=1)
    train("runs/newer", seed=2)
    for name in ("newer", "older"):
        place = f"{name}/checkpoint-{FIRST}"
        plain_copy(tmp_path / "runs" / place, tmp_path / "copy" / place, state_is_last=False)
    first = ship(tmp_path, checkpoint="copy/*/checkpoint-*")
    assert first.promoted and "/newer/" in first.checkpoint
    assert not ship(tmp_path, tmp_path / f"copy/older/checkpoint-{FIRST}").promoted

    train("runs/newest", seed=3)
    shutil.copytree(tmp_path / "runs", tmp_path / "again", copy_function=shutil.copy)
    last = ship(tmp_path, checkpoint="again/*/checkpoint-*")
    assert last.promoted and "/newest/" in last.checkpoint


def test_the_history_calls_only_a_return_a_rollback(run, tmp_path):
    middle, last = (ship(tmp_path, run / f"checkpoint-{step}") for step in (STEPS[1], LAST))
    never_live = ship(tmp_path, run / f"checkpoint-{FIRST}")
    for release in (never_live, last, middle, last):
        weightship.promote(release)
    assert reasons(tmp_path)[2:] == [
        "promoted by hand",
        "rolled back",  # To a later step, but back.
        "rolled back",
        "promoted by hand",
    ]


def test_a_merged_model_in_an_old_checkpoint_is_no_sign_of_a_copy(two, tmp_path):
    ship(tmp_path, two / f"older/checkpoint-{LAST}")
    (two / f"newer/checkpoint-{FIRST}/merged").mkdir()
    (two / f"newer/checkpoint-{FIRST}/merged/model.safetensors").touch()
    assert ship(tmp_path, checkpoint="runs/*/checkpoint-*").promoted


def release_of(training, step, written_at):
    origin = Origin(
        location=f"/{training}/checkpoint-{step}", name="", step=step, written_at=written_at
    )
    created = datetime.fromtimestamp(10**6, UTC).isoformat()
    return Manifest(id=f"{training}{step}", name="", created=created, origin=origin, recipe={})


@pytest.mark.parametrize("seed", range(40))
def test_keep_deletes_by_one_order_in_which_no_step_outlasts_a_higher_one(seed):
    draw = random.Random(seed)
    releases = [
        release_of(training, step, draw.randrange(1000))
        for training in "abc"
        for step in draw.sample(range(1, 50), draw.randint(1, 4))
    ]
    deleted_before = set()
    for keep in range(len(releases), 0, -1):
        answers = {
            frozenset(
                r.id for r in expired_releases(draw.sample(releases, len(releases)), keep, [], [])
            )
            for _ in range(5)
        }
        (deleted,) = answers  # Whatever the order of the input.
        assert len(deleted) == len(releases) - keep and deleted >= deleted_before
        for gone in (each for each in releases if each.id in deleted):
            kept = (r for r in releases if r.id[0] == gone.id[0] and r.id not in deleted)
            assert all(each.origin.step > gone.origin.step for each in kept)
        deleted_before = deleted


@pytest.mark.parametrize("seed", range(20))
def test_only_a_step_written_after_the_highest_was_released_is_tried_before_that(seed):
    draw = random.Random(seed)
    times = draw.sample(range(1, 1000), 6)
    origins = [release_of("a", step, time).origin for step, time in enumerate(times)]
    highest = origins[-1]
    served = Save(highest, released_at=draw.uniform(highest.written_at, 1000))
    by_step = origins[::-1]
    late = [each for each in by_step if each.written_at > served.released_at]
    shuffled = draw.sample(origins, len(origins))
    assert newest_first(shuffled, None) == by_step
    assert newest_first(shuffled, served) == late + [each for each in by_step if each not in late]


@pytest.mark.parametrize("seed", range(6))
def test_the_last_step_ends_up_live_whatever_the_folders_times_and_order(seed, _trained, tmp_path):
    draw, highest = random.Random(seed), 0
    for step in draw.sample(STEPS, len(STEPS)):
        name = f"checkpoint-{step}"
        copy = shutil.copytree(_trained[0] / name, tmp_path / draw.choice("abc") / name)
        written_at = time.time() - draw.uniform(0, 10**6)
        for file in copy.iterdir():
            os.utime(file, (written_at, written_at))
        ship(tmp_path, copy, keep=2)
        highest = max(highest, step)
        assert live_step(tmp_path) == highest
    kept = {tiny.read_json(p)["origin"]["step"] for p in tmp_path.glob("out/*/release.json")}
    assert kept >= set(STEPS[-2:])
