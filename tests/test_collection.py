"""The suite itself: how its tests are named, and what its short loop covers."""

import os
import subprocess
import sys

import pytest


def test_the_smoke_tests_exist_and_touch_every_package(request):
    root = request.config.rootpath
    listed = [line.partition("::")[0] for line in (root / "tests/smoke.txt").read_text().split()]
    assert [path for path in listed if not (root / path).exists()] == []
    packages = {each.parent.name for each in (root / "src/weightship").glob("*/__init__.py")}
    assert packages - {path.split("/")[1] for path in listed} == set()


@pytest.mark.slow
def test_another_process_names_the_tests_alike(request):
    """pytest-xdist stops if its workers name the tests differently.

    A name made from the clock, a set's order or an address would fail only now and then.
    """
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
    listing = subprocess.run(
        [sys.executable, "-m", "pytest", "--collect-only", "--quiet", "-p", "no:cacheprovider"],
        cwd=request.config.rootpath,
        env=environment | {"PYTHONHASHSEED": "random"},
        capture_output=True,
        text=True,
        check=True,
    )
    theirs = [line for line in listing.stdout.splitlines() if "::" in line]
    ours = [f"{item.parent.nodeid}::{item.name}" for item in request.session.items]
    assert set(ours) - set(theirs) == set()
    if len(ours) == len(theirs):  # A selection may come in another order.
        assert ours == theirs
