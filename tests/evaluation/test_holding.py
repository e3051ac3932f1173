"""`latest` moves only to a release that is no worse than the one in service."""

import json
import logging
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
from gating import BEST, EARLY, OVERFITTED, chats, write_lines

import weightship
from weightship.flows import pipeline

FORMAT_1 = Path(__file__).parents[1] / "release/format-1"
GATE = {"dataset": "heldout.jsonl", "prompts": []}


def scored(caplog):
    """The models that were run since the last call."""
    found = [m.removeprefix("Scoring ") for m in caplog.messages if m.startswith("Scoring the")]
    caplog.clear()
    return found


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def _progress(caplog):
    caplog.set_level(logging.INFO, "weightship")


def test_a_worse_release_is_published_but_held_until_a_person_promotes_it(project, caplog):
    project.run(EARLY)
    scored(caplog)
    best = project.run(BEST)
    assert (best.state, project.live_step()) == ("live", BEST)
    assert scored(caplog) == ["the new release"]

    project.write(OVERFITTED)
    for status in ("Published", "Up to date"):
        done = project.cli("run", project.recipe, "--direct")
        assert done.exit_code == 3
        assert (
            f"{status}, but held" in done.stdout
            and f"Worse than the release `{best.id}`" in done.stdout
        )
    assert project.cli("run", project.recipe, "--direct", "--promote").exit_code == 3
    assert project.live_step() == BEST

    held = weightship.run(project.recipe)
    assert not held.promoted and weightship.verify(held)
    weightship.promote(held)
    assert (weightship.run(project.recipe).state, project.live_step()) == ("live", OVERFITTED)


def test_max_regression_is_relative_to_the_live_score(project):
    losses = project.training.eval_losses
    regression = losses[OVERFITTED] / losses[BEST] - 1
    project.run(BEST)
    assert (
        project.run(OVERFITTED, evaluate=GATE | {"max_regression": regression * 0.99}).state
        == "held"
    )
    allowed = project.run(OVERFITTED, evaluate=GATE | {"max_regression": f"{regression * 101}%"})
    assert allowed.promoted and "but within" in allowed.evaluation.sentences()[0]


def test_with_nothing_live_the_base_is_the_baseline(project):
    worse = project.run(OVERFITTED, base=str(project.training.checkpoint(BEST)))
    assert worse.state == "held" and not project.latest.exists()
    better = project.run(OVERFITTED, base=str(project.training.folder / "base"))
    assert better.promoted and "Better than the base `base`" in better.evaluation.sentences()[0]


def test_an_up_to_date_release_is_judged_again_when_another_has_gone_live(project):
    best = project.run(BEST, latest=None, evaluate=None)
    passed = weightship.run(project.write(OVERFITTED), promote=False)
    assert passed.state == "waiting"

    weightship.promote(best, latest=project.latest)
    again = weightship.run(project.recipe)
    assert (again.status, again.state, again.evaluation.against) == ("up to date", "held", best.id)
    assert project.live_step() == BEST


def test_latest_may_move_between_scoring_and_promotion(project, monkeypatch):
    best, publish = project.run(BEST, latest=None, evaluate=None), pipeline.publish

    def publish_as_another_goes_live(*arguments, **options):
        weightship.promote(best, latest=project.latest)
        return publish(*arguments, **options)

    monkeypatch.setattr(pipeline, "publish", publish_as_another_goes_live)
    late = project.run(OVERFITTED)
    assert not late.manifest.evaluation.is_worse
    assert (late.state, late.evaluation.against, project.live_step()) == ("held", best.id, BEST)


def test_a_recipe_gains_the_gate_and_new_data_without_an_edit_to_any_release(project, caplog):
    best = project.run(BEST, evaluate=None)
    files = files_of(best.path)
    gated = project.run(BEST)
    assert (gated.id, gated.status, gated.state) == (best.id, "up to date", "live")
    assert project.run(OVERFITTED).state == "held"
    scored(caplog)

    # A copy is the same data.
    shutil.copy(project.folder / "heldout.jsonl", project.folder / "copy.jsonl")
    assert project.run(OVERFITTED, evaluate=GATE | {"dataset": "copy.jsonl"}).state == "held"
    assert scored(caplog) == []

    # On what it was trained on, the overfitted one is the better.
    write_lines(project.folder / "heldout.jsonl", chats(6, seed=0))
    assert project.run(OVERFITTED).promoted
    assert len(scored(caplog)) == 2
    assert files_of(best.path) == files


def test_no_held_out_text_is_kept_in_or_beside_a_release(project):
    secret = [{"role": "user", "content": "my pin"}, {"role": "assistant", "content": "zebra-4711"}]
    write_lines(project.folder / "heldout.jsonl", [secret, secret, {"messages": "zebra-4711"}])
    release = project.run(BEST, evaluate={"dataset": str(project.folder / "heldout.jsonl")})
    assert "Left out 1 of 3" in " ".join(release.evaluation.sentences())
    kept = b"".join(files_of(project.folder / "releases").values())
    assert b"zebra" not in kept and b"my pin" not in kept
    assert str(project.folder).encode() not in kept


