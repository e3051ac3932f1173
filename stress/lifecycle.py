"""Plays random days of two projects that share an output, and checks docs/promotion.md after each.

What is right is known from the order of the events alone. What happened is read from the files that
a server would load: each checkpoint has its serial number in its weights.
"""

import argparse
import contextlib
import itertools
import json
import math
import os
import posixpath
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from unittest import mock

import fsspec
import tiny
from safetensors.torch import load

import weightship
from stress import forking
from weightship.flows.pipeline import make_release
from weightship.recipe.loading import load_recipe
from weightship.release.promotion.promote import promote_by_hand
from weightship.storage.fsspec_client import client_for

LAYOUTS = {
    "keep": {"output": "all/{id}", "keep": 1},
    "overwrite": {"output": "PROJECT-{step}", "overwrite": True},
    "store": {"output": "all/{id}", "keep": 1},
}
SHARD_SIZES = ("5GB", "60KB", "30KB")
_DISK_WRITES = ("os.rename", "os.symlink", "os.remove", "os.rmdir")
_STORE_WRITES = ("put_object", "delete_object")


class Crash(BaseException):
    """Ends a run in a store as a kill would: none of its later writes arrives."""


@dataclass(frozen=True)
class Model:
    """What a server would find. A higher serial is a checkpoint that was trained later."""

    serial: int
    dtype: str
    files: int


@dataclass
class Project:
    name: str
    folder: Path
    link: str
    shard_size: str = SHARD_SIZES[0]
    checkpoints: dict[int, int] = field(default_factory=dict)  # Step to serial.
    served: list[Model] = field(default_factory=list)
    made: dict[str, Model] = field(default_factory=dict)


