"""A project whose "server" is a file, for the tests of what follows from a server's answers.

test_servers.py has the real servers, and the real check.
"""

import json

import yaml
from click.testing import CliRunner

import weightship
from weightship.checks.server.findings import ServerFinding
from weightship.cli import commands
from weightship.release.destinations.lookup import history_at, live_at, release_at

# Files in the project's folder make it fail for a step, or succeed and do nothing.
DEPLOY = """#!/bin/sh
echo "$WEIGHTSHIP_STEP" >> calls
if [ -e "refuse-$WEIGHTSHIP_STEP" ]; then echo "no room" >&2; exit 3; fi
[ -e "ignore-$WEIGHTSHIP_STEP" ] || printf %s "$1" > served
"""
ROLLOUT = {"command": "./deploy {release}", "server": "http://127.0.0.1:1", "timeout": 60}
IMPATIENT = ROLLOUT | {"timeout": 0.5}


class Site:
    """`answers` are what the next checks give or raise, before the file `served` decides."""

    def __init__(self, folder, adapters):
        self.folder, self.adapters = folder, adapters
        self.recipe, self.link = folder / "chat.yaml", str(folder / "releases/latest")
        self.settings, self.answers = {"rollout": ROLLOUT}, []
        folder.mkdir()
        (folder / "deploy").write_text(DEPLOY)
        (folder / "deploy").chmod(0o755)

    def write(self, step):
        recipe = {
            "checkpoint": str(self.adapters / f"checkpoint-{step}"),
            "verify": {"behaviour": False},
            "output": self.link.replace("/latest", "/{id}"),
            "latest": self.link,
        }
        self.recipe.write_text(yaml.safe_dump(recipe | self.settings))
        return self.recipe

    def run(self, *steps, **options):
        return [weightship.run(self.write(step), **options) for step in steps][-1]

    def cli(self, *words):
        return CliRunner().invoke(commands, list(map(str, words)), catch_exceptions=False).stdout

    def check_server(self, release, manifest, url, model):
        if not self.answers:
            status = "passed" if self._read("served") == release else "failed"
        elif isinstance(status := self.answers.pop(0), BaseException):
            raise status
        elif callable(status):
            status = status()
        return [ServerFinding("server answers", status, f"{model} was asked")]

    def set(self, *names):
        for name in names:
            (self.folder / name).touch()

    def unset(self, *names):
        for name in names:
            (self.folder / name).unlink()

    def calls(self):
        """The steps for which the command has run."""
        return [int(step) for step in self._read("calls").split()]

    def live(self):
        """The step of the release at `latest`, and that of the served one."""
        served = self._read("served")
        return live_at(self.link).origin.step, served and release_at(served).origin.step

    def moves(self):
        return [(m.kind, m.rollout and m.rollout.outcome) for m in history_at(self.link)]

    def listed(self):
        releases = json.loads(self.cli("list", self.recipe, "--json"))["releases"]
        return {r["step"]: (r["state"], r["rollout"] and r["rollout"]["outcome"]) for r in releases}

    def _read(self, name):
        path = self.folder / name
        return path.read_text() if path.exists() else ""