@pytest.mark.parametrize(
    "assignment", ["evaluate=", "evaluate.max_regression=9", "evaluate.dataset=trained.jsonl"]
)
def test_a_run_that_overrides_the_gate_is_a_trial(project, assignment):
    write_lines(project.folder / "trained.jsonl", chats(6, seed=0))
    project.run(BEST)
    words = ["run", project.write(OVERFITTED), "--direct", "--set", assignment]
    assert "overrides the recipe's evaluate" in project.cli(*words).stdout
    assert weightship.run(project.recipe).state == "held"
    assert project.live_step() == BEST
    project.cli(*words, "--promote")
    assert project.live_step() == OVERFITTED


def test_a_run_may_add_a_gate(project):
    recipe = project.write(BEST, evaluate=None)
    project.cli("run", recipe, "--direct", "--set", "evaluate.dataset=heldout.jsonl")
    assert project.live_step() == BEST


@pytest.mark.parametrize("latest", [None, "releases/latest"])
def test_overwrite_replaces_no_better_release(project, caplog, latest):
    keys = {"output": "releases/chat", "latest": latest, "overwrite": True}
    project.run(EARLY, **keys)
    best = project.run(BEST, **keys)
    assert best.evaluation.against and project.run(BEST, **keys).state != "held"
    files = files_of(best.path)
    for _ in range(2):  # The second time, its id is known beforehand.
        scored(caplog)
        with pytest.raises(weightship.Held, match="Worse than the release"):
            project.run(OVERFITTED, **keys)
    assert scored(caplog) == []
    with pytest.raises(weightship.InputError, match="trial"):
        project.cli("run", project.recipe, "--direct", "--set", "evaluate=")
    assert files_of(best.path) == files

    project.cli("run", project.recipe, "--direct", "--set", "evaluate=", "--promote")
    forced = weightship.run(project.recipe)
    assert forced.manifest.origin.step == OVERFITTED and forced.state != "held"


def test_held_releases_push_no_good_one_out_and_do_not_pile_up(project):
    project.run(EARLY, keep=1)
    project.run(BEST, keep=1)
    held = [project.run(step, keep=1) for step in (40, 50, OVERFITTED)]
    assert [each.state for each in held] == ["held"] * 3
    left = {
        path.parent.name: tiny.read_json(path)
        for path in project.folder.glob("releases/*/release.json")
    }
    assert sorted(each["origin"]["step"] for each in left.values()) == [
        EARLY,
        BEST,
        BEST,
        OVERFITTED,
    ]
    assert {path.name for path in project.folder.glob("releases/.scores/*")} == {*left} - {"latest"}


def test_keep_spares_the_last_good_release_where_there_is_no_link(project):
    keys = {"keep": 1, "latest": None, "base": str(project.training.checkpoint(EARLY))}
    good = project.run(BEST, **keys)
    assert project.run(OVERFITTED, **keys).state == "held"
    assert good.path.exists()


def test_a_gate_that_cannot_run_promotes_nothing(project):
    early = project.run(EARLY, evaluate=None)
    (early.path / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(weightship.InputError, match="nothing is promoted"):
        project.run(BEST)
    assert project.live_step() == EARLY


def test_damaged_scores_are_taken_again(project):
    project.run(BEST)
    project.run(OVERFITTED)
    for record in project.folder.glob("releases/.scores/*/*.json"):
        record.write_text('{"scores": 1')
    assert project.run(OVERFITTED).state == "held"


def test_a_release_of_format_1_can_be_the_live_side(project):
    old = shutil.copytree(FORMAT_1, project.folder / "releases/old")
    project.latest.symlink_to("old")
    new = project.run(BEST)
    assert new.promoted and new.evaluation.against == tiny.read_json(old / "release.json")["id"]
    assert weightship.verify(old)


def test_an_up_to_date_run_needs_no_torch_even_against_another_live_release(project):
    early = project.run(EARLY)
    project.run(BEST)
    project.run(OVERFITTED)
    weightship.promote(early)
    code = (
        "import sys, weightship; r = weightship.run('release.yaml');"
        "print(r.status, r.state, r.evaluation.against, 'torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == f"up to date held {early.id} False\n", done.stderr


@pytest.mark.parametrize(
    ("records", "words"),
    [
        ([], "no record to evaluate on"),
        ([{"question": "a"}], "no record to evaluate on"),
        ([{"sentence": "a", "label": 1}], "Only 0 of the 1 records"),
        ([{"text": "a"}, {"x": 1}, {"x": 2}], "Only 1 of the 3 records"),
    ],
)
def test_unfit_data_is_refused_in_a_dry_run(project, records, words):
    write_lines(project.folder / "heldout.jsonl", records)
    with pytest.raises(weightship.InputError, match=words):
        weightship.run(project.write(BEST), dry_run=True)


def test_json_has_the_state_and_the_figures(project):
    project.run(BEST)
    found = json.loads(project.cli("run", project.write(OVERFITTED), "--direct", "--json").stdout)
    loss = found["evaluation"]["comparisons"][0]
    assert found["state"] == "held" and loss["value"] - loss["rival"] > loss["margin"] > 0
