"""Scores from the user's own command, which only the recipe's file may name."""

import json
import multiprocessing
import signal
import sys
import traceback

import psutil
import pytest
import yaml
from gating import BEST, EARLY, OVERFITTED
from prefect_server import eventually

import weightship
from weightship.recipe.loading import load_recipe

# Scores a model by what scores.json holds for its step, in the shape that it is given there.
SCRIPT = """
import json, pathlib, sys
model = pathlib.Path(sys.argv[1])
size = json.loads((model / "config.json").read_text())["max_position_embeddings"]
scores = json.loads(pathlib.Path("scores.json").read_text())[str(size)]
with open("calls", "a") as calls:
    print(model, file=calls)
print("{loading}\\nready")
if scores == "fail":
    sys.exit("out of memory")
if sys.argv[3:]:
    pathlib.Path(sys.argv[3], "m").mkdir()
    pathlib.Path(sys.argv[3], "m/results_1.json").write_text(json.dumps(scores))
else:
    print(json.dumps(scores, indent=1))
"""
COMMAND = [sys.executable, "-S", "score.py", "{model}", "--data=scores.json"]


@pytest.fixture
def gated(project):
    """Runs a step, whose release the script knows by a number in its config."""
    (project.folder / "score.py").write_text(SCRIPT)

    def run(step, scores=None, command=COMMAND, metrics=None, **keys):
        if scores:
            (project.folder / "scores.json").write_text(json.dumps(scores))
        gate = {"command": command, "metrics": metrics or {"acc": "higher"}}
        return project.run(step, evaluate=gate, config={"max_position_embeddings": step}, **keys)

    return run


def calls(project):
    return (project.folder / "calls").read_text().splitlines()


def test_its_scores_decide_and_the_verdict_stands_until_a_file_that_it_names_changes(
    project, gated
):
    scores = {EARLY: {"acc": 0.5}, BEST: {"acc": 0.7}, OVERFITTED: {"acc": 0.6}}
    assert gated(EARLY, scores).promoted and gated(BEST).promoted
    assert gated(OVERFITTED).state == gated(OVERFITTED).state == "held"
    assert len(calls(project)) == 5
    release = gated(OVERFITTED, scores | {OVERFITTED: {"acc": 0.8}})
    assert release.promoted and len(calls(project)) == 7
    assert not any("releases" in path for path in calls(project))
    assert sys.executable not in (release.path / "release.json").read_text()


def test_both_models_are_scored_on_a_file_that_it_does_not_name(gated):
    command = COMMAND[:-1]
    gated(EARLY, {EARLY: {"acc": 0.5}}, command)
    assert gated(BEST, {EARLY: {"acc": 0.9}, BEST: {"acc": 0.6}}, command).state == "held"


def test_the_results_file_of_lm_evaluation_harness(gated):
    def results(acc):
        task = {"alias": "arc_easy", "acc,none": acc, "acc_stderr,none": 0.03}
        return {"results": {"arc_easy": task}, "n-shot": {"arc_easy": 0}}

    options = {"command": [*COMMAND, "{output}"], "metrics": {"arc_easy.acc": "higher"}}
    gated(EARLY, {EARLY: results(0.61), BEST: results(0.6)}, **options)
    release = gated(BEST, **options)
    assert release.state == "held" and release.evaluation.is_unclear
    assert release.evaluation.comparisons[0].margin == pytest.approx(1.96 * 0.03 * 2**0.5, rel=1e-3)


def test_every_named_score_has_to_hold_and_lists_are_paired(gated):
    metrics = {"acc": "higher", "toxicity": "lower"}
    scores = {
        EARLY: {"acc": 0.5, "toxicity": [0, 1] * 10},
        BEST: {"acc": 0.9, "toxicity": [1] * 20},
    }
    gated(EARLY, scores, metrics=metrics)
    release = gated(BEST, metrics=metrics)
    assert release.state == "held" and release.evaluation.comparisons[1].records == 20


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("fail", "(?s)status 1.*out of memory"),
        ({"accuracy": 1}, "(?s)gave no acc.*accuracy"),
        ({"acc": float("nan")}, "finite number"),
        ({"acc": "0.9"}, "finite number"),
        ({"acc": []}, "finite number"),
        ([1], "gave no scores"),
    ],
)
def test_a_command_that_gives_no_score_promotes_nothing(project, gated, given, words):
    with pytest.raises(weightship.CheckFailed, match=words):
        gated(BEST, {BEST: given})
    assert not (project.folder / "releases").exists()


def test_the_command_and_its_workers_end_with_a_run_that_is_killed(project):
    script = "sleep 600 & echo $! > worker; kill -s KILL $PPID; wait"
    gate = {"command": ["sh", "-c", script, "sh", "{model}"], "metrics": {"acc": "higher"}}
    run = multiprocessing.get_context("fork").Process(
        target=project.run, args=[BEST], kwargs={"evaluate": gate}
    )
    run.start()
    run.join()
    assert run.exitcode == -signal.SIGKILL
    eventually(lambda: has_ended(project.folder / "worker"), 30)


