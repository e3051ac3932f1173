"""The rules of promotion hold through random histories, on a disk and in a store alike."""

import pytest

from stress.lifecycle import World
from weightship.checkpoints.training import order
from weightship.release.destinations import disk
from weightship.release.promotion import retention, rules

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("layout", ["keep", "overwrite", "store"])
def test_rules_hold(layout, tmp_path, request):
    root = request.getfixturevalue("root") if layout == "store" else str(tmp_path / "releases")
    world = World(tmp_path, root, layout, seed=1)
    world.play(40)
    assert all(world.seen[kind] for kind in ("promoted", "trials", "rollbacks", "crashes"))
    assert layout == "overwrite" or world.seen["removed"]


@pytest.mark.parametrize(
    ("module", "name", "careless", "fault"),
    [
        (rules, "fingerprints_of", lambda release: (), "rolled back has returned"),
        (order, "have_common_log", lambda *_: True, "was not promoted|went back"),
        (retention, "is_made_by_recipe", lambda *_: True, "another project's release was removed"),
        (disk, "_added_by_a_person", lambda *_: [], "a person's file was deleted"),
    ],
)
def test_a_broken_rule_is_caught(module, name, careless, fault, tmp_path, monkeypatch):
    monkeypatch.setattr(module, name, careless)
    with pytest.raises(AssertionError, match=fault):
        for seed in range(3, 13):
            folder = tmp_path / str(seed)
            World(folder, str(folder / "releases"), "keep", seed).play(60)
