"""The gate, and the commands that show and steer it, with the releases in a store."""

import json
import sys

import pytest
from gating import BEST, EARLY, OVERFITTED

import weightship

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("store")]

SIZE_OF_WEIGHTS = "import os, sys; print('{\"size\": %d}' % os.stat(sys.argv[1]).st_size)"


def test_a_worse_release_is_held_in_a_store(project, root, s3, relay):
    gate = {
        "dataset": "heldout.jsonl",
        "prompts": [],
        "command": [sys.executable, "-Sc", SIZE_OF_WEIGHTS, "{model}/model.safetensors"],
        "metrics": {"size": "lower"},
    }
    keys = {"output": f"{root}/{{id}}", "latest": f"{root}/latest", "evaluate": gate}
    early = project.run(EARLY, **keys | {"evaluate": None})
    best = project.run(BEST, **keys)
    loss = best.evaluation.comparisons[0]
    assert best.promoted and loss.baseline == pytest.approx(project.training.eval_losses[EARLY])
    held = project.run(OVERFITTED, **keys)
    assert held.state == "held" and weightship.verify(held)
    assert json.loads(s3.cat(f"{root}/latest"))["points_to"] == best.id

    relay.reset()
    assert project.run(OVERFITTED, **keys).state == "held"
    assert {method for method, *_ in relay.requests} <= {"GET", "HEAD"}

    weightship.promote(early)
    again = project.run(OVERFITTED, **keys)
    assert (again.state, again.evaluation.against) == ("held", early.id)

    for reference in (project.recipe, root):
        rows = json.loads(project.cli("list", reference, "--json").stdout)["releases"]
        assert [row["state"] for row in rows] == ["held", "rolled back", "live"]
        assert all(row["dtype"] == "float32" and row["scores"] for row in rows)
    project.cli("promote", f"checkpoint-{OVERFITTED}")
    assert project.cli("show", f"{root}/latest").stdout.startswith("Live: worse than")
    project.cli("rollback", f"{root}/latest")
    assert json.loads(s3.cat(f"{root}/latest"))["points_to"] == early.id
    assert project.cli("show", f"{root}/{held.id[:6]}").stdout.startswith("Rolled back")


def test_the_best_counts_in_a_store_after_keep_has_deleted_it(project, root, s3):
    losses = project.training.eval_losses
    limit = (losses[50] + losses[60]) / 2 / losses[30] - 1
    gate = {"dataset": "heldout.jsonl", "prompts": [], "max_regression": limit}
    keys = {"output": f"{root}/{{id}}", "latest": f"{root}/latest", "evaluate": gate, "keep": 1}
    best, *others = (project.run(step, **keys) for step in (30, 40, 50))
    assert all(each.promoted for each in others)
    s3.invalidate_cache()
    assert not [name for name in s3.find(root) if f"/{best.id}/" in name and name[-1] != "/"]
    held = project.run(60, **keys)
    assert held.state == "held"
    assert held.evaluation.sentences()[0].startswith(f"Too far behind the release `{best.id}`")
