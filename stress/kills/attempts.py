"""Kills one run, and holds what it left, and what its retry leaves, against an undisturbed one."""

import contextlib
import json
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from random import Random

import weightship
from stress.kills.moments import moments
from stress.kills.registries import LIVE, Registry
from stress.kills.running import Ending, Moment, run
from stress.kills.scenarios import COMMON, Scenario
from stress.kills.strays import stray_processes, stray_temporary_files
from stress.samples import Sample, files_in
from weightship.release.verify import verify_release
from weightship.storage.release_files import CHECKSUMS, MANIFEST
from weightship.storage.workspace import PREFIX

_INTERRUPTED = 130


@dataclass(frozen=True)
class Kill:
    moment: Moment
    step: str
    faults: list[str]


class Rehearsed:
    """A scenario in a folder beside the inputs, run once to learn what a whole run writes."""

    def __init__(self, scenario: Scenario, folder: Path, registry: Registry | None = None) -> None:
        self.scenario, self.folder, self.registry = scenario, folder, registry
        self.inputs, self.out = folder.with_name("inputs"), folder / "out"
        self.out.mkdir(parents=True)
        (folder / "tmp").mkdir()
        self.sound_inputs = self._inputs()

        self.push = [registry.renew()] if registry else []
        for adapter in scenario.before:
            self._rehearse(adapter, 0)
        self.earlier = self._releases()
        self.first_served = self._served(self.earlier)
        self.earlier_pushes = self._pushed()
        shutil.copytree(self.out, folder / "before", symlinks=True)

        self.spans = self._rehearse(scenario.last, scenario.status).spans
        self.finished, self.names = self._releases(), self._names()
        self.finally_served = self._served(self.finished)
        self.finished_pushes = _models(self._pushed())
        self.whole = [*_models(self.earlier).values(), *_models(self.finished).values()]
        self.may_be_live = [self.first_served, self.finally_served]
        self.statuses_of_a_retry = {scenario.status}

    def attempt(self, moment: Moment) -> Kill | None:
        """None if the run ended before the moment came, or was past stopping."""
        self._start_over()
        ending = self._run(self.scenario.last, moment)
        if ending.status == self.scenario.status:
            return None
        faults = []
        if ending.status not in (-moment.signal, _INTERRUPTED) or "Traceback" in ending.log:
            faults.append(f"ended with status {ending.status}: {ending.log[-600:]}")
        faults += stray_processes(self.folder)
        faults += stray_temporary_files(self.folder)
        faults += self._faults_in_what_is_left()
        faults += self._faults_in_the_registry()
        faults += self._faults_of_a_retry()
        if self._inputs() != self.sound_inputs:
            faults.append("harmed an input")
        return Kill(moment, ending.hit or "no step", faults)

    def _start_over(self) -> None:
        shutil.rmtree(self.out, ignore_errors=True)
        shutil.rmtree(self.folder / "cache", ignore_errors=True)
        shutil.copytree(self.folder / "before", self.out, symlinks=True)
        if self.registry:
            self.push = [self.registry.renew()]
            self._rehearse(self.scenario.before[-1], 0)  # It is up to date, and only pushes.

    def _faults_in_what_is_left(self) -> Iterator[str]:
        if self.scenario.settings.get("overwrite") and not self._releases():
            # Between the two renames of an overwrite. Any next run puts the earlier release back.
            self._run("earlier")
        left = self._releases()
        for path, files in left.items():
            if _model_files(files) not in self.whole or not _verifies(path):
                yield f"left a partial release at {path.name}"
        served = self._served(left)
        for path, files in self.earlier.items():
            may_go = served == self.finally_served and self.finished.get(path) != files
            if left.get(path) != files and not may_go:
                yield f"lost the earlier release at {path.name}"
        if served not in self.may_be_live:
            yield "left latest pointing at no release that may be live"

    def _faults_in_the_registry(self) -> Iterator[str]:
        pushed, left = self._pushed(), self._releases()
        for name, files in pushed.items():
            if files not in left.values():
                yield f"left a partial release in the registry, as {name}"
        for name, files in self.earlier_pushes.items():
            if name != LIVE and pushed.get(name) != files:
                yield f"lost the earlier release in the registry, {name}"
        if pushed and _model_files(pushed[LIVE]) not in (self.first_served, self._served(left)):
            yield "left the registry serving what latest has not"

    def _faults_of_a_retry(self) -> Iterator[str]:
        if (ending := self._run(self.scenario.last)).status not in self.statuses_of_a_retry:
            yield f"blocked the retry, with status {ending.status}: {ending.log[-600:]}"
            return
        yield from (f"the retry {fault}" for fault in stray_processes(self.folder))
        left = self._releases()
        if _models(left) != _models(self.finished) or not all(map(_verifies, left)):
            yield "the retry left other releases than an undisturbed run"
        if self._served(left) != self.finally_served:
            yield "the retry left latest elsewhere than an undisturbed run"
        pushed = self._pushed()
        is_whole = all(files in left.values() for files in pushed.values())
        if _models(pushed) != self.finished_pushes or not is_whole:
            yield "the retry did not make up the push"
        leftovers = sorted(self._names() - self.names)
        leftovers += [path.name for path in self.folder.glob(f"*/**/{PREFIX}*")]
        leftovers += self.registry.read().unfinished if self.registry else []
        if leftovers:
            yield f"the retry left {leftovers}"

    def _releases(self) -> dict[Path, Sample]:
        """Whatever stands where a server would look for a release."""
        places = self.folder.glob(self.scenario.settings["output"].replace("{id}", "[!.]*"))
        return {path.resolve(): files_in(path) for path in places if not path.is_symlink()}

    def _served(self, releases: dict[Path, Sample]) -> Sample:
        return _model_files(releases.get((self.out / "latest").resolve(), {}))

    def _pushed(self) -> dict[str, Sample]:
        return self.registry.read().releases if self.registry else {}

    def _names(self) -> set[str]:
        return {str(path.relative_to(self.out)) for path in self.out.rglob("*")}

    def _inputs(self) -> dict[str, tuple[int, bytes]]:
        files = files_in(self.inputs)
        return {name: ((self.inputs / name).stat().st_mtime_ns, files[name]) for name in files}

    def _rehearse(self, adapter: str, status: int) -> Ending:
        if (ending := self._run(adapter)).status != status:
            raise RuntimeError(f"An undisturbed run ended with {ending.status}:\n{ending.log}")
        return ending

    def _own_settings(self) -> dict:
        return {"push": self.push}

    def _run(self, adapter: str, moment: Moment | None = None) -> Ending:
        own = {"checkpoint": str(self.inputs / adapter)} | self._own_settings()
        recipe = self.folder / f"{adapter}.yaml"
        recipe.write_text(json.dumps(COMMON | self.scenario.settings | own))
        return run(recipe, moment)


def kills(rehearsed: Rehearsed, seed: int) -> Iterator[Kill]:
    """Without end."""
    drawn = moments(rehearsed.spans, rehearsed.scenario.aim, Random(seed))
    return filter(None, map(rehearsed.attempt, drawn))


def _model_files(release: Sample) -> Sample:
    """Without the two records that hold the time of the run."""
    return {name: release[name] for name in release.keys() - {MANIFEST, CHECKSUMS}}


def _models(releases: dict) -> dict:
    return {place: _model_files(files) for place, files in releases.items()}


def _verifies(path: Path) -> bool:
    with contextlib.suppress(weightship.Error):
        verify_release(str(path))
        return True
    return False