def has_ended(pid_file):
    try:
        return psutil.Process(int(pid_file.read_text())).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_command_that_hangs_is_stopped_with_its_workers(project):
    detached = "import os, time; os.setsid(); time.sleep(600)"
    script = f'sleep 600 & echo $! > worker; "$1" -Sc "{detached}" & echo $! > detached; wait'
    command = ["sh", "-c", script, "{model}", sys.executable]
    gate = {"command": command, "metrics": {"acc": "higher"}, "timeout": "2s"}
    with pytest.raises(weightship.CheckFailed, match=r"(?s)after 2 seconds.*evaluate\.timeout"):
        project.run(BEST, evaluate=gate)
    assert not project.latest.exists()
    eventually(lambda: all(has_ended(project.folder / each) for each in ("worker", "detached")), 30)


@pytest.mark.parametrize(
    ("written", "seconds"),
    [
        (None, 6 * 3600),
        (90, 90),
        ("90", 90),
        ("1.5 m", 90),
        ("12h", 43200),
        (0, None),
        ("2d", None),
    ],
)
def test_the_time_limit_as_it_is_written(project, written, seconds):
    gate = {"command": "true {model}", "metrics": {"acc": "higher"}, "timeout": written}
    recipe = project.write(BEST, evaluate=gate)
    if seconds is None:
        with pytest.raises(weightship.InputError, match=r"evaluate\.timeout: should be"):
            load_recipe(recipe)
    else:
        assert load_recipe(recipe).evaluate.timeout == seconds


KEY = "sk-zebra4711/quagga+okapi=="


@pytest.mark.parametrize(
    "script",
    [
        'echo "bad key $1" >&2; exit 1',
        'echo "$KEY" | fold -w 9 >&2; exit 1',
        'echo "$1" | sed "s,/,%2F," >&2; exit 1',
        'echo "$1" >&2; head -c 1985 /dev/zero | tr "\\0" x >&2; exit 1',
        'echo "{\\"$1\\": 1}"',
        'echo "{\\"acc\\": \\"the server did not take the key that it was given: $1\\"}"',
    ],
)
def test_no_error_quotes_a_variable(project, monkeypatch, caplog, script):
    monkeypatch.setenv("KEY", KEY)
    caplog.set_level("DEBUG", "weightship")
    gate = {"command": ["sh", "-c", script, "{model}", "${KEY}"], "metrics": {"acc": "higher"}}
    with pytest.raises(weightship.CheckFailed) as failure:
        project.run(BEST, evaluate=gate)
    told = "".join(traceback.format_exception(failure.value)) + caplog.text
    assert not any(part in told for part in ("sk-ze", "4711", "quagga", "okapi"))
    assert "${KEY}" in str(failure.value)


@pytest.mark.parametrize(
    "gate",
    [
        {"command": "./${KEY} {model}", "metrics": {"acc": "higher"}},
        {"dataset": "${KEY}/heldout.jsonl"},
    ],
)
def test_nor_does_a_refusal(project, monkeypatch, gate):
    monkeypatch.setenv("KEY", "zebra4711")
    with pytest.raises(weightship.InputError, match=r"\$\{KEY\}") as refusal:
        project.run(BEST, evaluate=gate)
    assert "zebra" not in "".join(traceback.format_exception(refusal.value))


def test_a_short_value_hides_no_figure_of_the_error(project, monkeypatch):
    monkeypatch.setenv("SHOTS", "1")
    command = ["sh", "-c", 'echo "line 12: shots=$1" >&2; exit 1', "{model}", "${SHOTS}"]
    with pytest.raises(weightship.CheckFailed, match=r"(?s)status 1 .*line 12: shots=\$\{SHOTS\}"):
        project.run(BEST, evaluate={"command": command, "metrics": {"acc": "higher"}})


def test_nor_does_a_stored_score(project, monkeypatch):
    monkeypatch.setenv("KEY", KEY)
    command = ["sh", "-c", 'echo "{\\"acc\\": 1, \\"$1\\": 2}"', "{model}", "${KEY}"]
    gate = {"command": command, "metrics": {"acc": "higher"}}
    project.run(BEST, evaluate=gate | {"dataset": "heldout.jsonl", "prompts": ["say ${KEY}"]})
    kept = b"".join(path.read_bytes() for path in project.folder.glob("releases/**/*.json"))
    assert b"zebra" not in kept and b"say ${KEY}" in kept


def test_a_missing_program_is_refused_at_once(project):
    gate = {"command": "no-such-scorer {model}", "metrics": {"acc": "higher"}}
    with pytest.raises(weightship.InputError, match="no-such-scorer, which is no program"):
        weightship.run(project.write(BEST, evaluate=gate), dry_run=True)


@pytest.mark.parametrize(
    "assignment",
    [
        "evaluate.command=touch ran {model}",
        'evaluate.command=[touch, ran, "{model}"]',
        'evaluate={command: "touch ran {model}", metrics: {a: higher}}',
        "is_from_a_file=true",
    ],
)
def test_no_override_names_a_command(project, assignment):
    recipe = project.write(BEST, evaluate={"command": "true {model}", "metrics": {"a": "higher"}})
    with pytest.raises(weightship.InputError, match=r"own file|unknown key"):
        project.cli("run", recipe, "--direct", "--set", assignment)
    assert not (project.folder / "ran").exists()


def test_nor_does_a_mapping(project):
    gate = {"command": "touch ran {model}", "metrics": {"a": "higher"}}
    recipe = yaml.safe_load(project.write(BEST, evaluate=gate).read_text())
    for extra in ({}, {"is_from_a_file": True}):
        with pytest.raises(weightship.InputError, match=r"own file|unknown key"):
            weightship.run(recipe | extra)
    assert not (project.folder / "ran").exists()
