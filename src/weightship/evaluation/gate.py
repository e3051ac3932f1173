"""Scores a release and its rival, reusing what is recorded. Only new scores need torch."""

import contextlib
import logging

from weightship.checkpoints.distances import tensor_distances
from weightship.checkpoints.inputs import Inputs
from weightship.errors import CheckFailed, InputError
from weightship.evaluation.baseline import measured_from_the_best
from weightship.evaluation.candidates import Candidate, base_digest, base_of
from weightship.evaluation.command import score_by_command
from weightship.evaluation.eval_set import EvalSet
from weightship.evaluation.heldout import Unfit
from weightship.evaluation.metrics.registry import check_takes_most, compare_on_dataset
from weightship.evaluation.pairing import compare
from weightship.evaluation.variables import unexpanded, unexpanded_in_errors, variables_in
from weightship.recipe.model import Recipe
from weightship.recipe.privacy import public_location
from weightship.release.evaluation import METHOD, Comparison, Evaluation, Stopping
from weightship.release.scores import (
    SUMMARY,
    VERDICT,
    Sample,
    Scorecard,
    Summary,
    Verdict,
    verdict_against,
)

_log = logging.getLogger(__name__)


def judge(
    recipe: Recipe, inputs: Inputs, exam: EvalSet, release: Candidate, served: Candidate | None
) -> Evaluation:
    """Compares the release with the one in service, which it may be itself, or with the base."""
    assert release.records and release.manifest
    is_live = served is not None and served.id == release.id
    rival = None if is_live else served or base_of(recipe, inputs, release.manifest)
    against = rival.id if rival else None
    base = base_digest(inputs) if rival and not served else None

    known = release.records.read(VERDICT, Verdict)
    before = known.evaluation if known and known.evaluation.exam == exam.digest else None
    # Without a `latest`, a release is in service once it is published.
    is_settled = is_live or (not recipe.latest and release.manifest.created is not None)
    is_current = before and (before.against, before.base, before.method) == (against, base, METHOD)
    if known and before and (is_settled or is_current):
        verdict = known
    else:
        with unexpanded_in_errors(exam.variables):
            verdict = _new_verdict(recipe, inputs, exam, release, rival, base, is_live=is_live)

    limit = exam.settings.max_regression
    evaluation = verdict.evaluation.model_copy(update={"max_regression": limit})
    is_contender = served is not None and not is_live and evaluation.against == served.id
    if served and is_contender:
        # Also for a stored verdict, since a person's move changes what it is measured from.
        evaluation = measured_from_the_best(evaluation, recipe, exam, served)
    if known is None or evaluation != known.evaluation:
        if against and is_contender:
            release.records.write(verdict_against(against), Verdict(evaluation=evaluation))
        release.records.write(VERDICT, verdict.model_copy(update={"evaluation": evaluation}))
    return evaluation


def _new_verdict(
    recipe: Recipe,
    inputs: Inputs,
    exam: EvalSet,
    release: Candidate,
    rival: Candidate | None,
    base: str | None,
    *,
    is_live: bool,
) -> Verdict:
    own, theirs = _scorecards(recipe, inputs, exam, release, is_rival=is_live), None
    notes: list[str] = []
    if rival:
        theirs, notes = _rivals_scorecards(recipe, inputs, exam, rival)
    elif not is_live:
        notes = ["No release is live, and there is no base of its kind."]
    rival = rival if theirs else None
    comparisons, stopping = _compared(exam, own, theirs)
    if exam.dataset_key and not (rival or is_live):  # Beside a rival, lost records hold it.
        check_takes_most(own[0], release.label)
    # If the release in service never stops either, its server must have another way.
    is_accepted = is_live or bool(rival and rival.id and theirs and theirs[0].never_stops)
    if stopping and own[0].never_stops and not is_accepted:
        stopping = stopping.model_copy(update={"never_stops": True})
    evaluation = Evaluation(
        exam=exam.digest,
        dataset=public_location(exam.dataset.label, recipe) if exam.dataset else None,
        max_regression=exam.settings.max_regression,
        against=rival.id if rival else None,
        rival=rival.name if rival else None,
        base=base,
        comparisons=comparisons,
        stopping=stopping,
        notes=(*(note for card in own for note in card.notes), *notes),
        method=METHOD,
    )
    rivals_answers = theirs[0].answers if theirs else {}
    samples = tuple(
        Sample(prompt=prompt, answer=answer, rivals_answer=rivals_answers.get(prompt))
        for prompt, answer in own[0].answers.items()
    )
    changes = {}
    with contextlib.suppress(InputError):  # A Core ML bundle has no tensors to read.
        changes = tensor_distances(rival.open(), release.open()) if rival else {}
    return Verdict(evaluation=evaluation, samples=samples, changes=changes)


