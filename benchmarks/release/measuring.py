"""One timed run of one contender, with none of its inputs in the page cache."""

import contextlib
import json
import os
import re
import resource
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import psutil

from benchmarks.release.contenders import Contender, command, model_folder
from benchmarks.whole_command import run

SAMPLE_SECONDS = 0.1
SERVER_SETTLING_SECONDS = 3


def measure(contender: Contender, work: Path, peer_python: Path | None) -> dict[str, float]:
    scratch = Path(tempfile.mkdtemp(prefix="run-", dir=work))
    folder, output = model_folder(work, contender.model), scratch / "output"
    environment = {
        "XDG_CACHE_HOME": str(scratch / "cache"),
        "PREFECT_HOME": str(work / "prefect"),
        "HF_HUB_OFFLINE": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, scratch)
        stack.enter_context(mock.patch.dict(os.environ, environment))
        arguments = command(contender, work, output, peer_python)
        if contender.mode == "server":
            stack.enter_context(_prefect_server())
        if contender.mode == "rerun":
            run(*arguments)
        _evict(folder)
        read_before = _megabytes_from_disk()
        with sampled_memory() as peaks:
            timed = run(*arguments)
        from_disk = _megabytes_from_disk() - read_before

        if contender.mode != "start-up" and not contender.is_floor:
            judge = Path(__file__).with_name("merged.py")
            run(sys.executable, "-P", judge, folder / "base", folder / "adapter", output)
            if not contender.peer:
                _check_outcome(contender, json.loads(timed.output))
    figures = {
        "seconds": timed.seconds,
        "cpu_seconds": timed.cpu_seconds,
        "megabytes": max(timed.megabytes, peaks["resident"] / 1e6),
        "anonymous_megabytes": peaks["anonymous"] / 1e6,
        "disk_megabytes": from_disk,
    }
    if loaded := re.search(r"^seconds once loaded: (\S+)$", timed.output, re.MULTILINE):
        figures["seconds_once_loaded"] = float(loaded[1])
    return figures


def _check_outcome(contender: Contender, outcome: dict) -> None:
    """A run that skipped work must not count as a quick one."""
    if (outcome["status"] == "up to date") != (contender.mode == "rerun"):
        sys.exit(f"{contender.label}: the run ended as {outcome['status']!r}")
    skipped = {check["name"] for check in outcome["checks"] if check["status"] != "passed"}
    if contender.model == "trainer":
        skipped.discard("checkpoint reading")  # transformers cannot read a trainer's `.pt`.
    if "verify" not in contender.recipe and skipped:
        sys.exit(f"{contender.label}: not every check ran: {outcome['checks']}")
    if contender.model == "witnessed" and "witness" not in [c["name"] for c in outcome["checks"]]:
        sys.exit(f"{contender.label}: the witness was not used")


def _evict(folder: Path) -> None:
    """Any part of the inputs might otherwise be cached from the run before."""
    os.sync()
    for path in filter(Path.is_file, folder.glob("*/*")) if hasattr(os, "posix_fadvise") else ():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _megabytes_from_disk() -> float:
    """So far, by this process and its finished children. Linux counts in blocks of 512 bytes."""
    whose = (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    return sum(resource.getrusage(who).ru_inblock for who in whose) * 512 / 1e6


@contextlib.contextmanager
def sampled_memory() -> Iterator[dict[str, int]]:
    """Peaks of the sum over new child processes. Anonymous memory leaves out mapped files."""
    peaks = {"resident": 0, "anonymous": 0}
    harness, done = psutil.Process(), threading.Event()
    earlier = set(harness.children(recursive=True))

    def sample() -> None:
        while not done.wait(SAMPLE_SECONDS):
            with contextlib.suppress(psutil.Error):
                uses = [p.memory_info() for p in set(harness.children(recursive=True)) - earlier]
                resident = sum(use.rss for use in uses)
                mapped = sum(getattr(use, "shared", 0) for use in uses)
                peaks["resident"] = max(peaks["resident"], resident)
                peaks["anonymous"] = max(peaks["anonymous"], resident - mapped)

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield peaks
    finally:
        done.set()
        sampler.join()


@contextlib.contextmanager
def _prefect_server() -> Iterator[None]:
    """Up for this run only, so that its background work slows no other contender."""
    from weightship.flows.deploy.server import LOOPBACK, client_environment, full_server

    with full_server(LOOPBACK, 0) as server:
        server.wait_until_ready()
        time.sleep(SERVER_SETTLING_SECONDS)
        with mock.patch.dict(os.environ, client_environment(server.access)):
            yield
