"""Stored scores that no scoring gave are taken again. They neither promote nor crash."""

import json
import math

import pytest
from gating import BEST, OVERFITTED

from weightship.release.scores import verdict_of


def each_score(**changes):
    def edit(card):
        for score in card["scores"].values():
            score |= {key: change(score[key]) for key, change in changes.items()}

    return edit


def each_comparison(**changes):
    return lambda found: [each.update(changes) for each in found["evaluation"]["comparisons"]]


def first_is(number):
    return lambda values: [number, *values[1:]]


CARDS = {
    "NaN": each_score(totals=first_is(math.nan)),
    "infinity": each_score(totals=first_is(math.inf)),
    "overflow": each_score(totals=lambda values: [1e308] * len(values)),
    "zero counts": each_score(counts=lambda values: [0] * len(values)),
    "negative count": each_score(counts=first_is(-900)),
    "unequal lengths": each_score(counts=lambda values: values[:1]),
    "no records": each_score(totals=lambda _: [], counts=lambda _: []),
    "no scores": lambda card: card.update(scores={}),
}
# These look like scores, and only the checksum tells.
PLAUSIBLE_CARDS = {
    "one zero count": each_score(counts=first_is(0)),
    "all but one count zero": each_score(counts=lambda values: [1] + [0] * (len(values) - 1)),
    "fewer records": each_score(totals=lambda values: values[1:], counts=lambda values: values[1:]),
    "other figures": each_score(totals=lambda values: [999] * len(values)),
}
VERDICTS = {
    "emptied": dict.clear,
    "no comparisons": lambda found: found["evaluation"].update(comparisons=[]),
    "NaN": each_comparison(value=math.nan),
    "infinite baseline": each_comparison(rival=math.inf),
    "no baseline": each_comparison(rival=None),
    "nothing decides": each_comparison(decides=False),
    "zero records": each_comparison(records=0, value=0),
}


def damage(path, edit, *, has_checksum=True):
    content = json.loads(path.read_text())
    edit(content)
    if not has_checksum:  # As an earlier version wrote it.
        content.pop("checksum", None)
    path.write_text(json.dumps(content))


def stored(release, name):
    return release.path.parent / ".scores" / release.id / name


@pytest.mark.parametrize("name", CARDS | PLAUSIBLE_CARDS)
def test_a_damaged_scorecard_is_taken_again(project, name):
    live = project.run(BEST)
    (card,) = stored(live, "").glob("[0-9a-f]" * 16 + ".json")
    damage(card, (CARDS | PLAUSIBLE_CARDS)[name], has_checksum=name in PLAUSIBLE_CARDS)
    held = project.run(OVERFITTED)
    loss = held.evaluation.comparisons[0]
    assert (held.state, loss.records) == ("held", 40)
    assert loss.baseline == pytest.approx(project.training.eval_losses[BEST])


@pytest.mark.parametrize("edit", VERDICTS.values(), ids=VERDICTS)
def test_a_damaged_verdict_is_reached_again(project, edit):
    project.run(BEST)
    held = project.run(OVERFITTED)
    damage(stored(held, "verdict.json"), edit, has_checksum=False)
    for_keep, shown = verdict_of(held.path, held.manifest), project.cli("show", held.path).stdout
    assert (project.run(OVERFITTED).state, project.live_step()) == ("held", BEST)
    assert for_keep.evaluation == held.evaluation and shown.startswith("Held")


def test_a_damaged_summary_is_not_listed(project):
    live = project.run(BEST)
    edit = {"values": {"loss": math.nan}}
    damage(stored(live, "summary.json"), lambda found: found.update(edit), has_checksum=False)
    (row,) = json.loads(project.cli("list", "releases", "--json").stdout)["releases"]
    assert row["scores"]["loss"] == pytest.approx(project.training.eval_losses[BEST])


def test_a_verdict_of_an_earlier_version_lets_nothing_through(project):
    """It was reached by rules that could be fooled."""
    project.run(BEST)
    held = project.run(OVERFITTED)

    def as_passed_earlier(found):
        found["evaluation"].pop("method", None)
        each_comparison(value=0.1)(found)

    damage(stored(held, "verdict.json"), as_passed_earlier, has_checksum=False)
    assert project.run(OVERFITTED).state == "held"
