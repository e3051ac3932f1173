"""`latest` and `keep`, on folders that hold a manifest and one file."""

import itertools
import os
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

import pytest

from weightship.checkpoints.training.origin import Origin
from weightship.errors import InputError
from weightship.recipe.loading import parse_recipe
from weightship.release.destinations.lookup import open_latest
from weightship.release.manifest import FileRecord, Manifest, Release
from weightship.release.output import output_template
from weightship.release.promotion.catalogue import find_release
from weightship.release.promotion.history import history_ending_with, new_move
from weightship.release.promotion.promote import promote_latest

CLOCK = itertools.count()


class Shop:
    def __init__(self, folder, name="tts", **settings):
        written = {"checkpoint": "x.pt", "output": "out/{id}", "latest": "out/latest"} | settings
        self.recipe = parse_recipe(written, folder, name, label="recipe")
        self.link = folder / "out" / "latest"

    def make(self, step, *, run="run", written_at=None, id=None):
        origin = Origin(
            location=f"/runs/{run}/checkpoint-{step}",
            name=f"checkpoint-{step}",
            step=step,
            written_at=written_at or next(CLOCK),
        )
        manifest = Manifest(
            id=id or f"{run}{step}",
            name=self.recipe.name,
            created=datetime.fromtimestamp(10**6 + next(CLOCK), UTC).isoformat(),
            origin=origin,
            recipe={},
            files={"weights": FileRecord(size=0, sha256="")},
        )
        path = Path(output_template(self.recipe, origin).replace("{id}", manifest.id))
        path.mkdir(parents=True)
        (path / "weights").touch()
        (path / "release.json").write_text(manifest.model_dump_json())
        return Release(status="published", path=path, manifest=manifest)

    def release(self, step, **details):
        return promote_latest(self.recipe, self.make(step, **details))

    def again(self, release):
        return promote_latest(self.recipe, release.model_copy(update={"status": "up to date"}))

    def by_hand(self, release):
        with open_latest(str(self.link)) as latest:
            history = history_ending_with(latest.history, latest.current)
            latest.move_to(str(release.path), history, new_move(release.manifest, "by hand"))

    def latest(self):
        return os.readlink(self.link)  # noqa: PTH115

    def kept(self):
        return sorted(p.name for p in self.link.parent.glob("[!.]*") if not p.is_symlink())


@pytest.mark.parametrize("seed", range(8))
def test_latest_is_the_highest_step_so_far_in_any_order_of_arrival(tmp_path, seed):
    shop, steps = Shop(tmp_path, keep=2), random.Random(seed).sample(range(1, 200), 7)
    for count, step in enumerate(steps, 1):
        release = shop.release(step)
        assert shop.latest() == f"run{max(steps[:count])}"
        assert release.promoted == (step == max(steps[:count]))
        assert {f"run{top}" for top in sorted(steps[:count])[-2:]} <= set(shop.kept())


def test_between_training_folders_the_later_write_wins(tmp_path):
    shop = Shop(tmp_path)
    shop.release(900, run="a", written_at=10)
    shop.release(5, run="b", written_at=30)
    late = shop.release(1000, run="a", written_at=20)
    assert shop.latest() == "b5"
    assert "points at a later release" in late.notes[0]


def test_a_changed_recipe_moves_latest_and_the_old_one_does_not_move_it_back(tmp_path):
    shop = Shop(tmp_path)
    first = shop.release(1, written_at=5, id="before")
    shop.release(1, written_at=5, id="after")
    assert not shop.again(first).promoted
    assert shop.latest() == "after"


@pytest.mark.parametrize("with_ln", [False, True])
def test_a_rejected_release_never_returns_by_itself(tmp_path, with_ln):
    shop = Shop(tmp_path)
    good, bad = shop.release(1), shop.release(2)
    if with_ln:
        shop.link.unlink()
        shop.link.symlink_to("run1")
    else:
        shop.by_hand(good)
    assert "moved away from this release" in shop.again(bad).notes[-1]
    shutil.rmtree(bad.path)
    shop.release(2)  # Built anew, with the same id.
    assert shop.latest() == "run1"
    shop.release(3)
    assert shop.latest() == "run3"
    shop.by_hand(bad)
    assert shop.latest() == "run2"


