"""No child outlives its block or its parent, and what it printed is safe to quote."""

import os
import signal
import subprocess
import sys

import psutil
import pytest
from prefect_server import eventually

from weightship.processes.supervised import start_module, start_program

# Each parent starts a child that writes its process id to the file `pid`, and then waits.
PARENTS = {
    "program": """
from weightship.processes.supervised import start_program
with start_program(["sh", "-c", "sleep 600 & echo $! > pid; wait"]) as child:
    child.wait()
""",
    "function": """
from weightship.processes.isolated import run_isolated
run_isolated(exec, "import os, time; print(os.getpid(), file=open('pid', 'w')); time.sleep(600)")
""",
    "module with a grace period": """
import os
from weightship.processes.supervised import start_module
env = os.environ | {"PYTHONPATH": os.pathsep.join([".", os.getenv("PYTHONPATH", "")])}
with start_module("graceful", env=env, grace_seconds=600) as child:
    child.wait()
""",
}
GRACEFUL = """
import os, pathlib
from weightship.processes.supervised import exit_with_parent
should_stop = exit_with_parent(600)
pathlib.Path("pid").write_text(f"{os.getpid()}\\n")
should_stop.wait()
pathlib.Path("cleaned up").touch()
"""


def written_pid(folder):
    file = folder / "pid"
    eventually(lambda: file.exists() and file.read_text().endswith("\n"))
    return int(file.read_text())


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT], ids=["killed", "interrupted"])
@pytest.mark.parametrize("kind", PARENTS)
def test_a_child_ends_with_its_parent(tmp_path, kind, number):
    (tmp_path / "graceful.py").write_text(GRACEFUL)
    # A test run in the background inherits an ignored SIGINT.
    code = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)" + PARENTS[kind]
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, process_group=0) as parent:
        pid = written_pid(tmp_path)
        # A terminal sends Ctrl-C to the whole group.
        (os.killpg if number == signal.SIGINT else os.kill)(parent.pid, number)
    eventually(lambda: has_ended(pid))
    assert (tmp_path / "cleaned up").exists() == ("grace" in kind)


def test_a_descendant_in_a_session_of_its_own_ends_with_the_block(tmp_path):
    detached = "import os, time; os.setsid(); print(os.getpid(), flush=True); time.sleep(600)"
    command = ["sh", "-c", '"$0" -Sc "$1" > pid & wait', sys.executable, detached]
    with start_program(command, cwd=tmp_path) as child:
        pid = written_pid(tmp_path)
        assert child.wait(0) is None
    eventually(lambda: has_ended(pid))


def test_a_module_that_does_not_stop_is_killed_after_its_grace_period():
    sleep = ("-n1", "import time; time.sleep(600)")
    with start_module("timeit", *sleep, env=os.environ, grace_seconds=0.01) as child:
        pass
    assert child.wait() == -signal.SIGKILL


def test_waiting_for_readiness_ends_with_the_child_or_the_timeout():
    with start_program(["sh", "-c", "echo listening; sleep 600"]) as child:
        assert child.wait_until(lambda: "listening" in child.output(), 600)
        assert not child.wait_until(lambda: False, 0.01) and child.is_running
    with start_program(["false"]) as child:
        assert not child.wait_until(lambda: False, 600) and child.wait() == 1


def test_no_shell_interprets_the_words():
    with start_program(["echo", "$HOME; `true` *"]) as child:
        assert (child.wait(), child.tail(5)) == (0, ["$HOME; `true` *"])


@pytest.mark.parametrize("around", [2000, 16_000])
def test_no_cut_of_the_log_shows_a_part_of_a_password(tmp_path, around):
    url = "https://admin:hunter2@127.0.0.1/"
    for length in range(around - len(url) - 2, around):
        # The long query is hidden too, which brings what precedes it into the tail.
        rest = " a://b?".ljust(length, "q") if around > 2000 else " ".ljust(length, "x")
        (tmp_path / "log").write_text(url + rest)
        with start_program(["cat", tmp_path / "log"]) as child:
            child.wait()
            assert "2@" not in "".join(child.tail(1)) + child.output()
