"""A toy task with its metric: `pipeline` fills in the masked letter of a text."""

from weightship.inference.clients import runnable_around
from weightship.metrics.metric import Metric, RecordFormat
from weightship.model_tasks.task import ModelTask
from weightship.release.scores import Score, Scorecard

USAGE = """fill = transformers.pipeline("fill-mask", model=model, tokenizer=tokenizer)
answer = fill("a [MASK] c")"""


def fill(runnable, texts):
    guess = runnable.load_pipeline("fill-mask", "tokenizer")
    return [guess(text, top_k=1)[0] for text in texts]


def distance(expected, found):
    return abs(expected["score"] - found["score"]) + (expected["token"] != found["token"])


def score(module, model, examples, settings):
    texts, letters = zip(*examples, strict=True)
    with runnable_around(model, lambda: module) as runnable:
        guesses = [each["token_str"] for each in fill(runnable, texts)]
    hits = tuple(map(float, map(str.__eq__, guesses, letters)))
    return Scorecard(scores={"hits": Score(better="higher", totals=hits, counts=(1,) * len(hits))})


TASK = ModelTask(
    name="fill-mask",
    needs="a masked language model",
    suits=lambda model: model.json().get("architectures") == ["BertForMaskedLM"],
    examples=lambda model: ("a [MASK] c",),
    answer=fill,
    distance=distance,
    metric=Metric(
        name="hits",
        records=RecordFormat(
            description="a `masked` text and its `letter`",
            columns=("masked", "letter"),
            read=lambda record: (record["masked"], record["letter"]),
        ),
        score=score,
    ),
    usage=lambda model: USAGE,
)
