"""A metric is a description and its entry in the list. Nothing else in the gate knows it."""

import subprocess
import sys

from gating import BEST, EARLY

from weightship.metrics.metric import Metric, RecordFormat
from weightship.model_tasks import text_generation
from weightship.release.scores import Score, Scorecard


def score(module, model, examples, settings):
    totals = tuple(weight * module.config.max_position_embeddings for weight in examples)
    return Scorecard(scores={"room": Score(better="higher", totals=totals, counts=(1, 1))})


ROOM = Metric(
    name="room",
    records=RecordFormat(
        description="a `weight`", columns=("weight",), read=lambda row: float(row["weight"])
    ),
    score=score,
)


def test_a_listed_metric_reads_its_own_columns_and_holds_a_worse_release(project, monkeypatch):
    monkeypatch.setitem(vars(text_generation.TASK), "metric", ROOM)
    (project.folder / "weights.csv").write_text("weight\n1\n3\n")
    gate = {"dataset": "weights.csv"}
    assert project.run(EARLY, evaluate=gate, config={"max_position_embeddings": 9000}).promoted
    release = project.run(BEST, evaluate=gate, config={"max_position_embeddings": 100})
    (found,) = release.evaluation.comparisons
    assert release.state == "held"
    assert (found.metric, found.value, found.baseline) == ("room", 200, 18000)


def test_stored_scores_are_compared_without_the_libraries_that_run_a_model():
    hidden = "import sys; sys.modules.update(torch=None, transformers=None, soundfile=None)"
    code = f"{hidden}; import weightship.evaluation.gate"
    subprocess.run([sys.executable, "-c", code], check=True)