def test_a_removed_link_comes_back(tmp_path):
    shop = Shop(tmp_path)
    release = shop.release(1)
    shop.link.unlink()
    assert shop.again(release).promoted
    assert not shop.again(release).promoted


def test_approval_leaves_the_link_alone_and_names_the_command(tmp_path):
    shop = Shop(tmp_path / "my folder", require_approval=True)
    release = shop.release(1)
    assert not shop.link.is_symlink()
    assert f"weightship promote '{release.path}'" in release.notes[0]


def test_keep_spares_latest_and_its_predecessor(tmp_path):
    shop = Shop(tmp_path, keep=1, require_approval=True)
    shop.by_hand(shop.release(1))
    shop.by_hand(shop.release(2))
    for step in (3, 4, 5):
        shop.release(step)
    assert shop.kept() == ["run1", "run2", "run5"]


def test_keep_removes_nothing_but_this_recipes_own_releases(tmp_path):
    shop = Shop(tmp_path, keep=1, latest=None)
    old, annotated = shop.make(1), shop.make(2)
    (annotated.path / "eval.txt").write_text("mine")
    shutil.copytree(old.path, tmp_path / "out" / "backup")
    Shop(tmp_path, "other").make(3)
    (tmp_path / "out" / "notes").mkdir()
    elsewhere = shop.make(4).path.rename(tmp_path / "moved")
    (tmp_path / "out" / "run4").symlink_to(elsewhere)

    notes = shop.release(9).notes
    assert shop.kept() == ["backup", "notes", "run2", "run3", "run9"]
    assert (tmp_path / "out" / "run4" / "weights").exists()
    assert any("eval.txt" in note for note in notes)


def test_keep_follows_nested_outputs_under_a_folder_with_brackets(tmp_path):
    shop = Shop(tmp_path / "[é]", keep=1, latest=None, output="out/{name}-{step}/{id}")
    shop.release(1)
    shop.release(2)
    assert [path.name for path in shop.link.parent.iterdir()] == ["tts-2"]


def test_what_is_not_ours_is_not_replaced(tmp_path):
    shop = Shop(tmp_path)
    shop.link.mkdir(parents=True)
    with pytest.raises(InputError, match=r"(?s)not a link.*release itself is whole"):
        shop.release(1)
    shop.link.rmdir()
    shop.link.symlink_to(tmp_path)
    assert "is not a release" in shop.release(2).notes[0]
    assert shop.latest() == str(tmp_path)


def test_readers_always_find_a_release_while_runs_race(tmp_path):
    shop, done, misses = Shop(tmp_path), threading.Event(), []
    shop.release(0)
    releases = random.Random(0).sample([shop.make(step) for step in range(1, 41)], 40)

    def read():
        while not done.wait(0.0002):
            misses.extend([] if shop.link.is_symlink() else [1])

    with ThreadPoolExecutor(6) as pool:
        pool.submit(read)
        try:
            list(pool.map(lambda release: promote_latest(shop.recipe, release), releases))
        finally:
            done.set()
    assert (shop.latest(), misses) == ("run40", [])


def test_the_form_finds_only_the_recipes_own_releases(tmp_path):
    shop = Shop(tmp_path)
    release, foreign = shop.make(1), Shop(tmp_path / "elsewhere").make(2)
    for wanted in ("run1", "checkpoint-1", f"{release.path}/"):
        assert find_release(shop.recipe, wanted) == str(release.path)
    with pytest.raises(InputError, match=r"(?s)no release called.*run1, of checkpoint-1"):
        find_release(shop.recipe, str(foreign.path))