def _compared(
    exam: EvalSet, own: list[Scorecard], theirs: list[Scorecard] | None
) -> tuple[tuple[Comparison, ...], Stopping | None]:
    """The dataset's scorecard comes first in each list, and the command's last."""
    comparisons: list[Comparison] = []
    stopping = None
    if exam.dataset_key:
        found, stopping = compare_on_dataset(own[0], theirs[0] if theirs else None)
        source = {"data": exam.dataset_digest}
        comparisons += [each.model_copy(update=source) for each in found]
        stopping = stopping and stopping.model_copy(update=source)
    if exam.command_key:
        found = compare(own[-1].scores, theirs[-1].scores if theirs else None)
        comparisons += [each.model_copy(update={"data": exam.command_digest}) for each in found]
    return tuple(comparisons), stopping


def _rivals_scorecards(
    recipe: Recipe, inputs: Inputs, exam: EvalSet, rival: Candidate
) -> tuple[list[Scorecard] | None, list[str]]:
    try:
        cards = _scorecards(recipe, inputs, exam, rival, is_rival=True)
        if exam.dataset_key:
            check_takes_most(cards[0], rival.label)
        return cards, []
    except (InputError, CheckFailed) as error:
        if isinstance(error, Unfit) and rival.manifest is None:
            return None, ["No release is live, and the base cannot be scored on this data."]
        raise type(error)(
            f"{error}\nWith no comparison, nothing is promoted. To do without one, run with "
            "--set evaluate= --promote."
        ) from error


def _scorecards(
    recipe: Recipe, inputs: Inputs, exam: EvalSet, candidate: Candidate, *, is_rival: bool
) -> list[Scorecard]:
    cards = []
    if exam.dataset_key:
        cards.append(_on_the_dataset(recipe, inputs, exam, candidate, is_rival=is_rival))
    if exam.command_key:
        # Never reused: a command may read anything, so only two runs side by side compare.
        _log.info("Scoring %s", candidate.label)
        # It inherits the environment, and so may echo any variable of the recipe.
        variables = variables_in(recipe.written)
        with candidate.on_disk() as folder:
            card = score_by_command(
                exam.settings, recipe.folder, folder, candidate.label, variables
            )
        candidate.check_in_place()
        cards.append(card)
    if candidate.records:
        values = {name: score.value for card in cards for name, score in card.scores.items()}
        candidate.records.write(SUMMARY, Summary(exam=exam.digest, values=values))
    return cards


def _on_the_dataset(
    recipe: Recipe, inputs: Inputs, exam: EvalSet, candidate: Candidate, *, is_rival: bool
) -> Scorecard:
    assert exam.dataset_key is not None
    known = candidate.records and candidate.records.read(exam.dataset_key, Scorecard)
    if known and known.method == METHOD:
        _log.info("Reusing the scores of %s", candidate.label)
        return known
    from weightship.evaluation.built_in import score_on_dataset

    _log.info("Scoring %s", candidate.label)
    card = score_on_dataset(recipe, inputs, exam, candidate, is_rival=is_rival)
    answers = {
        unexpanded(prompt, exam.variables): unexpanded(answer, exam.variables)
        for prompt, answer in card.answers.items()
    }
    card = card.model_copy(update={"answers": answers})
    candidate.check_in_place()
    if candidate.records:
        candidate.records.write(exam.dataset_key, card)
    return card
