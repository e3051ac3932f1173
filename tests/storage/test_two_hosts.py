"""Two hosts share a disk whose file locks bind each host alone, as under NFS's `nolock`."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from prefect_server import eventually

from weightship import tasks
from weightship.storage import workspace as workspaces

DAY = 24 * 3600
# A run that has a kernel of its own: another boot id, and locks that this process does not see.
RUN = """
import fcntl, os, pathlib, socket, sys, time
from weightship.storage import workspace as workspaces
from weightship.storage.workspace import workspace

root, purpose, boot_id, name, job = sys.argv[1:]
socket.gethostname = lambda: name
if boot_id:
    fcntl.flock = lambda *_: None
    read = pathlib.Path.read_text
    pathlib.Path.read_text = lambda path: boot_id if path.name == "boot_id" else read(path)
workspaces.HEARTBEAT_SECONDS = 0.05
root = pathlib.Path(root)
if job == "count":
    for _ in range(5):
        with workspace(root, purpose):
            count = int((root / "count").read_bytes())
            time.sleep(0.05)
            (root / "count").write_text(str(count + 1))
else:
    with workspace(root, purpose) as folder:
        (folder / "weights").write_text("staged")
        if job == "replace":
            (folder / "replaced-from").write_text("old")
            (root / "old").rename(folder / "replaced")
        print(folder, flush=True)
        sys.stdin.read()
        assert (folder / "weights").exists()
"""


def command(root, purpose, boot_id="b", name="node-b", job="hold"):
    return [sys.executable, "-c", RUN, str(root), purpose, boot_id, name, job]


@contextlib.contextmanager
def running(root, purpose, **options):
    """Yields the process, and the folder in which it has staged a file."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command(root, purpose, **options), **pipes) as process:
        try:
            yield process, root / process.stdout.readline().strip()
        finally:
            process.kill()


def killed(root, purpose, *, silent_for=0, **options):
    with running(root, purpose, **options) as (_, folder):
        pass
    age(folder, silent_for)
    return folder


def age(folder, seconds):
    os.utime(folder / "lock", (time.time() - seconds,) * 2)


def stage(output):
    with tasks.staging(output):
        pass


def test_a_run_on_another_host_keeps_its_files(tmp_path):
    with running(tmp_path, "theirs") as (process, _):
        stage(tmp_path / "ours")
        process.stdin.close()
        assert process.wait(60) == 0
    assert not any(tmp_path.iterdir())


def test_a_run_waits_for_another_hosts_run_with_the_same_output(tmp_path):
    with ThreadPoolExecutor(1) as thread, running(tmp_path, "out") as (process, folder):
        age(folder, DAY * 2)  # It started long ago, and only its heartbeat shows that it lives.
        eventually(lambda: (folder / "lock").stat().st_mtime > time.time() - DAY, 30)
        ours = thread.submit(stage, tmp_path / "out")
        with pytest.raises(TimeoutError):
            ours.result(1)
        process.stdin.close()
        assert process.wait(60) == 0
        ours.result(60)
    assert not any(tmp_path.iterdir())


def test_hosts_take_turns_at_one_lock(tmp_path):
    (tmp_path / "count").write_text("0")
    hosts = [subprocess.Popen(command(tmp_path, "link", name, job="count")) for name in "abc"]
    assert [host.wait(120) for host in hosts] == [0, 0, 0]
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("count", "15")]


def test_a_silent_run_holds_nobody_up_but_keeps_its_files_for_a_day(tmp_path):
    folder = killed(tmp_path, "out", silent_for=DAY - 3600)
    stage(tmp_path / "out")
    assert (folder / "weights").exists()
    age(folder, DAY + 3600)
    stage(tmp_path / "out")
    assert not any(tmp_path.iterdir())


def test_a_release_that_a_dead_host_had_moved_aside_comes_back(tmp_path):
    (tmp_path / "old").mkdir()
    folder = killed(tmp_path, "old", job="replace")
    stage(tmp_path / "other")
    assert not (tmp_path / "old").exists()  # Its run may be between its two renames.
    age(folder, 600)
    stage(tmp_path / "other")
    assert (tmp_path / "old").is_dir()


@pytest.mark.skipif(sys.platform != "linux", reason="Containers share a kernel on Linux.")
def test_a_killed_container_on_this_host_is_cleared_at_once(tmp_path):
    killed(tmp_path, "theirs", boot_id="", name="3f2a9c1d2b7e")
    stage(tmp_path / "ours")
    assert not any(tmp_path.iterdir())


def test_what_this_host_left_before_it_restarted_is_cleared(tmp_path, monkeypatch):
    folder = killed(tmp_path, "theirs", name=socket.gethostname(), silent_for=600)
    monkeypatch.setattr(psutil, "boot_time", lambda: time.time() - 900)
    stage(tmp_path / "ours")
    assert folder.exists()  # It ran while this host did, so it is another of the same name.
    monkeypatch.setattr(psutil, "boot_time", lambda: time.time() - 300)
    stage(tmp_path / "ours")
    assert not any(tmp_path.iterdir())


def test_what_version_0_2_left_is_cleared_and_put_back(tmp_path):
    folder = tmp_path / f"{workspaces.PREFIX}0123456789abcdef"
    (folder / "replaced").mkdir(parents=True)
    (folder / "replaced-from").write_text("old")
    (folder / "lock").touch()
    stage(tmp_path / "ours")
    assert [path.name for path in tmp_path.iterdir()] == ["old"]
