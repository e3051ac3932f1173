"""A new store is one module, with no other edit."""

import sys
from pathlib import Path

import fsspec
import pytest
import tiny

import weightship
from tests.compatibility.stored_home import cli
from weightship.release import destinations

ROOT = "memory://toy/releases"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Adds the store, and gives a function that releases a step to it."""
    monkeypatch.setattr(
        destinations, "__path__", [*destinations.__path__, str(Path(__file__).with_name("toy"))]
    )

    def run(step, output=f"{ROOT}/{{id}}", **keys):
        checkpoint = tmp_path / f"checkpoint-{step}"
        if not checkpoint.exists():
            tiny.save_base(checkpoint, tiny.llama(seed=step))
        keys = {"name": "chat", "latest": f"{ROOT}/latest", "verify": {"behaviour": False}} | keys
        return tiny.release(checkpoint, output, **keys)

    yield run
    sys.modules.pop(f"{destinations.__name__}.memory", None)
    fsspec.filesystem("memory").rm("/toy", recursive=True)


def states():
    return {each["step"]: each["state"] for each in cli("list", ROOT)["releases"]}


def test_it_publishes_promotes_lists_rolls_back_and_keeps(run):
    first, second, waiting = run(1), run(2), run(3, require_approval=True)
    assert (first.status, first.path) == ("published", f"{ROOT}/{first.id}")
    assert run(2).status == "up to date"
    assert states() == {1: "replaced", 2: "live", 3: "waiting"}

    weightship.promote(waiting)
    assert weightship.rollback(f"{ROOT}/latest").manifest.id == second.id
    assert not run(3).promoted
    assert states() == {1: "replaced", 2: "live", 3: "rolled back"}

    assert f"Removed the old release `{first.path}`." in run(4, keep=1).notes
    assert states() == {2: "replaced", 4: "live"}
    assert weightship.verify(f"{ROOT}/latest")


def test_it_replaces_no_release(run):
    run(1, f"{ROOT}/chat")
    with pytest.raises(weightship.InputError, match="nothing in a store is overwritten"):
        run(2, f"{ROOT}/chat", overwrite=True)


def test_a_scheme_with_no_module_is_read_but_not_written(run, monkeypatch):
    first, _ = run(1), run(2)
    monkeypatch.setattr(destinations, "__path__", destinations.__path__[:-1])
    del sys.modules[f"{destinations.__name__}.memory"]
    assert states() == {1: "replaced", 2: "live"}
    with pytest.raises(weightship.InputError, match="output should be a folder"):
        run(3)
    with pytest.raises(weightship.InputError, match="one s3:// bucket"):
        weightship.promote(first)
