"""A rollout whose releases and `latest` are in S3."""

import pytest
import tiny

import weightship
from tests.rollout.kit import Site

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("store")]


def test_a_pointer_goes_back_and_keep_spares_its_way(root, model, tmp_path, monkeypatch):
    for step in (1, 2, 3):
        tiny.save_adapter(tmp_path / f"run/checkpoint-{step}", model, seed=step)
    site = Site(tmp_path / "project", tmp_path / "run")
    site.link = f"{root}/latest"
    site.settings["keep"] = 1
    monkeypatch.setattr("weightship.checks.server.check.check_server", site.check_server)
    site.run(1, 2)
    site.set("refuse-3")
    with pytest.raises(weightship.CheckFailed, match="went back"):
        site.run(3)
    site.run(3)
    assert (site.calls(), site.live()) == ([1, 2, 3, 2], (2, 2))
    assert site.moves()[2:] == [("newer", "failed"), ("reverted", "proven")]
    with pytest.raises(weightship.InputError, match="rolls it out"):
        weightship.rollback(site.link)
    weightship.rollback(site.recipe)
    assert site.live() == (1, 1)
