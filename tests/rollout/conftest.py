import pytest
import tiny

from tests.rollout.kit import Site
from weightship.rollout import server


@pytest.fixture(scope="session")
def adapters(tmp_path_factory):
    """checkpoint-1 to checkpoint-4, of one training."""
    folder = tmp_path_factory.mktemp("adapters")
    base = tiny.save_base(folder / "base")
    for step in range(1, 5):
        tiny.save_adapter(folder / f"run/checkpoint-{step}", base, seed=step)
    return folder / "run"


@pytest.fixture
def site(adapters, tmp_path, monkeypatch):
    site = Site(tmp_path / "project", adapters)
    monkeypatch.chdir(site.folder)
    monkeypatch.setattr("weightship.checks.server.check.check_server", site.check_server)
    monkeypatch.setattr(server, "FIRST_PAUSE_SECONDS", 0.001)
    return site
