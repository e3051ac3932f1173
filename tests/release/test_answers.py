"""The recorded answers keep the keys under which releases have stored them."""

import json
from pathlib import Path

from weightship.release.answers import SAVED, Answers

STORED = Path(__file__).parents[1] / "compatibility" / "home-0.2.0.json"


def test_stored_answers_are_written_back_as_they_were_read():
    stored = json.loads(STORED.read_text())["show"]["9e037ba81881d332"]["answers"]
    answers = Answers.model_validate(stored)
    assert list(answers.questions[0].probabilities[SAVED]) == stored["questions"][0]["odds"][SAVED]
    assert json.dumps(answers.model_dump(mode="json")) == json.dumps(stored)
