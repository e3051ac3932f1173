"""`list`, `show`, `rollback`, `promote` by name, `diff` of releases, and a run with no recipe."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
from gating import BEST, EARLY, OVERFITTED

import weightship
from weightship.release import verify as verification
from weightship.reports.runs import run_as_markdown

FORMAT_1 = Path(__file__).parents[1] / "release/format-1"


def listed(project, reference="release.yaml"):
    return json.loads(project.cli("list", reference, "--json").stdout)["releases"]


def states(project, reference="release.yaml"):
    return {row["step"]: row["state"] for row in listed(project, reference)}


@pytest.fixture
def ungated(project):
    """Three releases that went live in turn, by their steps."""
    return {step: project.run(step, evaluate=None) for step in (10, 20, 30)}


def test_list_gives_each_release_its_state_and_scores(project):
    project.run(EARLY, evaluate=None)
    best = project.run(BEST, serving={"dtype": "bfloat16"})
    project.run(OVERFITTED)
    weightship.run(project.write(30, evaluate=None), promote=False)
    expected = {EARLY: "replaced", BEST: "live", OVERFITTED: "held", 30: "waiting"}
    assert states(project) == states(project, "releases") == states(project, ".") == expected

    waiting, _, live, early = listed(project)
    assert (live["id"], live["path"], live["created"]) == (
        best.id,
        str(best.path),
        best.manifest.created,
    )
    assert (live["checkpoint"], live["dtype"]) == (f"checkpoint-{BEST}", "bfloat16")
    assert (early["dtype"], early["outputs"], waiting["scores"]) == (
        "float32",
        ["transformers"],
        {},
    )
    # It was scored only as the live side.
    assert early["scores"]["loss"] == pytest.approx(project.training.eval_losses[EARLY])
    line = project.cli("list", "releases").stdout.splitlines()[-1]
    assert f"loss {early['scores']['loss']:.3f}" in line and "replaced" in line

    weightship.rollback("release.yaml")
    assert states(project) == expected | {EARLY: "live", BEST: "rolled back"}


def test_each_rollback_goes_one_further_back_and_holds(project, ungated):
    done = project.cli("rollback", "release.yaml", "--reason", "rude")
    assert str(ungated[20].path) in done.stdout and project.live_step() == 20
    assert not weightship.run(project.recipe).promoted
    assert "rolled back: rude" in project.cli("show", "release.yaml").stdout

    project.run(40, evaluate=None)
    for reference, step in (("releases", 20), ("releases/latest", 10)):
        project.cli("rollback", reference)
        assert project.live_step() == step
    with pytest.raises(weightship.InputError, match="no earlier release"):
        weightship.rollback(project.recipe)
    assert states(project) == {10: "live", **dict.fromkeys((20, 30, 40), "rolled back")}


def test_rollback_refuses_a_release_that_is_damaged_or_gone(project, ungated):
    (ungated[20].path / "config.json").write_text("{}")
    with pytest.raises(weightship.CheckFailed, match=r"config\.json"):
        weightship.rollback(project.recipe)
    shutil.rmtree(ungated[20].path)
    with pytest.raises(weightship.InputError, match=f"{ungated[20].id}, is gone"):
        weightship.rollback(project.recipe)
    assert project.live_step() == 30


def test_rollback_undoes_no_move_that_came_while_it_verified(project, ungated, monkeypatch):
    verify = verification.verify_release

    def verify_as_another_goes_live(*arguments):
        monkeypatch.setattr(verification, "verify_release", verify)
        project.run(40, evaluate=None)
        return verify(*arguments)

    monkeypatch.setattr(verification, "verify_release", verify_as_another_goes_live)
    with pytest.raises(weightship.InputError, match="moved just now"):
        weightship.rollback(project.recipe)
    assert project.live_step() == 40


def test_promote_takes_an_id_its_start_or_a_checkpoints_name(project, ungated, monkeypatch):
    (project.folder / "compose.yaml").write_text("services: {}")
    (project.folder / "checkpoint-30").mkdir()
    for name, step in (
        (ungated[10].id, 10),
        (ungated[20].id[:5], 20),
        ("checkpoint-30", 30),
        (f"releases/{ungated[10].id[:5]}", 10),
    ):
        project.cli("promote", name)
        assert project.live_step() == step

    project.run(20, evaluate=None, serving={"dtype": "bfloat16"})
    for name, words in (("checkpoint-20", "several releases"), (ungated[20].id[:3], "no release")):
        with pytest.raises(weightship.InputError, match=f"(?s){words}.*{ungated[20].id}"):
            project.cli("promote", name)
    monkeypatch.chdir(project.folder / "checkpoint-30")
    project.cli("promote", "checkpoint-30", "--recipe", project.recipe)
    assert project.live_step() == 30


def test_show_and_the_prefect_report_lead_with_one_verdict(project):
    project.run(BEST)
    held = project.run(OVERFITTED, verify={})
    losses = project.training.eval_losses
    verdict = f"Held: {losses[OVERFITTED] / losses[BEST] - 1:.0%} worse than checkpoint-{BEST}"
    shown = project.cli("show", held.id[:6]).stdout
    assert shown.startswith(verdict)
    assert run_as_markdown(held).startswith(f"# Held: chat\n\n**{verdict}.**")
    assert "answers like the checkpoint: proven" in shown and "what was live: failed" in shown
    assert (
        "answers like the checkpoint: not checked" in project.cli("show", "releases/latest").stdout
    )

    # A copy carries the evaluation with which it was published.
    copy = shutil.copytree(held.path, project.folder / "far/away")
    assert project.cli("show", copy).stdout.startswith(verdict)
    assert "Worse than" in project.cli("promote", held.id).stdout


def test_releases_of_format_1_are_listed_shown_and_rolled_back_to(project):
    old = shutil.copytree(FORMAT_1, project.folder / "releases/old")
    project.latest.symlink_to("old")
    (row,) = listed(project, "releases")
    assert (row["id"], row["state"], row["checkpoint"]) == ("28ba646c4e86f540", "live", "adapter")
    project.run(BEST)
    shown = project.cli("show", "releases/28ba").stdout
    assert shown.startswith("Replaced") and "file digests" in shown and "scores: loss" in shown
    weightship.rollback("releases")
    assert project.latest.resolve() == old


def test_diff_of_releases_compares_recipes_inputs_and_scores(project):
    project.run(EARLY)
    held = project.run(OVERFITTED, vocab={"add_tokens": ["<laugh>"]})
    found = json.loads(project.cli("diff", "releases/latest", held.path, "--json").stdout)[
        "releases"
    ]
    assert {"key": "vocab.add_tokens", "a": None, "b": ["<laugh>"]} in found["recipe"]
    assert [row["key"] for row in found["inputs"]] == ["checkpoint"] and found["same_data"]
    assert found["scores"][0]["a"] == pytest.approx(project.training.eval_losses[EARLY])
    shown = project.cli("diff", "releases/latest", held.path).stdout
    assert all(f"\n{title}\n" in shown for title in ("Recipe", "Inputs", "Scores"))
    assert project.cli("diff", held.path, held.path).exit_code == 0


def test_run_needs_no_recipe(project):
    checkpoint = project.training.checkpoint(BEST)
    words = ["run", checkpoint, "--output", "out", "--direct", "--set", "vocab.add_tokens=<laugh>"]
    assert "Published" in project.cli(*words).stdout
    tiny.assert_same_logits(project.folder / "out", tiny.load(checkpoint))
    assert [(row["state"], row["trial"]) for row in listed(project, "out")] == [
        ("published", False)
    ]
    assert "add --output" in project.cli("run", checkpoint).stderr

    project.cli("run", project.write(BEST, evaluate=None, latest=None), "--output", "b", "--direct")
    assert weightship.verify("b")


def test_looking_and_steering_need_no_torch(project):
    project.run(EARLY, evaluate=None, serving={"dtype": "bfloat16"})
    project.run(BEST, evaluate=None, serving={"dtype": "float16"})
    code = (
        "import sys; from weightship.cli import commands\n"
        "for words in (['list'], ['show'], ['rollback']):\n"
        "    commands([words[0], 'release.yaml', *words[1:]], standalone_mode=False)\n"
        "sys.exit('torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, project.live_step()) == (0, EARLY), done.stderr