class World:
    def __init__(self, folder: Path, root: str, layout: str, seed: int) -> None:
        self.folder, self.root, self.layout = folder, root, layout
        self.chance, self.serials = Random(seed), itertools.count(1)
        self.files = fsspec.core.url_to_fs(root, use_listings_cache=False)[0]
        self.projects = [Project(n, folder / n, f"{root}/{n}-latest") for n in ("one", "two")]
        self.notes: dict[str, Model] = {}  # The releases that a person has put a file into.
        self.events: list[str] = []
        self.seen: Counter[str] = Counter()
        self.began = time.time() - 10**8
        for project in self.projects:
            self.save(project)

    def play(self, days: int) -> None:
        """Raises AssertionError, with all that led to it, at the first broken rule."""
        weights = {
            self.save: 3, self.retrain: 1, self.run: 5, self.run_older: 2, self.trial: 2,
            self.change_recipe: 2, self.promote: 2, self.annotate: 1, self.crash: 2,
            self.run_without_latest: 1, self.roll_back: 3,
        }  # fmt: skip
        for _ in range(days):
            project = self.projects[self.chance.random() < 0.3]
            (act,) = self.chance.choices(list(weights), list(weights.values()))
            self.events.append(f"{project.name}: {act.__name__}")
            try:
                act(project)
                self.check_nothing_is_lost()
            except AssertionError as fault:
                raise AssertionError("\n".join([*self.events, str(fault)])) from fault

    def save(self, project: Project) -> None:
        step, serial = max(project.checkpoints, default=0) + 100, next(self.serials)
        model = tiny.llama()
        model.model.norm.weight.data.fill_(serial)
        folder = tiny.save_base(project.folder / f"run/checkpoint-{step}", model)
        # The serials of a training's saves stand for the losses that its Trainer logged.
        log = [{"loss": each} for each in (*project.checkpoints.values(), serial)]
        (folder / "trainer_state.json").write_text(json.dumps({"log_history": log}))
        for file in folder.iterdir():
            os.utime(file, (self.began + 3600 * serial,) * 2)
        project.checkpoints[step] = serial

    def retrain(self, project: Project) -> None:
        """In the same folder, which is cleared first or is not."""
        if self.chance.random() < 0.5:
            shutil.rmtree(project.folder / "run")
        project.checkpoints.clear()
        self.save(project)

    def run(self, project: Project, step: int | None = None) -> None:
        serial = project.checkpoints[step or max(project.checkpoints)]
        before = self.live(project)
        overrides = {"checkpoint": f"run/checkpoint-{step}"} if step else {}
        release = self.release(project, overrides)
        after = self.live(project)
        is_new = serial > max((model.serial for model in project.served), default=0)
        if release and is_new:
            assert after and after.serial == serial, "the newest checkpoint was not promoted"
            self.seen["promoted"] += 1
        self.check_move(project, before, after)
        assert release is None or release.promoted == (after != before), "promoted is untrue"
        if release and "keep" in LAYOUTS[self.layout]:
            kept = [place for place in project.made if self.model_at(place)]
            self.seen["removed"] += len(kept) < len(project.made)

    def run_older(self, project: Project) -> None:
        self.run(project, self.chance.choice(list(project.checkpoints)))

    def change_recipe(self, project: Project) -> None:
        project.shard_size = self.chance.choice(SHARD_SIZES)
        self.run(project)

    def trial(self, project: Project) -> None:
        before = self.live(project)
        self.release(project, {"serving.dtype": "float16"})
        assert self.live(project) == before, "a trial was put in service"
        self.seen["trials"] += 1

    def run_without_latest(self, project: Project) -> None:
        before = self.live(project)
        self.release(project, {"latest": None})
        self.check_move(project, before, self.live(project))

    def roll_back(self, project: Project) -> None:
        """To an older checkpoint, after which somebody changes the recipe."""
        if live := self.live(project):
            self.promote(project, below=live.serial)
            self.change_recipe(project)

    def promote(self, project: Project, below: float = math.inf) -> None:
        there = {place: self.model_at(place) for place in project.made}
        if places := [place for place, model in there.items() if model and model.serial < below]:
            place, before = self.chance.choice(places), self.live(project)
            with contextlib.suppress(weightship.CheckFailed):
                promote_by_hand(place, project.link)
                assert self.live(project) == self.model_at(place), "a promotion did not hold"
                project.served.append(self.live(project))
                self.seen["rollbacks"] += bool(before and before.serial > project.served[-1].serial)

    def annotate(self, project: Project) -> None:
        if places := [place for place in project.made if self.model_at(place)]:
            place = self.chance.choice(places)
            self.files.pipe(f"{place}/notes.txt", b"mine")
            self.notes[place] = self.model_at(place)

    def crash(self, project: Project) -> None:
        before, writes = self.live(project), self.chance.randint(1, 14)
        self.save(project)
        if self.layout == "store":
            with contextlib.suppress(Crash), _store_failing_after(self.root, writes):
                self.release(project, {})
        else:
            _kill_after(writes, lambda: self.release(project, {}), self.folder / "log")
        # The next run fails before it has an input, and must still put things right.
        assert self.release(project, {"checkpoint": "./absent"}) is None
        self.check_move(project, before, self.live(project))
        self.seen["crashes"] += 1
        if self.layout == "store":
            self.run(project)  # An unfinished upload is resumed by the same recipe alone.

    def release(self, project: Project, overrides: dict) -> weightship.Release | None:
        """None for a refusal."""
        settings = dict(LAYOUTS[self.layout])
        recipe = settings | {
            "checkpoint": "run/checkpoint-*",
            "output": f"{self.root}/{settings['output'].replace('PROJECT', project.name)}",
            "latest": project.link,
            "serving": {"max_shard_size": project.shard_size},
            "verify": {"behaviour": False},
        }
        (project.folder / "release.yaml").write_text(json.dumps(recipe))
        theirs = self.releases_of_others(project)
        try:
            release = make_release(load_recipe(project.folder / "release.yaml", overrides))
        except weightship.InputError as error:
            may_refuse = self.notes or self.layout == "overwrite" or "absent" in str(error)
            assert may_refuse, f"a run was refused: {error}"
            self.events.append(f"  refused: {error}")
            return None
        assert self.releases_of_others(project) == theirs, "another project's release was removed"
        project.made[str(release.path)] = self.model_at(str(release.path))
        assert project.made[str(release.path)], "the release that was just made is gone"
        return release

    def check_move(self, project: Project, before: Model | None, after: Model | None) -> None:
        """For a change that no person asked for."""
        if after == before:
            return
        assert after, "what was in service is gone"
        assert after.dtype == "torch.float32", "a trial was put in service"
        if before and after.serial != before.serial:
            assert after.serial > before.serial, "latest went back to an older checkpoint"
            served = {model.serial for model in project.served}
            assert after.serial not in served, "a checkpoint that was rolled back has returned"
        project.served.append(after)

    def check_nothing_is_lost(self) -> None:
        for project in self.projects:
            assert [self.live(project)] == (project.served[-1:] or [None]), "latest changed unseen"
        for place, model in self.notes.items():
            is_there = self.files.exists(f"{place}/notes.txt") and self.model_at(place) == model
            assert is_there, "a person's file was deleted"

    def releases_of_others(self, project: Project) -> list[Model | None]:
        others = (other for other in self.projects if other is not project)
        return [self.model_at(place) for other in others for place in other.made]

    def live(self, project: Project) -> Model | None:
        if self.layout != "store":
            return self.model_at(project.link)
        if not self.files.exists(project.link):
            return None
        target = json.loads(self.files.cat(project.link))["points_to"]
        return self.model_at(f"{posixpath.dirname(project.link)}/{target}")

    def model_at(self, place: str) -> Model | None:
        if not self.files.exists(f"{place}/release.json"):
            return None
        names = json.loads(self.files.cat(f"{place}/release.json"))["files"]
        shards = [load(self.files.cat(f"{place}/{n}")) for n in names if n.endswith(".safetensors")]
        norm = next(shard["model.norm.weight"] for shard in shards if "model.norm.weight" in shard)
        return Model(int(norm[0]), str(norm.dtype), len(shards))


