"""The small files that a killed run leaves beside its releases go with the next run."""

import os
from pathlib import Path

import pytest

from weightship.release.destinations.disk import check_disk
from weightship.release.destinations.store import store_for


def in_a_fork_that_dies_at(method, work):
    if (child := os.fork()) == 0:
        try:
            setattr(Path, method, lambda *_: os._exit(0))
            work()
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(
    ("method", "work", "stays"),
    [
        ("unlink", lambda folder: check_disk(folder, "latest", needs_links=True), []),
        (
            "replace",
            lambda folder: store_for(folder).put(f"{folder}/a[1].json", b"{}"),
            ["a[1].json"],
        ),
    ],
    ids=["the probe of the disk", "the draft of a record"],
)
def test_the_next_run_removes_it(method, work, stays, tmp_path):
    in_a_fork_that_dies_at(method, lambda: work(tmp_path))
    assert len(list(tmp_path.iterdir())) == 1
    work(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == stays
