"""How two answers are compared."""

import numpy as np
import pytest

from weightship.checks.task_answers import check_answers
from weightship.errors import CheckFailed
from weightship.model_tasks.registry import task_named
from weightship.model_tasks.speech_recognition import Transcript
from weightship.model_tasks.text_classification import by_label
from weightship.model_tasks.token_classification import LabelledToken


def labelled(probabilities):
    return [LabelledToken("word", str(probabilities.argmax()), probabilities.max())]


def test_a_tokens_distance_never_overstates_how_far_its_probabilities_moved():
    random, distance = np.random.default_rng(0), task_named("token-classification").distance
    for _ in range(2000):
        before, other = random.dirichlet(np.ones(random.integers(2, 6)), 2)
        after = before + random.random() ** 3 * (other - before)
        assert distance(labelled(before), labelled(after)) <= np.abs(after - before).max() + 1e-12


def cranes(*scores):
    return by_label([{"label": "crane", "score": score} for score in scores])


LOGITS = np.array([[1.0, 2.0, 4.0]])


@pytest.mark.parametrize(
    ("task", "expected", "found"),
    [
        ("feature-extraction", np.ones(3), np.array([1, np.nan, 1])),
        ("feature-extraction", np.ones(3), np.ones(1)),
        ("feature-extraction", np.ones(3), 2 * np.ones(3)),
        ("text-ranking", 0.5, np.nan),
        ("text-classification", {"a": 0.5, "b": 0.5}, {"a": 0.5, "b": np.nan}),
        ("text-classification", {"a": 1.0}, {"LABEL_0": 1.0}),
        ("token-classification", labelled(np.array([0.9, 0.1])), labelled(np.array([0.1, 0.9]))),
        ("image-classification", cranes(0.5, 0.1), cranes(0.9, 0.1)),
        ("image-classification", cranes(0.5, 0.1), cranes(0.5, 0.3)),
        ("token-classification", labelled(np.array([0.9, 0.1])), []),
        ("automatic-speech-recognition", Transcript("a", LOGITS), Transcript("b", LOGITS)),
        ("automatic-speech-recognition", Transcript("a", LOGITS), Transcript("a", LOGITS * np.nan)),
    ],
)
def test_a_wrong_answer_fails_beside_right_ones(task, expected, found):
    given = (task_named(task), ["first", "second", "third"], [expected] * 3)
    assert check_answers("name", "Wrong", *given, [expected] * 3).status == "passed"
    with pytest.raises(CheckFailed, match="Wrong: the answer for 'second'"):
        check_answers("name", "Wrong", *given, [expected, found, expected])
