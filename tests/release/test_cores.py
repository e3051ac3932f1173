"""A worker leaves one core to its caller, until the caller waits for it."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from weightship.worker import started

CORES = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)


def cores_before_and_after(is_running):
    """As a thread sees them that is already there when the caller starts to wait."""

    def watch():
        before = os.sched_getaffinity(0)
        is_running.touch()
        if len(os.sched_getaffinity(os.getppid())) > 1:
            wait_until(lambda: os.sched_getaffinity(0) != before)
        return before, os.sched_getaffinity(0)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(watch).result()


@pytest.mark.skipif(not CORES, reason="needs Linux")
def test_every_thread_gets_the_core_back(tmp_path):
    with started(cores_before_and_after, tmp_path / "running") as wait:
        wait_until((tmp_path / "running").exists)
        before, after = wait()
    assert len(before) == max(len(CORES) - 1, 1)
    assert before <= after == CORES == os.sched_getaffinity(0)


def test_a_worker_runs_where_cores_cannot_be_chosen(monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "sched_setaffinity", refuse, raising=False)
    with started(abs, -3) as wait:
        assert wait() == 3
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    with started(abs, -4) as wait:
        assert wait() == 4
