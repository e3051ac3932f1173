"""A step that is silent says that it is at work, and leaves nothing behind."""

import logging
import queue
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from prefect_server import eventually

from weightship.tasks import _heartbeat
from weightship.tasks._step import step

LOG = logging.getLogger("weightship.a_module")
PATIENCE = 60
# load-checkpoint imports torch, in silence.
IMPATIENT_COMMAND = """
from weightship.cli import main
from weightship.tasks import _heartbeat

_heartbeat.SILENT_SECONDS = 0.3
main()
"""


@pytest.fixture
def beats(caplog, monkeypatch):
    """A queue of the heartbeat's lines. It beats after a hundredth of a second."""
    caplog.set_level(logging.INFO, "weightship")
    monkeypatch.setattr(_heartbeat, "SILENT_SECONDS", 0.01)
    lines = queue.Queue()

    def overhear(record):
        lines.put(record.getMessage())
        return True

    monkeypatch.setattr(_heartbeat._log, "filters", [overhear])
    return lines


def wait_for(beats, pattern):
    """Returns the lines up to the first that matches."""
    lines = [beats.get(timeout=PATIENCE)]
    while not re.fullmatch(pattern, lines[-1]):
        assert len(lines) < 5000, lines[-1]
        lines.append(beats.get(timeout=PATIENCE))
    return lines


def test_it_names_the_step_and_its_last_phase_again_and_again(beats):
    @step("export", "export-{kind}")
    def export(kind):
        wait_for(beats, r"export-GGUF: \d+ s so far")
        with ThreadPoolExecutor() as pool:
            pool.submit(LOG.info, "Converting to %s\nin detail", "F16")
        for _ in range(2):
            wait_for(beats, r"export-GGUF: \d+ s so far \(last: Converting to F16\)")
        raise KeyboardInterrupt

    threads, handlers = set(threading.enumerate()), [*logging.getLogger("weightship").handlers]
    with pytest.raises(KeyboardInterrupt):
        export("GGUF")
    assert set(threading.enumerate()) <= threads
    assert logging.getLogger("weightship").handlers == handlers


def test_steps_side_by_side_do_not_take_each_others_lines(beats):
    has_logged, is_done = threading.Barrier(2, timeout=PATIENCE), threading.Event()

    @step("export", "{kind}")
    def export(kind):
        has_logged.wait()
        LOG.info("Writing %s", kind)
        is_done.wait(PATIENCE)

    with ThreadPoolExecutor() as pool:
        pool.map(export, ["a", "b"])
        try:
            lines = [*wait_for(beats, "a: .*Writing.*"), *wait_for(beats, "b: .*Writing.*")]
            lines += wait_for(beats, "a: .*Writing.*")
        finally:
            is_done.set()
    assert {(line[0], line[-2]) for line in lines if "Writing" in line} == {("a", "a"), ("b", "b")}


def test_a_short_step_logs_nothing(beats, monkeypatch):
    monkeypatch.setattr(_heartbeat, "SILENT_SECONDS", 3600)
    step("quick")(lambda: None)()
    assert beats.empty()


def test_it_adds_no_handler_where_progress_is_not_logged(caplog):
    caplog.set_level(logging.WARNING, "weightship")
    package = logging.getLogger("weightship")
    assert step("quiet")(lambda: [*package.handlers])() == package.handlers


@pytest.mark.slow
@pytest.mark.xdist_group("prefect")
def test_it_reaches_the_terminal_and_the_tasks_log_in_prefect(adapter, out, prefect_server):
    env = prefect_server.env | {"PREFECT_API_AUTH_STRING": prefect_server.api.access.login}
    command = [sys.executable, "-c", IMPATIENT_COMMAND, "run", adapter, "--output", out]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    beat = re.search(r"^load-checkpoint: \d+ s so far.*", done.stderr, re.MULTILINE)[0]
    run_id = re.search(r"flow-run/([\w-]+)", done.stderr)[1]

    def task_of_the_line():
        names = {run["id"]: run["name"] for run in prefect_server.of_run("task_runs", run_id)}
        lines = prefect_server.api.post(
            "/logs/filter", {"logs": {"flow_run_id": {"any_": [run_id]}}}
        )
        return next((names.get(n["task_run_id"]) for n in lines if n["message"] == beat), None)

    assert eventually(task_of_the_line, 120) == "load-checkpoint"
