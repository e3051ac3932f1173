"""`keep` deletes no good release because a verdict was lost."""

import json

import pytest
from gating import BEST, OVERFITTED


def emptied(text):
    verdict = json.loads(text)
    verdict["evaluation"]["comparisons"] = []
    return json.dumps(verdict)


@pytest.mark.parametrize("damage", [emptied, lambda _: "", lambda _: "{}"])
def test_a_held_release_whose_verdict_is_lost_takes_no_place_among_the_good(damage, project):
    project.run(BEST)
    good = project.run(BEST, serving={"max_shard_size": "60KB"}, require_approval=True)
    project.run(OVERFITTED, evaluate=None, require_approval=True)
    held = project.run(OVERFITTED)
    assert (good.state, held.state) == ("waiting", "held")
    verdict = held.path.parent / ".scores" / held.id / "verdict.json"
    verdict.write_text(damage(verdict.read_text()))
    project.run(BEST, keep=1)
    assert good.path.exists()
