"""The limits of a container or a job count, and not only the machine's size."""

import os

import psutil
import pytest

from weightship import resources

GIB = 1 << 30


@pytest.fixture
def groups(tmp_path, monkeypatch):
    """A machine of 64 cores and 500 GiB, on which this process is in the group job/step."""
    memory = psutil.virtual_memory()._replace(available=500 * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(resources, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(resources, "_GROUPS", tmp_path)
    (tmp_path / "membership").write_text("1:name=systemd:/other\n0::/job/step\n")
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "job/step/cpu.max").write_text("max 100000\n")
    (tmp_path / "job/step/memory.max").write_text("max\n")
    return tmp_path


def test_without_limits_the_machine_counts(groups):
    assert (resources.usable_cores(), resources.available_memory()) == (64, 500 * GIB)


@pytest.mark.parametrize("limited", ["job/step", "job", "."])
def test_a_limit_at_any_level_counts_and_cached_files_are_free(limited, groups):
    files = {
        "cpu.max": "150000 100000",
        "memory.max": 4 * GIB,
        "memory.current": 4 * GIB,
        "memory.stat": f"anon {GIB}\nactive_file {GIB}\ninactive_file {2 * GIB}",
    }
    for name, content in files.items():
        (groups / limited / name).write_text(f"{content}\n")
    assert (resources.usable_cores(), resources.available_memory()) == (2, 3 * GIB)
