"""The allowance is measured from the best release that has been live on the same data."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
from gating import BEST, EARLY, chats, write_lines

import weightship

EARLIER_VERSION = Path(__file__).parent / "drifted"


@pytest.fixture
def scoring(project):
    """Releases a model that its command gives this score, less what the file `handicap` holds."""
    (project.folder / "handicap").write_text("0")
    script = (
        "score=$(sed -n 's/.*max_position_embeddings\": *\\([0-9]*\\).*/\\1/p' $0/config.json);"
        'echo "{\\"acc\\": $((score - $(cat handicap)))}"'
    )

    def run(score, limit="1%", key="", **keys):
        command = ["sh", "-c", script, "{model}", key]
        gate = {"command": command, "metrics": {"acc": "higher"}, "max_regression": limit}
        return project.run(BEST, evaluate=gate, config={"max_position_embeddings": score}, **keys)

    return run


def test_small_regressions_do_not_add_up(project, scoring):
    best = scoring(1000)
    within = [scoring(score) for score in (996, 992)]
    assert all(each.promoted for each in within)
    for _ in range(2):  # The second time, from the stored verdict.
        held = scoring(988)
        assert (held.state, held.evaluation.against) == ("held", within[1].id)
    assert f"measured from the release `{best.id}`" in within[1].evaluation.sentences()[1]
    first, second = held.evaluation.sentences()
    assert first.startswith(f"Too far behind the release `{best.id}`") and "1.2% worse" in second
    assert project.cli("show", held.path).stdout.startswith("Held: too far behind")
    assert scoring(988, limit="2%").promoted


def test_a_better_release_is_the_new_best(scoring):
    assert all(scoring(score).promoted for score in (1000, 995, 1100, 1092))
    assert scoring(1085).state == "held"


def test_a_held_or_waiting_release_is_not_the_best(project, scoring):
    scoring(1000)
    assert scoring(2000, require_approval=True).state == "waiting"
    assert scoring(995).promoted and scoring(991).promoted


@pytest.mark.parametrize("loses_all_scores", [False, True])
def test_the_best_counts_after_keep_has_deleted_it(project, scoring, loses_all_scores):
    best = scoring(1000, keep=1)
    assert all(scoring(score, keep=1).promoted for score in (998, 996, 994, 992))
    assert not best.path.exists() and not (best.path.parent / ".scores" / best.id).exists()
    if loses_all_scores:
        shutil.rmtree(best.path.parent / ".scores")
    held = scoring(988, keep=1)
    assert held.state == "held" and best.id in held.evaluation.sentences()[0]


@pytest.mark.parametrize("latest", [None, "releases/latest"])
def test_the_best_counts_after_overwrite_has_replaced_it(scoring, latest):
    keys = {"output": "releases/chat", "latest": latest, "overwrite": True}
    for score in (1000, 996, 992):
        scoring(score, **keys)
    with pytest.raises(weightship.Held, match="Too far behind"):
        scoring(988, **keys)


@pytest.mark.parametrize("move", ["promote", "rollback", "skip the gate"])
def test_a_persons_choice_starts_anew(project, scoring, move):
    for score in (1000, 994, 992):
        scoring(score)
    held = scoring(988)
    assert held.state == "held"
    if move == "promote":
        weightship.promote(held)
    elif move == "rollback":
        weightship.rollback(project.recipe)
    else:
        project.cli("run", project.recipe, "--direct", "--set", "evaluate=", "--promote")
    assert scoring(986).promoted
    assert scoring(977).state == "held"


def test_a_stored_verdict_follows_a_persons_choice(project, scoring):
    best, live = scoring(1000), scoring(992)
    assert scoring(988).state == "held"
    weightship.promote(best)
    weightship.promote(live)
    assert not scoring(988).evaluation.is_worse


def test_a_command_whose_scores_all_fall_holds_no_honest_release(project, scoring):
    """It reads a file that it does not name, so only the distances carry over."""
    scoring(1000), scoring(996)
    (project.folder / "handicap").write_text("200")
    assert scoring(995).promoted
    assert scoring(990).state == "held"


def test_a_new_key_is_the_same_data(scoring, monkeypatch):
    for number, score in enumerate((1000, 996, 992, 988)):
        monkeypatch.setenv("KEY", f"token-{number}")
        release = scoring(score, key="${KEY}")
    assert release.state == "held"


@pytest.fixture
def overfitting(project):
    """Releases a step, with a limit that allows each step to the next, but not 30 to 60."""
    losses = project.training.eval_losses
    steps = [losses[step + 10] / losses[step] - 1 for step in (30, 40, 50)]
    limit = max(*steps, losses[50] / losses[30] - 1) * 1.01
    assert min(steps) > 0 and limit < losses[60] / losses[30] - 1

    def run(step, **gate):
        gate = {"dataset": "heldout.jsonl", "prompts": [], "max_regression": limit} | gate
        return project.run(step, evaluate=gate, keep=1)

    return run


def test_loss_is_measured_from_the_best_whatever_the_prompts(project, overfitting):
    best = overfitting(30)
    assert overfitting(40).promoted and overfitting(50).promoted and not best.path.exists()
    assert overfitting(50, prompts=["say cat"]).state == "live"  # It is scored again, alone.
    held = overfitting(60, prompts=["say cat"])
    assert held.state == "held"
    found = held.evaluation.comparisons[0].best
    assert (found.release, found.value) == (
        best.id,
        pytest.approx(project.training.eval_losses[30]),
    )


def test_other_data_has_a_best_of_its_own(project, overfitting):
    write_lines(project.folder / "other.jsonl", [*chats(40, seed=1), chats(1, seed=3)[0]])
    overfitting(30), overfitting(40)
    assert overfitting(50, dataset="other.jsonl").promoted
    assert overfitting(60).state == "held"
    assert overfitting(60, dataset="other.jsonl").promoted


@pytest.mark.parametrize("has_scores", [True, False])
def test_promotions_by_an_earlier_version_count(project, has_scores):
    """Its three releases are each 0.7% worse than the one before, under a limit of 1%."""
    shutil.copytree(EARLIER_VERSION, project.folder, symlinks=True, dirs_exist_ok=True)
    first = json.loads((project.folder / "releases/.latest.history.json").read_text())[0]["id"]
    if not has_scores:
        shutil.rmtree(project.folder / "releases/.scores")
    same = tiny.save_base(project.folder / "same", tiny.load(project.latest))
    gate = {"dataset": "heldout.jsonl", "prompts": [], "max_regression": "1%"}
    held = project.run(EARLY, checkpoint=str(same), evaluate=gate, config={"use_cache": False})
    loss = held.evaluation.comparisons[0]
    assert held.state == "held" and loss.value == pytest.approx(loss.baseline)
    assert first in held.evaluation.sentences()[0]
    rows = json.loads(project.cli("list", "releases", "--json").stdout)["releases"]
    assert len({row["exam"] for row in rows}) == 1 and len(rows) == 4
