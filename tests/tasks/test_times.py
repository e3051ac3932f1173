"""A release records how long each step took, and `show` gives it."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tiny
from click.testing import CliRunner

import weightship
from tests.tasks.test_side_by_side import Unchecked
from weightship import tasks
from weightship.cli import commands
from weightship.tasks._step import step, timing_steps

OLD_RELEASE = Path(__file__).parents[1] / "release/format-1"


def names(steps):
    return [each.name for each in steps]


def show(*arguments):
    result = CliRunner().invoke(commands, ["show", *map(str, arguments)])
    assert result.exit_code == 0, result.output
    return result.stdout


def test_a_recipes_release_has_its_steps_in_order_and_keeps_them(adapter, out, tmp_path):
    release = tiny.release(adapter, out)
    steps = release.manifest.steps
    assert names(steps)[0] == "check-recipe"
    assert names(steps)[-3:] == ["save-serving", "verify-hashes", "verify-behaviour"]
    assert tiny.read_json(out / "release.json")["steps"] == [each.model_dump() for each in steps]
    assert tiny.release(adapter, out).manifest.steps == steps

    other = tiny.release(adapter, tmp_path / "other")
    assert (other.id, names(other.manifest.steps)) == (release.id, names(steps))


def test_show_gives_the_times_in_every_form(adapter, out, tmp_path):
    steps = tiny.release(adapter, out).manifest.steps
    saving = next(each for each in steps if each.name == "save-serving")
    row = ["save-serving", f"{saving.start:.1f}", f"{saving.seconds:.1f}"]
    assert row in [line.split() for line in show(out).splitlines()]
    assert saving.model_dump() in json.loads(show(out, "--json"))["steps"]
    show(out, "--html", tmp_path / "page.html")
    assert f"save-serving&nbsp;{row[2]}&nbsp;s" in (tmp_path / "page.html").read_text()


def test_a_release_of_an_earlier_version_shows_no_times(tmp_path):
    assert "Time, in seconds" not in show(OLD_RELEASE)
    assert "steps" not in json.loads(show(OLD_RELEASE, "--json"))
    show(OLD_RELEASE, "--html", tmp_path / "page.html")
    assert "<dt>Time</dt>" not in (tmp_path / "page.html").read_text()


def test_two_releases_built_at_once_and_on_threads_keep_their_own_steps(base, out, tmp_path):
    plan = tasks.load_checkpoint(base)
    with (
        tasks.staging(out) as first,
        tasks.staging(tmp_path / "second") as second,
        ThreadPoolExecutor() as pool,
    ):
        first, second = (tasks.save_serving(plan, staged) for staged in (first, second))
        first = pool.submit(tasks.export, first, target=Unchecked()).result()
        first, second = (tasks.publish(tasks.verify_hashes(staged)) for staged in (first, second))
    assert names(first.manifest.steps) == ["save-serving", "export-npz", "verify-hashes"]
    assert names(second.manifest.steps) == ["save-serving", "verify-hashes"]


def test_a_step_counts_once_with_what_it_calls_and_also_if_it_fails():
    inner = step("inner")(lambda: time.sleep(0.05))

    @step("outer", "outer {label}")
    def outer(label):
        inner()
        raise weightship.InputError("no")

    with timing_steps() as stopwatch:
        with pytest.raises(weightship.InputError):
            outer("a")
        inner()
    failed, later = stopwatch.steps()
    assert (failed.name, later.name) == ("outer a", "inner")
    assert failed.seconds >= 0.05 and later.start >= 0.05
