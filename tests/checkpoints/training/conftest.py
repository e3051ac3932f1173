import shutil

import pytest
import tiny
from overfitting import STEPS, overfit


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return tiny.save_base(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="session")
def _trained(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained") / "run"
    return folder, overfit(base, folder)


@pytest.fixture
def losses(_trained):
    """By step, best first."""
    losses = dict(sorted(_trained[1].items(), key=lambda item: item[1]))
    assert STEPS[0] < next(iter(losses)) < STEPS[-2], "the training did not overfit"
    return losses


@pytest.fixture
def best(losses):
    return next(iter(losses))


@pytest.fixture
def run(_trained, tmp_path):
    """A Trainer's output folder, away from where it was trained."""
    return shutil.copytree(_trained[0], tmp_path / "run")


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    """These checkpoints are fresh, but nobody is writing to them."""
    monkeypatch.setattr("weightship.checkpoints.training.picking._QUIET_SECONDS", 0)
