"""The task of a text classifier or a reward model: `pipeline` scores a text for each label."""

from collections import Counter
from collections.abc import Sequence
from math import inf
from typing import Any

from weightship.inference.clients import Runnable
from weightship.metrics import accuracy
from weightship.model.model import SCORE_OFFSET, Model
from weightship.model.vocabulary.tokenizer import has_tokenizer
from weightship.model_tasks.examples import TEXTS, overlong_texts
from weightship.model_tasks.task import ModelTask
from weightship.model_tasks.text_generation import has_chat_template
from weightship.model_tasks.text_ranking import score_distance

NAME = "text-classification"

# A model's score for each label, by the label's name.
Scores = dict[str, float]

_CLASSIFY = """\
classify = transformers.pipeline("text-classification", model=model, tokenizer=tokenizer)
answer = classify("Why does bread rise?", top_k=None, truncation=True)"""
_SCORE_A_CHAT = """messages = [
    {"role": "user", "content": "Why does bread rise?"},
    {"role": "assistant", "content": "Yeast gives off gas."},
]
inputs = tokenizer.apply_chat_template(messages, return_dict=True, return_tensors="pt")"""
_SCORE_A_TEXT = 'inputs = tokenizer("Yeast gives off gas.", truncation=True, return_tensors="pt")'


def by_label(entries: Sequence[dict[str, Any]]) -> Scores:
    """Turns what a pipeline returns for one input into the scores by label.

    Classes may share a name, as ImageNet's two cranes do. All but the likeliest get a number.
    """
    scores: Scores = {}
    seen = Counter[str]()
    for entry in sorted(entries, key=lambda entry: -entry["score"]):
        label = entry["label"]
        seen[label] += 1
        scores[f"{label} ({seen[label]})" if seen[label] > 1 else label] = entry["score"]
    return scores


def scores_distance(expected: Scores, found: Scores) -> float:
    """Returns the largest difference in a label's score, or infinity if the labels differ."""
    import numpy as np

    if expected.keys() != found.keys():
        return inf
    return float(np.max([score_distance(expected[label], found[label]) for label in expected]))


def _classifies_text(model: Model) -> bool:
    """Tells whether the model has a head for whole sequences, reads text, and has a tokenizer."""
    from weightship.model.architecture import architecture_of

    architecture = architecture_of(model)
    return (
        architecture.name.endswith("ForSequenceClassification")
        and architecture.skeleton.main_input_name == "input_ids"
        and has_tokenizer(model)
    )


def _gives_one_score(model: Model) -> bool:
    """Tells whether the model has a single output, as a reward model does."""
    from weightship.model.architecture import architecture_of

    return architecture_of(model).config.num_labels == 1


def _examples(model: Model) -> Sequence[str | tuple[str, str]]:
    """Returns short texts, a pair of them, and a text that has to be cut."""
    return (*TEXTS, TEXTS[:2], *overlong_texts(model))


def _classify(runnable: Runnable, examples: Sequence[str | tuple[str, str]]) -> list[Scores]:
    """Scores each text or pair with `pipeline`.

    A lone score is the model's own output, with the bias of a reward model's trained head.
    """
    classify, model = runnable.load_pipeline(NAME, "tokenizer"), runnable.model
    options = {"function_to_apply": "none"} if _gives_one_score(model) else {}
    offset = model.json().get(SCORE_OFFSET, 0)
    inputs = [e if isinstance(e, str) else {"text": e[0], "text_pair": e[1]} for e in examples]
    found = classify(inputs, top_k=None, truncation=True, **options)
    return [{label: s + offset for label, s in by_label(each).items()} for each in found]


def _usage(model: Model) -> str:
    """Returns code that classifies a text or, for a model with one output, gives its score."""
    if not _gives_one_score(model):
        return _CLASSIFY
    bias = f" + model.config.{SCORE_OFFSET}" if SCORE_OFFSET in model.json() else ""
    inputs = _SCORE_A_CHAT if has_chat_template(model) else _SCORE_A_TEXT
    return f"{inputs}\nanswer = model(**inputs).logits.item(){bias}"


TASK = ModelTask(
    name=NAME,
    needs="a sequence classifier with a tokenizer",
    suits=_classifies_text,
    narrows=("feature-extraction",),  # An embedder's modules.json comes along if it was the base.
    examples=_examples,
    answer=_classify,
    distance=scores_distance,
    metric=accuracy.METRIC,
    usage=_usage,
    endpoint="/classify",
)
