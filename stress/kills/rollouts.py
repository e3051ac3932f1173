"""Kills runs during a rollout to a real llama-server, which restarts as a pod does."""

import contextlib
import shutil
import socket
import threading
from collections.abc import Iterator
from pathlib import Path

import httpx
import pytest
import tiny

from stress.kills.attempts import Rehearsed
from stress.kills.scenarios import Scenario
from tests.targets.gguf import kit
from weightship.processes.supervised import start_program
from weightship.release.destinations.lookup import history_at, live_at
from weightship.targets.gguf import ollama, ollama_answers

_OPTIONS = "--no-warmup --fit off -c 2048 -np 1 --offline -t 1 --host 127.0.0.1".split()


class RestartingServer:
    """Serves the GGUF file at which the link `wanted` points, and restarts when that changes."""

    def __init__(self, wanted: Path) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.wanted, self.url = wanted, f"http://127.0.0.1:{self.port}"
        self._started: Path | None = None
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._follow, args=[kit.llama_cpp().server])

    def __enter__(self) -> "RestartingServer":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def served(self) -> str:
        """Waits for any restart, and returns the stem of the file that llama-server names."""
        for _ in range(6000):
            if self._started == self.wanted.resolve():
                with contextlib.suppress(httpx.TransportError):
                    if (answer := httpx.get(f"{self.url}/props", trust_env=False)).is_success:
                        return Path(answer.json()["model_path"]).stem
            self._done.wait(0.05)
        raise RuntimeError("llama-server did not start.")

    def _follow(self, program: Path) -> None:
        with contextlib.ExitStack() as running:
            while not self._done.wait(0.05):
                if (file := self.wanted.resolve()) != self._started and file.exists():
                    running.close()
                    command = [program, "-m", file, "--port", str(self.port), *_OPTIONS]
                    running.enter_context(start_program(command))
                    self._started = file


class RehearsedRollout(Rehearsed):
    """A scenario whose releases go to a server. In the end that must run the live one."""

    def __init__(self, scenario: Scenario, folder: Path, server: RestartingServer) -> None:
        self.server = server
        super().__init__(scenario, folder)
        # A run that is killed before it goes back leaves the new release live.
        self.may_be_live = list(self.whole)
        # If a killed run has gone back already, nothing is left to fail.
        self.statuses_of_a_retry = {0, scenario.status}

    def _own_settings(self) -> dict:
        # One rename, so that no kill leaves the server without a file.
        script = 'ln -sf "$0" "$1.new" && mv -T "$1.new" "$1"'
        files = [str(self.inputs / "{checkpoint}.gguf"), str(self.server.wanted)]
        rollout = {"command": ["sh", "-c", script, *files], "server": self.server.url}
        timeout = 4 if self.scenario.status else 60
        return {"vocab": {}, "verify": {}, "rollout": rollout | {"timeout": timeout}}

    def _start_over(self) -> None:
        super()._start_over()
        draft = self.server.wanted.with_name("draft")
        draft.symlink_to(self.inputs / f"{self.scenario.before[-1]}.gguf")
        draft.replace(self.server.wanted)
        self.server.served()

    def _faults_of_a_retry(self) -> Iterator[str]:
        yield from super()._faults_of_a_retry()
        link = str(self.out / "latest")
        live, rollout = live_at(link).origin.name, history_at(link)[-1].rollout
        if (served := self.server.served()) != live:
            yield f"the retry left the server at {served}, and latest at {live}"
        if not rollout or rollout.outcome != "proven":
            yield f"the retry left the rollout {rollout and rollout.outcome}"


@contextlib.contextmanager
def rehearsed_rollout(scenario: Scenario, folder: Path) -> Iterator[RehearsedRollout]:
    """Yields the scenario, run once, while its server is up."""
    _build_served_inputs(folder.with_name("inputs"))
    with RestartingServer(folder.with_name(f"{folder.name}.gguf")) as server:
        yield RehearsedRollout(scenario, folder, server)


def _build_served_inputs(inputs: Path) -> None:
    """Adapters, each with its merged model as NAME.gguf. That of `stale` has the old weights."""
    if (inputs / "stale.gguf").exists():
        return
    base = kit.save_model_to_serve(inputs / "served-base", max_position_embeddings=2048)
    for seed, name in enumerate(("old", "new", "stale")):
        tiny.save_adapter(inputs / name, base, size=0.03, seed=seed)
    with pytest.MonkeyPatch.context() as patch:
        kit.fork_workers(patch)
        for module in (ollama, ollama_answers):
            patch.setattr(module, "find_ollama", lambda: None)
        for name in ("old", "new"):
            release = kit.release(inputs / name, inputs.with_name(f"gguf of {name}"))
            shutil.copy(release.path / "gguf/chat-F16.gguf", inputs / f"{name}.gguf")
    shutil.copy(inputs / "old.gguf", inputs / "stale.gguf")