def _kill_after(writes: int, work: Callable[[], object], log: Path) -> None:
    def child() -> None:
        count = itertools.count(1)

        def watch(event: str, arguments: tuple) -> None:
            paths = str(arguments)
            is_ours = event in _DISK_WRITES and "/" in paths and "probe" not in paths
            if is_ours and next(count) == writes:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(watch)
        work()

    process = forking.start(child, log)
    process.join(forking.PATIENCE_SECONDS)
    assert process.exitcode in (0, -signal.SIGKILL), log.read_text()


@contextlib.contextmanager
def _store_failing_after(root: str, writes: int) -> Iterator[None]:
    store, count = client_for(root), itertools.count(1)
    call = store.call_s3

    def failing(method: str, **arguments: object) -> object:
        if method in _STORE_WRITES and next(count) >= writes:
            raise Crash
        return call(method, **arguments)

    with mock.patch.object(store, "call_s3", failing):
        yield


def main() -> None:
    options = argparse.ArgumentParser(prog="python -m stress.lifecycle", description=__doc__)
    options.add_argument("--days", type=int, default=120, help="in each game (default: 120)")
    options.add_argument("--games", type=int, default=10, help="of each layout (default: 10)")
    options.add_argument("--seed", type=int, default=0)
    options.add_argument("--store", metavar="URL", help="Play under this s3:// prefix instead.")
    arguments = options.parse_args()
    if not arguments.store:
        forking.stay_offline()
    for layout in ["store"] if arguments.store else ["keep", "overwrite"]:
        for seed in range(arguments.seed, arguments.seed + arguments.games):
            with tempfile.TemporaryDirectory() as scratch:
                os.environ["XDG_CACHE_HOME"] = f"{scratch}/cache"
                root = f"{arguments.store or scratch}/{Path(scratch).name}"
                world = World(Path(scratch), root, layout, seed)
                world.play(arguments.days)
                print(f"{layout}, seed {seed}: {dict(world.seen)}", flush=True)


if __name__ == "__main__":
    main()
